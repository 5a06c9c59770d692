description: The eigenvoice paper's speaker experiment, with 20 voices, 150 speakers and one test sentence
vector: eigenvoices
scorer: angle
data:
  most_speakers: 150
  tests: 1
features:
  kind: plp
  cepstra: 18
  deltas: 0
  normalise: none
eigenvoices:
  voices: up to 20
  prior: 0
  alignments: 3
projection:
  centre: false
