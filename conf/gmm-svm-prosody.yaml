description: gmm-svm with pitch, voicing and duration appended to the cepstra
extends: gmm-svm
features:
  prosody: appended
