"""Plots, text tables and HTML reports of metrics."""
