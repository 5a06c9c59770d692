"""spkid's speed beside its peers and the machine's limits. Run `make bench`, with nothing else running."""
