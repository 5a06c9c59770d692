description: i-vectors with WCCN, cosine scoring and adaptive S-norm
vector: ivector
scorer: cosine
features:
  kind: lfcc
  knee: 2500
  filters: 32
  cepstra: 24
  vad: 40
  normalise: variance
  keep_mean: 0.4
ubm:
  gaussians: up to 128
  passes: 2
projection:
  utterances: 200000
  wccn: true
  shrinkage: 0.3
norm:
  method: s
  top: 100
ivector:
  rank: up to 400
