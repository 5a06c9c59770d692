"""Search by voice: an index of the speakers of many recordings, and queries against it."""
