description: GMM-UBM on pitch, voicing, energy and duration alone
scorer: gmm-ubm
features:
  prosody: alone
  normalise: none
ubm:
  gaussians: up to 64
adapt:
  relevance: 16
  weights: true
