"""Verification, identification and diarization metrics."""
