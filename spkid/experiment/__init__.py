"""Experiments: from a corpus and a config to scores, metrics and a report."""
