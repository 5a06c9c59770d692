description: Scores against reference speakers as the vector, with WCCN and cosine scoring
vector: anchor
scorer: cosine
features:
  kind: lfcc
  vad: 40
  normalise: variance
projection:
  unit_length: false
  wccn: true
  shrinkage: 0.001
