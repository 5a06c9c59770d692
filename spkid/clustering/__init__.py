"""Speaker clustering, for diarization, grouping and the label audit.

`plda` gives the log-likelihood ratio between two clusters, and `llr_linkage` merges clusters by it.
`agglomerative` has average linkage, which makes the initial clusters of a large collection.
"""
