description: The GLDS kernel, a mean of monomials, with NAP and one linear SVM for each speaker
vector: glds
scorer: svm
features:
  kind: lfcc
  vad: 40
  deltas: 0
glds:
  degree: 4
  inputs: up to 20
projection:
  standardise: true
  nap: up to 32
