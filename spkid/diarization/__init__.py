"""Speaker diarization: segmentation, embedding, clustering and resegmentation. Start at `pipeline`."""
