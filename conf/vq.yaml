description: A k-means codebook for each speaker
scorer: vq
features:
  kind: lfcc
  vad: 40
  normalise: variance
