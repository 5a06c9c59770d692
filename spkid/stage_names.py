"""The stages of an experiment, in execution order."""

STAGES = (
    "prepare-data",
    "extract-feats",
    "train-ubm",
    "adapt",
    "train-subspace",
    "make-supervectors",
    "train-svm",
    "calibrate",
    "score",
    "evaluate",
)
STAGE_ALIASES = {"make-vectors": "make-supervectors", "train-backend": "train-svm"}
