description: MAP supervectors with NAP, and one linear SVM for each speaker
vector: supervector
scorer: svm
features:
  kind: lfcc
  knee: 2500
  filters: 32
  cepstra: 24
  vad: 40
  normalise: variance
  keep_mean: 0.25
ubm:
  gaussians: up to 192
  passes: 2
adapt:
  per: speaker
projection:
  nap: up to 64
  soft_nap: true
svm:
  max_impostors: 1500
norm:
  method: t
  top: 120
