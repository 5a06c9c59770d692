"""Statistics of a column of embeddings, as sums over blocks. No pass holds all the embeddings in memory."""

from functools import partial

import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels
from spkid.core.data import Data
from spkid.core.method import Passes
from spkid.models.linear_transforms import SCATTER_BLOCK_SIZE, SpeakerStatistics

MAX_ACCUMULATED_DIM = 2400
"""Above this dimension, a scatter matrix for each block costs too much, so a back end trains on a sample."""
MEAN_BLOCK_SIZE = 256


def read_embedding_dim(data: Data, column: str) -> int:
    """Return the dimension of the embeddings in `column`."""
    return int(data.read(np.arange(1))[column].shape[1])


def accumulate_mean(data: Data, column: str, passes: Passes) -> Array:
    """Return the mean [D] of `column`, in one pass."""
    blocks = data.blocks(MEAN_BLOCK_SIZE, by_duration=False)
    return passes.total(partial(_sum_embeddings, column), data, blocks)["sum"] / data.count


def accumulate_variances(data: Data, column: str, mean: Array, passes: Passes) -> Array:
    """Return the variances [D] of `column` about its `mean` [D], in one pass."""
    blocks = data.blocks(MEAN_BLOCK_SIZE, by_duration=False)
    return passes.total(partial(_sum_squared_deviations, column, mean), data, blocks)["sum"] / data.count


def accumulate_speaker_statistics(data: Data, column: str, passes: Passes) -> SpeakerStatistics:
    """Return the statistics of `column` by `speaker`.

    The scatter needs a second pass, about the speakers' means: a difference of sums could be indefinite.
    """
    speakers, speaker_indices = encode_labels(data.column("speaker"))
    data = data.with_columns({"speaker_index": speaker_indices})
    blocks = data.blocks(SCATTER_BLOCK_SIZE, by_duration=False)
    utterance_counts = np.bincount(speaker_indices)
    speaker_sums = passes.total(partial(_sum_by_speaker, column, len(speakers)), data, blocks)["sum"]
    speaker_means = speaker_sums / utterance_counts[:, None]
    within_scatter = passes.total(partial(_sum_within_scatter, column, speaker_means), data, blocks)["sum"]
    return SpeakerStatistics(utterance_counts, speaker_means, within_scatter)


def _sum_embeddings(column: str, batch: Batch) -> Arrays:
    return {"sum": batch[column].sum(0, np.float64)}


def _sum_squared_deviations(column: str, mean: Array, batch: Batch) -> Arrays:
    return {"sum": np.square(batch[column] - mean).sum(0)}


def _sum_by_speaker(column: str, speaker_count: int, batch: Batch) -> Arrays:
    embeddings = batch[column].astype(np.float64)
    sums = np.zeros((speaker_count, embeddings.shape[1]))
    np.add.at(sums, batch["speaker_index"], embeddings)
    return {"sum": sums}


def _sum_within_scatter(column: str, speaker_means: Array, batch: Batch) -> Arrays:
    deviations = batch[column] - speaker_means[batch["speaker_index"]]
    return {"sum": deviations.T @ deviations}
