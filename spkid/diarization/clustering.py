"""The clustering stage: agglomeration by the PLDA log-likelihood ratio, and Viterbi reassignment."""

import numpy as np

from spkid.arrays import Array, make_batch_slices
from spkid.clustering.llr_linkage import compute_assignment_llrs, merge_clusters
from spkid.clustering.plda import ClusterStatistics, SphericalPlda
from spkid.clustering.speaker_count import SpeakerCountRange, keep_speaker_count
from spkid.diarization.embedding import Segmentation
from spkid.diarization.viterbi import compute_change_costs, decode_viterbi
from spkid.inference.hyperparameters import Hyperparameters

CHUNK_SEGMENT_COUNT = 300
"""The initial clusters are found within chunks of about this size, so that the work is linear."""


def cluster_segments(
    segmentation: Segmentation,
    embeddings: Array,
    count_range: SpeakerCountRange,
    hyperparameters: Hyperparameters,
    adapts_plda: bool,
) -> Array:
    """Return the speaker label of each segment, from the `embeddings` [segments, dimension].

    With `adapts_plda`, the noise is estimated from the recording, for embeddings of an unknown scale.
    """
    durations = segmentation.durations
    order, pause_seconds = segmentation.order_segments()
    is_continuation = np.isfinite(pause_seconds)
    plda = hyperparameters.plda
    earlier = order[np.flatnonzero(is_continuation) - 1]
    later = order[is_continuation]
    if adapts_plda and len(later):
        cosines = np.einsum("ij,ij->i", embeddings[earlier], embeddings[later])
        plda = plda.adapt(cosines, float(1 / np.mean(1 / durations[earlier])))
    segments = plda.compute_statistics(embeddings, durations)
    total_seconds = durations.sum()

    def compute_log_prior_odds(first_seconds: Array, second_seconds: Array) -> Array:
        # The prior of a partition is the product of its speakers' shares of the speech, to a power.
        share_ratios = total_seconds / first_seconds + total_seconds / second_seconds
        return hyperparameters.small_speaker_penalty * np.log(share_ratios) - hyperparameters.merge_threshold

    def update_labels(old_labels: Array, new_labels: Array) -> Array:
        return np.unique(keep_speaker_count(old_labels, new_labels, count_range), return_inverse=True)[1]

    labels = _cluster_chunks(plda, segments, count_range.min_speakers)
    previous_count = np.inf
    while labels.max() + 1 < previous_count:
        previous_count = labels.max() + 1
        labels = merge_clusters(plda, segments.pool(labels), count_range, compute_log_prior_odds)[labels]
        labels = update_labels(labels, compute_assignment_llrs(plda, segments, labels).argmax(1))

    # Decoding comes last: it moves short turns to a similar speaker, and the two would then merge.
    llrs = compute_assignment_llrs(plda, segments, labels)
    decoded_labels = np.empty_like(labels)
    decoded_labels[order] = decode_viterbi(llrs[order], compute_change_costs(pause_seconds, hyperparameters))
    return update_labels(labels, decoded_labels)


def _cluster_chunks(plda: SphericalPlda, segments: ClusterStatistics, min_speakers: int) -> Array:
    """Return initial labels, which no two chunks share. With no prior, there are more than the speakers."""
    segment_count = len(segments.durations)
    chunk_count = -(-segment_count // CHUNK_SEGMENT_COUNT)
    labels = np.empty(segment_count, int)
    label_count = 0
    for chunk in make_batch_slices(segment_count, -(-segment_count // chunk_count)):
        statistics = ClusterStatistics(segments.sums[chunk], segments.durations[chunk])
        labels[chunk] = label_count + merge_clusters(plda, statistics, SpeakerCountRange(min_speakers))
        label_count = labels[chunk].max() + 1
    return labels
