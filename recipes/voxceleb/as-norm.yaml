description: Cosine scoring with AS-norm
extends: cosine.yaml
norm:
  method: as
  top: 300
