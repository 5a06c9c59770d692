description: One full Gaussian for each speaker, compared by sphericity
scorer: msso
features:
  kind: lfcc
  vad: 40
norm:
  method: z
