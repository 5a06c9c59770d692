"""Embeddings drawn from a known two-covariance model."""

import numpy as np

BETWEEN_SPEAKER_VARIANCES = np.array([9, 4, 1, 1, 1, 1])


def simulate_embeddings(speaker_count, utterances_per_speaker):
    """Return embeddings and their speaker labels.

    Before a random affine map, the within-speaker variances are 1 and the others `BETWEEN_SPEAKER_VARIANCES`.
    """
    rng = np.random.default_rng(0)
    dim = len(BETWEEN_SPEAKER_VARIANCES)
    labels = np.repeat(np.arange(speaker_count), utterances_per_speaker)
    speaker_means = rng.normal(size=(speaker_count, dim)) * np.sqrt(BETWEEN_SPEAKER_VARIANCES)
    points = speaker_means[labels] + rng.normal(size=(len(labels), dim))
    embeddings = points @ rng.normal(size=(dim, dim)) + 5
    return embeddings.astype(np.float32), labels
