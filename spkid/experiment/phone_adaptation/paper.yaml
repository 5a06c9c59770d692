description: The eigenvoice paper's phone recogniser, for `spkid adapt-phones`
features:
  kind: plp
  filters: 23
  cepstra: 18
  deltas: 2
  vad: null
  normalise: mean
