"""Checks of a method's output, so that an error names that method and not a later one."""

from typing import Any

import numpy as np

from spkid.arrays import Array, Batch, compute_peak_magnitudes
from spkid.core.method import Scorer
from spkid.errors import SpkidError, raise_if_errors

MIN_MAGNITUDE = 1e-15
MAX_MAGNITUDE = 1e15
"""Bounds on an embedding's largest absolute value, within which its squared norm fits float32."""


def check_embeddings(source: str, embeddings: Array, utterances: Array) -> None:
    """Require one finite row per utterance, at a magnitude that float32 can square.

    Messages name the method `source`, and the IDs in `utterances`.
    """
    embeddings = np.asarray(embeddings)
    has_valid_shape = embeddings.ndim == 2 and len(embeddings) == len(utterances) and embeddings.shape[1] > 0
    if not has_valid_shape or embeddings.dtype.kind not in "biuf":
        raise SpkidError(
            f"{source} must give `raw` as a numeric matrix with {len(utterances)} rows, one for each "
            f"utterance, and gave dtype {embeddings.dtype} with shape {embeddings.shape}."
        )
    peaks = compute_peak_magnitudes(embeddings)
    raise_if_errors(
        f"{source} gave NaN or infinite embeddings for these utterances:",
        utterances[~np.isfinite(peaks)].tolist(),
    )
    is_out_of_range = (peaks > MAX_MAGNITUDE) | ((peaks > 0) & (peaks < MIN_MAGNITUDE))
    raise_if_errors(
        f"{source} gave embeddings whose largest absolute value is outside {MIN_MAGNITUDE:g} to "
        f"{MAX_MAGNITUDE:g}. Rescale them, for example to unit length:",
        [f"{utterances[row]}: {peaks[row]:.3g}" for row in np.flatnonzero(is_out_of_range)],
    )


def compute_scores(scorer: Scorer[Any], models: Batch, tests: Batch) -> Array:
    """Return `scorer.score(models, tests)`, which must be a matrix."""
    scores = scorer.score(models, tests)
    if np.ndim(scores) != 2:
        raise SpkidError(
            f"{scorer.name} must give its scores as a matrix [tests, models], "
            f"and gave shape {np.shape(scores)}."
        )
    return scores
