"""Audio files and samples: decoding, resampling, VAD, channel simulation, quality and fingerprints."""
