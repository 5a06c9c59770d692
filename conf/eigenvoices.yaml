description: Eigenvoices by PCA, placed by MLED and compared by their angle
vector: eigenvoices
scorer: angle
features:
  kind: lfcc
  knee: 2500
  filters: 32
  cepstra: 24
  vad: 40
  normalise: variance
  keep_mean: 0.25
projection:
  utterances: 200000
  wccn: true
  shrinkage: 0.3
norm:
  method: s
  top: 100
eigenvoices:
  voices: up to 300
