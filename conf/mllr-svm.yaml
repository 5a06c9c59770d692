description: Supervectors of MLLR-adapted means, and one SVM for each speaker
extends: gmm-svm
adapt:
  method: mllr
projection:
  nap: up to 32
