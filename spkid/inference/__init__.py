"""Inference with an exported model: enrollment, verification and identification, with no experiment.

Start at `recognizer`. `thresholds` sets the decision thresholds, and `batch` handles many recordings at once.
"""
