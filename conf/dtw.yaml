description: Text-dependent templates, compared by dynamic time warping
scorer: dtw
features:
  cepstra: 20
  normalise: none
