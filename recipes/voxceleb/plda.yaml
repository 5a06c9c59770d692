description: A network's whole-utterance embeddings with LDA and PLDA
extends: cosine.yaml
scorer: plda
projection:
  lda: up to 150
