"""Kaldi's ark archives, scp lists and wav.scp commands."""
