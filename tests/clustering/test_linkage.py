"""Average linkage, and agglomeration by the PLDA log-likelihood ratio."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from spkid.arrays import normalize_length
from spkid.clustering import agglomerative, llr_linkage
from spkid.clustering.plda import ClusterStatistics, SphericalPlda
from spkid.clustering.speaker_count import SpeakerCountRange

ANY_COUNT = SpeakerCountRange()
PLDA = SphericalPlda(shared_variance=0.4, drift_variance=0.06, noise_seconds=1.5, dimension=30)
RECORDING_PLDA = SphericalPlda(shared_variance=0.4, drift_variance=0.06, noise_seconds=0.75, dimension=30)


def generate_neural_embeddings(segment_counts, shared_weight=0.0):
    """Return embeddings whose within-speaker cosine is about 0.5, and their speakers."""
    rng = np.random.default_rng(0)
    speakers = rng.permutation(np.repeat(np.arange(len(segment_counts)), segment_counts))
    centers = rng.standard_normal((len(segment_counts), 192)) + shared_weight * rng.standard_normal(192)
    noise = normalize_length(rng.standard_normal((len(speakers), 192)))
    return normalize_length(normalize_length(centers)[speakers] + noise), speakers


def assert_same_partition(actual, expected):
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("min_similarity", [-np.inf, 0.3])
def test_build_dendrogram_tiled_matches_scipy(monkeypatch, min_similarity):
    embeddings = normalize_length(np.random.default_rng(0).standard_normal((150, 6), np.float32))
    expected = agglomerative.build_dendrogram(embeddings, min_similarity)
    monkeypatch.setattr(agglomerative, "TILE_SIZE", 64)
    actual = agglomerative.build_dendrogram(embeddings, min_similarity)
    np.testing.assert_allclose(actual.similarities, expected.similarities, atol=1e-5)
    cluster_count = expected.count_clusters(0.3)
    assert_same_partition(actual.assign_labels(cluster_count), expected.assign_labels(cluster_count))


def test_build_dendrogram_approximate_merges_find_speakers(monkeypatch):
    monkeypatch.setattr(agglomerative, "TILE_SIZE", 64)
    monkeypatch.setattr(agglomerative, "MAX_EXACT_CLUSTERS", 50)
    embeddings, speakers = generate_neural_embeddings([20] * 10)
    assert_same_partition(agglomerative.build_dendrogram(embeddings).assign_labels(10), speakers)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_build_dendrogram_identical_embeddings(count):
    dendrogram = agglomerative.build_dendrogram(normalize_length(np.ones((count, 3), np.float32)))
    assert dendrogram.assign_labels(dendrogram.count_clusters(0.9)).tolist() == [0] * count


def compute_statistics(embeddings, seconds=1.5):
    return PLDA.compute_statistics(embeddings, np.full(len(embeddings), seconds))


def compute_pair_llrs(statistics):
    products = statistics.sums @ statistics.sums.T
    norms = products.diagonal()
    durations = statistics.durations
    return PLDA.compute_llrs(products, (norms[:, None], norms), (durations[:, None], durations))


def test_compute_llrs_matches_gaussian_densities():
    durations = np.array([2.0, 7.0])
    means = np.random.default_rng(0).standard_normal((2, 30)) / 5
    variances = 1.06 + 1.5 / durations

    def compute_log_density(covariance):
        matrix = np.array([[variances[0], covariance], [covariance, variances[1]]]) / 30
        return multivariate_normal(cov=matrix).logpdf(means.T).sum()

    actual = compute_pair_llrs(ClusterStatistics(means * durations[:, None], durations))[0, 1]
    assert actual == pytest.approx(compute_log_density(1) - compute_log_density(0.4))


def test_compute_llrs_evidence_grows_with_cluster_size():
    embeddings, speakers = generate_neural_embeddings([32, 32], shared_weight=1)
    llrs = []
    for size in (2, 8, 32):
        rows = np.concatenate([np.flatnonzero(speakers == speaker)[:size] for speaker in (0, 1)])
        llrs.append(compute_pair_llrs(compute_statistics(embeddings[rows]).pool(speakers[rows]))[0, 1])
    assert 0 > llrs[0] > llrs[1] > llrs[2]


@pytest.mark.parametrize("seed", range(4))
def test_merge_clusters_matches_exhaustive_greedy_search(seed, monkeypatch):
    monkeypatch.setattr(llr_linkage, "MAX_PAIR_SCORES", 200)
    rng = np.random.default_rng(seed)
    embeddings = normalize_length(rng.standard_normal((40, 5)))
    statistics = PLDA.compute_statistics(embeddings, rng.uniform(0.3, 2, 40))
    expected = np.arange(40)
    while True:
        llrs = compute_pair_llrs(statistics.pool(expected))
        np.fill_diagonal(llrs, -np.inf)
        if llrs.max() <= 0:
            break
        target, source = np.unravel_index(llrs.argmax(), llrs.shape)
        expected = np.unique(np.where(expected == source, target, expected), return_inverse=True)[1]
    assert 1 < expected.max() < 30
    assert_same_partition(llr_linkage.merge_clusters(PLDA, statistics, ANY_COUNT), expected)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_merge_clusters_exact_speaker_count(count):
    statistics = compute_statistics(generate_neural_embeddings([30, 20, 40])[0])
    assert len(set(llr_linkage.merge_clusters(PLDA, statistics, SpeakerCountRange(count, count)))) == count


def test_compute_assignment_llrs_leaves_segment_out():
    statistics = compute_statistics(generate_neural_embeddings([5])[0])
    actual = llr_linkage.compute_assignment_llrs(PLDA, statistics, np.array([0, 0, 0, 0, 1]))
    expected = compute_pair_llrs(statistics.pool(np.array([0, 1, 1, 1, 2])))
    np.testing.assert_allclose(actual[0], expected[0, 1:])
    assert actual[4, 1] == 0


@pytest.mark.parametrize("recording_counts", [[1], [40], [1] * 30, [50, 1, 4, 20], [60] * 12])
def test_cluster_recordings_finds_speakers(recording_counts):
    embeddings, speakers = generate_neural_embeddings(recording_counts)
    assert_same_partition(llr_linkage.cluster_recordings(RECORDING_PLDA, embeddings, ANY_COUNT, 0), speakers)


@pytest.mark.parametrize("count_range", [ANY_COUNT, SpeakerCountRange(200, 200), SpeakerCountRange(1, 50)])
def test_cluster_recordings_local_merges_match_exact(monkeypatch, count_range):
    embeddings, _ = generate_neural_embeddings([1] * 20 + [3] * 20 + [12] * 20)
    plda = replace(RECORDING_PLDA, noise_seconds=0.7)  # Average linkage then merges almost nothing.
    expected = llr_linkage.cluster_recordings(plda, embeddings, count_range, 0)
    monkeypatch.setattr(llr_linkage, "MAX_EXACT_CLUSTERS", 10)
    assert_same_partition(llr_linkage.cluster_recordings(plda, embeddings, count_range, 0), expected)


def test_cluster_recordings_adapts_to_common_channel():
    embeddings, speakers = generate_neural_embeddings([1] * 24 + [2] * 8)
    arguments = RECORDING_PLDA, normalize_length(embeddings + 0.06), ANY_COUNT, 0
    assert not llr_linkage.cluster_recordings(*arguments).any()
    assert_same_partition(llr_linkage.cluster_recordings(*arguments, adapts_shared_variance=True), speakers)


def test_from_cosines_reproduces_cosines():
    plda = SphericalPlda.from_cosines(0.2, 0.6, relative_drift=0.1, dimension=30)
    covariances = np.array([plda.shared_variance, 1 + plda.drift_variance])
    assert covariances / plda.compute_variances(1) == pytest.approx([0.2, 0.6])
