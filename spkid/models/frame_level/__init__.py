"""Frame-level models that need no UBM: VQ, GLDS, second-order measures and frame classifiers."""
