"""Cross-validation on held-out speakers, for calibration, fusion and thresholds."""
