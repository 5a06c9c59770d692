"""Models that depend on the order of the frames: dynamic time warping and hidden Markov models."""
