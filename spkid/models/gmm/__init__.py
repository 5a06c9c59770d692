"""Gaussian mixture models: the UBM, its adaptation, and the embeddings and scorers that are built on them."""
