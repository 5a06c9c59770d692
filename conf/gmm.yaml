description: A maximum-likelihood mixture for each speaker, against the UBM
scorer: gmm
features:
  kind: lfcc
  vad: 40
  normalise: variance
