description: Text-dependent left-to-right HMMs, one for each phrase of each speaker
scorer: hmm
features:
  cepstra: 20
  deltas: 2
  vad: 45
  normalise: mean
ubm:
  gaussians: up to 16
