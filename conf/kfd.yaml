description: MAP supervectors with NAP, and one kernel Fisher discriminant for each speaker
extends: gmm-svm
scorer: kfd
norm:
  method: s
