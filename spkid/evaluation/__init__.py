"""Metrics and reports, computed from scored trials and from speaker turns."""
