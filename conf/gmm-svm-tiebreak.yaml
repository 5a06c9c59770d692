description: GMM-UBM decides, and an SVM settles its close calls
extends: gmm-ubm
scorer: tiebreak
projection:
  nap: up to 64
