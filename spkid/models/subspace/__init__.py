"""Embeddings and adaptation in the span of other speakers: i-vectors, eigenvoices and reference speakers."""
