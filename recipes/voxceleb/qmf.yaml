description: Cosine scoring with AS-norm and quality-aware calibration
extends: as-norm.yaml
calibration:
  enabled: true
  measures: [duration, snr, norm, cohort]
  # One utterance for each model, as in the trial lists.
  enrolment: 1
