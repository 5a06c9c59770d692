description: Polynomial SVMs on frames, averaged over the utterance
scorer: frame-svm
features:
  kind: lfcc
  vad: 40
  normalise: variance
