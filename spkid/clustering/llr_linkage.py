"""Agglomerative clustering by the PLDA log-likelihood ratio between clusters."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spkid.arrays import Array, group_rows, make_batch_slices
from spkid.clustering.agglomerative import (
    MAX_EXACT_CLUSTERS,
    TILE_SIZE,
    build_dendrogram,
    compute_between_cosine,
    label_connected_components,
)
from spkid.clustering.plda import MIN_WITHIN_COSINE, ClusterStatistics, SphericalPlda
from spkid.clustering.speaker_count import SpeakerCountRange
from spkid.parallel import map_in_threads

type LogPriorOdds = Callable[[Array, Array], Array | float]
"""Maps the durations of two clusters to the log prior odds that they are one speaker."""

MAX_PAIR_SCORES = TILE_SIZE**2
MIN_LOCAL_MERGE_FRACTION = 0.2
"""If fewer of the clusters merge locally, scoring all pairs again costs more than the exact merges do."""


class _Agglomeration:
    """Clusters that each know their best partner, as in Müllner's generic algorithm (2011).

    The memory is linear in the number of clusters. A merge makes the clusters that had chosen either part
    stale, and a stale cluster searches again only when its old score is the highest.
    """

    def __init__(self, plda: SphericalPlda, statistics: ClusterStatistics, prior: LogPriorOdds) -> None:
        self._plda = plda
        self._prior = prior
        self._sums = statistics.sums.copy()
        self._durations = statistics.durations.astype(np.float64)
        self._squared_norms = np.einsum("ij,ij->i", self._sums, self._sums)
        count = len(self._durations)
        self._is_merged = np.zeros(count, bool)
        self._is_stale = np.zeros(count, bool)
        self._partners = np.empty(count, int)
        self._scores = np.empty(count)
        order = self._durations.argsort(kind="stable")
        tiles = make_batch_slices(count, MAX_PAIR_SCORES // count + 1)
        list(map_in_threads(self._find_partners, [order[tile] for tile in tiles]))

    def _find_partners(self, rows: Array) -> None:
        row_durations = self._durations[rows, None]
        # Rows of one duration share the terms that depend only on it, which are most of the work.
        durations = row_durations if np.ptp(row_durations) else row_durations[:1], self._durations
        squared_norms = self._squared_norms[rows, None], self._squared_norms
        scores = self._plda.compute_llrs(self._sums[rows] @ self._sums.T, squared_norms, durations)
        scores += self._prior(*durations)
        scores[:, self._is_merged] = -np.inf
        scores[np.arange(len(rows)), rows] = -np.inf
        self._partners[rows] = scores.argmax(1)
        self._scores[rows] = scores[np.arange(len(rows)), self._partners[rows]]
        self._is_stale[rows] = False

    def _find_best_pair(self) -> tuple[int, int, float]:
        """Return the two clusters with the highest log posterior odds, and those odds."""
        while self._is_stale[row := int(self._scores.argmax())]:
            self._find_partners(np.array([row]))
        return row, int(self._partners[row]), float(self._scores[row])

    def _merge_pair(self, target: int, source: int) -> None:
        """Add the cluster `source` to `target`."""
        self._sums[target] += self._sums[source]
        self._durations[target] += self._durations[source]
        self._squared_norms[target] = self._sums[target] @ self._sums[target]
        self._is_merged[source] = True
        self._scores[source] = -np.inf
        self._is_stale |= (self._partners == target) | (self._partners == source)
        self._find_partners(np.array([target]))

    def find_neighborhoods(self) -> list[Array]:
        """Return the sets of clusters that best partners connect, where those are probably one speaker."""
        rows = np.flatnonzero(self._scores > 0)
        edges = np.column_stack([rows, self._partners[rows]])
        return group_rows(label_connected_components(len(self._scores), edges))

    def merge_greedily(self, count_range: SpeakerCountRange) -> Array:
        """Merge as `merge_clusters` does, and return the pairs [merges, 2]."""
        pairs = []
        for remaining_count in range(len(self._scores), count_range.min_speakers, -1):
            target, source, log_odds = self._find_best_pair()
            if log_odds <= 0 and remaining_count <= count_range.max_speakers:
                break
            self._merge_pair(target, source)
            pairs.append((target, source))
        return np.array(pairs, int).reshape(-1, 2)


def merge_clusters(
    plda: SphericalPlda,
    statistics: ClusterStatistics,
    count_range: SpeakerCountRange,
    prior: LogPriorOdds = lambda *_: 0.0,
) -> Array:
    """Merge the most probable pair while it is more probably one speaker than two, within `count_range`.

    Return the speaker label [clusters] of each cluster of `statistics`, numbered from 0.
    """
    pairs = _Agglomeration(plda, statistics, prior).merge_greedily(count_range)
    return label_connected_components(len(statistics.durations), pairs)


def _merge_many_clusters(
    plda: SphericalPlda, statistics: ClusterStatistics, count_range: SpeakerCountRange, prior: LogPriorOdds
) -> Array:
    """Return the result of `merge_clusters`, approximately if there are over `MAX_EXACT_CLUSTERS`.

    Each exact merge reads all the clusters, so they first merge within their neighborhoods.
    """
    cluster_count = len(statistics.durations)
    agglomeration = _Agglomeration(plda, statistics, prior)
    if cluster_count > MAX_EXACT_CLUSTERS:
        local_pairs = [np.empty((0, 2), int)]
        for rows in agglomeration.find_neighborhoods():
            if len(rows) > 1:
                neighborhood = ClusterStatistics(statistics.sums[rows], statistics.durations[rows])
                local_agglomeration = _Agglomeration(plda, neighborhood, prior)
                local_pairs.append(rows[local_agglomeration.merge_greedily(SpeakerCountRange())])
        pairs = np.concatenate(local_pairs)
        if MIN_LOCAL_MERGE_FRACTION * cluster_count <= len(pairs) <= cluster_count - count_range.min_speakers:
            labels = label_connected_components(cluster_count, pairs)
            return _merge_many_clusters(plda, statistics.pool(labels), count_range, prior)[labels]
    return label_connected_components(cluster_count, agglomeration.merge_greedily(count_range))


def compute_assignment_llrs(plda: SphericalPlda, segments: ClusterStatistics, labels: Array) -> Array:
    """Return the log-likelihood ratios [segments, clusters] for the clusters that `labels` form.

    A segment is left out of its own cluster, or a wrong label would confirm itself. If it is alone there,
    the ratio is 0.
    """
    clusters = segments.pool(labels)
    products = (segments.sums @ clusters.sums.T).astype(np.float64)
    segment_norms = np.einsum("ij,ij->i", segments.sums, segments.sums)
    cluster_norms = np.einsum("ij,ij->i", clusters.sums, clusters.sums)
    llrs = plda.compute_llrs(
        products, (segment_norms[:, None], cluster_norms), (segments.durations[:, None], clusters.durations)
    )
    llrs[np.arange(len(labels)), labels] = 0
    rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    own = rows, labels[rows]
    llrs[own] = plda.compute_llrs(
        products[own] - segment_norms[rows],
        (segment_norms[rows], cluster_norms[labels[rows]] - 2 * products[own] + segment_norms[rows]),
        (segments.durations[rows], clusters.durations[labels[rows]] - segments.durations[rows]),
    )
    return llrs


def cluster_recordings(
    plda: SphericalPlda,
    embeddings: Array,
    count_range: SpeakerCountRange,
    threshold: float,
    adapts_shared_variance: bool = False,
) -> Array:
    """Return the speaker label of each of the length-normalized `embeddings` [recordings, dimension].

    Each recording has a duration of 1 in `plda`: the noise between sessions does not fall with its length.
    For speed, average linkage first joins the recordings that are more similar than one speaker's are on
    average. With `adapts_shared_variance`, the similarity that remains is attributed to a common channel.

    Clusters then merge at log odds above `threshold`. As in a Chinese restaurant process, the prior odds grow
    with the number of recordings in the pair. They also grow with the odds that a recording has joined a
    cluster rather than started one, so the merging is repeated until that is stable.
    """
    durations = np.ones(len(embeddings))
    within_cosine = float((1 + plda.drift_variance) / plda.compute_variances(durations[0]))
    dendrogram = build_dendrogram(embeddings, within_cosine)
    labels = dendrogram.assign_labels(max(dendrogram.count_clusters(within_cosine), count_range.min_speakers))
    if adapts_shared_variance:
        speaker_fraction = np.clip(
            1 - compute_between_cosine(embeddings, labels) / within_cosine, MIN_WITHIN_COSINE, 1
        )
        plda = replace(plda, shared_variance=1 - speaker_fraction * (1 - plda.shared_variance))
    statistics = plda.compute_statistics(embeddings, durations).pool(labels)

    def compute_log_prior_odds(first_sizes: Array, second_sizes: Array) -> Array:
        cluster_count = len(statistics.durations)
        join_odds = (len(embeddings) - cluster_count + 1) / cluster_count
        return np.log((first_sizes + second_sizes) / 2 * join_odds) - threshold

    while True:
        merged_labels = _merge_many_clusters(plda, statistics, count_range, compute_log_prior_odds)
        if merged_labels.max() + 1 == len(merged_labels):
            return labels
        labels = merged_labels[labels]
        statistics = statistics.pool(merged_labels)
