"""Builds a graph of archives on threads, in worker processes or on Slurm. It knows no algorithm."""
