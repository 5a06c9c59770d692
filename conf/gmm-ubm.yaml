description: The likelihood ratio of a MAP-adapted mixture against the UBM
scorer: gmm-ubm
features:
  kind: lfcc
  knee: 2500
  filters: 32
  cepstra: 24
  vad: 40
  normalise: variance
  keep_mean: 0.25
