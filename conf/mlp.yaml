description: A neural network that names the speaker of each frame
scorer: mlp
features:
  kind: lfcc
  vad: 40
  normalise: variance
