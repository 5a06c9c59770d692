"""Speaker clustering of unlabelled recordings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spkid.arrays import Array, make_batch_slices, normalize_length
from spkid.audio.clips import Clip
from spkid.clustering.agglomerative import TILE_SIZE, find_nearest_neighbors
from spkid.clustering.llr_linkage import cluster_recordings
from spkid.clustering.plda import MIN_WITHIN_COSINE, SphericalPlda
from spkid.clustering.speaker_count import SpeakerCountRange, make_speaker_count_range
from spkid.errors import SpkidError
from spkid.formats.digests import compute_value_digest
from spkid.inference.batch.embedding import BatchEmbeddingExtractor, Skipped, check_matrix_size
from spkid.inference.batch.inputs import AudioInput
from spkid.inference.model import Model, ModelSource
from spkid.inference.recording import Channel
from spkid.inference.saved_embeddings import check_model_key
from spkid.inference.scorer_capabilities import HasFixedEmbeddingSpace
from spkid.parallel import use_threads

NORMALIZATION_BATCH_SIZE = 256


@dataclass(frozen=True)
class Grouping:
    """`speakers` has the cluster of each utterance: `speaker1` for the largest, and so on.

    `clips` has no entry for an utterance that was given as samples.
    """

    speakers: dict[str, str]
    clips: dict[str, Clip]
    skipped: list[Skipped]


def _sample_rows(row_count: int) -> Array:
    """Return at most `TILE_SIZE` evenly spaced row indices."""
    return np.arange(0, row_count, math.ceil(row_count / TILE_SIZE))


def _sample_pair_cosines(embeddings: Array) -> Array:
    """Return the cosines [pairs] between a sample of the length-normalized `embeddings`."""
    sample = embeddings[_sample_rows(len(embeddings))]
    return (sample @ sample.T)[np.triu_indices(len(sample), 1)]


def _center_embeddings(embeddings: Array) -> Array:
    """Return length-normalized embeddings without the mean of `embeddings`, which is mostly their channel.

    Among few speakers, centering makes the typical cosine negative. A constant column restores it to 0.
    """
    centered = normalize_length(embeddings - embeddings.mean(0))
    offset = max(-np.median(_sample_pair_cosines(centered)), 0) ** 0.5
    return normalize_length(np.pad(centered, [(0, 0), (0, 1)], constant_values=offset))


def _estimate_plda(embeddings: Array, relative_drift: float) -> SphericalPlda:
    """Return the model for centered `embeddings` of an unknown scale.

    The typical nearest neighbor is taken for the same speaker. The dimension is that in which the cosines of
    random vectors vary as much.
    """
    rows = _sample_rows(len(embeddings))
    neighbor_cosines = find_nearest_neighbors(embeddings[rows], embeddings, rows)[1]
    within_cosine = max(float(np.median(neighbor_cosines)), MIN_WITHIN_COSINE)
    dimension = 1 / max(float(_sample_pair_cosines(embeddings).var()), MIN_WITHIN_COSINE**2)
    return SphericalPlda.from_cosines(0, within_cosine, relative_drift, dimension)


def _reduce_dimension(embeddings: Array) -> Array:
    """Return a matrix with the same inner products between its rows, and no more columns than rows."""
    if embeddings.shape[1] <= len(embeddings):
        return embeddings
    gram = (embeddings @ embeddings.T).astype(np.float64)
    return np.linalg.cholesky(gram + 1e-4 * np.eye(len(gram))).astype(np.float32)


def _assign_speakers(model: Model, embeddings: Array, count_range: SpeakerCountRange) -> list[str]:
    """Cluster the length-normalized `embeddings` [N, D], and return each row's speaker name."""
    # Copies of a recording are no evidence of how one speaker's recordings vary.
    _, first_rows, unique_indices = np.unique(
        [compute_value_digest(row.tobytes()) for row in embeddings], return_index=True, return_inverse=True
    )
    unique_rows = np.sort(first_rows)
    unique_embeddings = embeddings if len(unique_rows) == len(embeddings) else embeddings[unique_rows]
    labels = _cluster_embeddings(model, unique_embeddings, count_range)
    labels = labels[unique_rows.searchsorted(first_rows[unique_indices])]
    size_ranks = np.argsort(-np.bincount(labels), kind="stable").argsort()
    return [f"speaker{rank + 1}" for rank in size_ranks[labels].tolist()]


def _cluster_embeddings(model: Model, embeddings: Array, count_range: SpeakerCountRange) -> Array:
    if count_range.min_speakers > len(embeddings):
        raise SpkidError(
            f"{len(embeddings):,} distinct recordings cannot be of {count_range.min_speakers:,} speakers."
        )
    count_range = SpeakerCountRange(count_range.min_speakers, min(count_range.max_speakers, len(embeddings)))
    hyperparameters = model.hyperparameters
    has_known_scale = isinstance(model.get_embedding_system().scorer, HasFixedEmbeddingSpace)
    if has_known_scale or len(embeddings) == 1:
        # A saved embedding has no duration, so each recording counts for a segment of the mean length.
        mean_seconds = (hyperparameters.segment_seconds / 2 + hyperparameters.segment_seconds) / 2
        plda = replace(hyperparameters.plda, noise_seconds=hyperparameters.noise_seconds / mean_seconds)
    else:
        embeddings = _center_embeddings(_reduce_dimension(embeddings))
        plda = _estimate_plda(embeddings, hyperparameters.drift_variance)
    return cluster_recordings(
        plda, embeddings, count_range, hyperparameters.group_threshold, adapts_shared_variance=has_known_scale
    )


def _normalize_embeddings(embeddings: Sequence[Array]) -> Array:
    """Return a float32 matrix of unit rows. Normalizing before the cast keeps any float64 magnitude."""
    matrix = np.empty((len(embeddings), len(embeddings[0])), np.float32)
    for rows in make_batch_slices(len(embeddings), NORMALIZATION_BATCH_SIZE):
        block = np.array(embeddings[rows], np.float64)
        if not (np.isfinite(block).all() and block.any(1).all()):
            raise SpkidError("Some of the embeddings in `vectors` are zero, or not finite.")
        matrix[rows] = normalize_length(block)
    return matrix


def group(
    model: ModelSource,
    *audio: AudioInput,
    num_speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> Grouping:
    """Cluster the utterances of recordings, directories and corpora by speaker. Any labels are ignored."""
    count_range = make_speaker_count_range(num_speakers, min_speakers, max_speakers)
    extractor = BatchEmbeddingExtractor.from_inputs(model, audio, channel)
    with use_threads(jobs):
        utterances, embeddings = extractor.extract_normalized_matrix()
        speakers = _assign_speakers(extractor.model, embeddings, count_range)
    return Grouping(
        speakers={utterance.name: speaker for utterance, speaker in zip(utterances, speakers)},
        clips={utterance.name: utterance.clip for utterance in utterances if utterance.samples is None},
        skipped=extractor.skipped,
    )


def group_vectors(
    model: ModelSource,
    vectors: Mapping[str, Array],
    *,
    num_speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    jobs: int | None = None,
) -> Grouping:
    """Cluster the embeddings that `embed` extracted with `model`, by speaker. The result has no `clips`."""
    count_range = make_speaker_count_range(num_speakers, min_speakers, max_speakers)
    shapes = sorted(set(map(np.shape, vectors.values())))
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise SpkidError(
            f"`vectors` must have at least one embedding, and all of one length, got the shapes {shapes[:3]}."
        )
    (dim,) = shapes[0]
    check_matrix_size(len(vectors), dim)
    embeddings = _normalize_embeddings(list(vectors.values()))
    model = Model.from_source(model)
    expected_dim = model.embedding_dim
    if dim != expected_dim:
        raise SpkidError(
            f"Expected embedding dimension {expected_dim:,} for the model {model.path.name}, got {dim:,}. "
            "Give the model that extracted them."
        )
    for vector in vectors.values():
        check_model_key(model, vector)
    with use_threads(jobs):
        speakers = _assign_speakers(model, embeddings, count_range)
    return Grouping(dict(zip(vectors, speakers)), clips={}, skipped=[])
