description: i-vectors and PLDA at sizes for thousands of speakers
extends: ivector-kaldi
ubm:
  gaussians: up to 1024
  hours: 100
  passes: 8
ivector:
  rank: up to 400
  passes: 5
projection:
  lda: up to 200
storage:
  skip: [stats, adapted]
