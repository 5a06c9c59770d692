"""Back ends that score embeddings, and the normalization, fusion and calibration of scores."""
