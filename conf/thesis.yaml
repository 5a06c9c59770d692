description: "The thesis's own: the means of a GMM fitted to each recording, and one SVM for each speaker"
vector: recording-gmm
scorer: svm
features:
  kind: mfcc
  cepstra: 20
  energy: none
  deltas: 0
  normalise: none
projection:
  learn_from: enrolled
  unit_length: false
svm:
  impostors: enrolled
