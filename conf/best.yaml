description: Three channel-robust supervector systems and a GMM-UBM, fused into likelihood ratios
vector: supervector
scorer: cosine
augment:
  background: 2500
features:
  filters: 32
  cepstra: 24
  vad: 40
ubm:
  gaussians: up to 192
  hours: 1
  passes: 2
adapt:
  per: speaker
projection:
  utterances: 7000
  nap: up to 300
  soft_nap: true
norm:
  method: s
  top: 100
calibration:
  changed: 0.25
storage:
  skip: [stats, adapted, vectors]
systems:
  linear:
    features: {kind: lfcc, normalise: variance, knee: 2500, keep_mean: 0.25}
    ubm: {gaussians: up to 384}
  # Without normalisation the long-term spectrum stays in, and NAP decides how much of it is the channel.
  spectrum:
    features: {kind: lfcc, normalise: none, knee: 2500, vad: 50, deltas: 0}
  mel:
    features: {kind: mfcc, normalise: variance}
  # It shares the features and the UBM of `linear`, and is the stronger on short tests.
  ratio:
    scorer: gmm-ubm
    features: {kind: lfcc, normalise: variance, knee: 2500, keep_mean: 0.25}
    ubm: {gaussians: up to 384}
    norm: {method: none}
