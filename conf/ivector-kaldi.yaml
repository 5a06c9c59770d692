description: i-vectors with LDA and PLDA, at the sizes of Kaldi's recipe for a small corpus
vector: ivector
scorer: plda
features:
  filters: 30
  cepstra: 24
  deltas: 2
  delta_width: 3
ubm:
  gaussians: up to 512
  start_frames: 120
  start_passes: 3
  hours: 1
  passes: 1
ivector:
  rank: up to 200
  passes: 1
projection:
  utterances: 200000
  lda: up to 150
  shrinkage: 0.3
plda:
  shrinkage: 0.3
