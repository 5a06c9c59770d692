"""Anchor models and adaptation from reference speakers, against frame-by-frame formulas."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from scipy.special import softmax
from scipy.stats import norm
from sklearn.linear_model import Ridge

from spkid.errors import SpkidError
from spkid.models.gmm.ubm import Ubm
from spkid.models.subspace.reference_speakers import ReferenceSpeakers
from tests.in_memory import TrainedSystem

RELEVANCE = 30


class FrameLevelOracle:
    """Computes from the first test's frames, under the UBM's alignment, without Baum-Welch statistics."""

    def __init__(self, trained):
        self.ubm = trained.system.get_method(Ubm).gmm
        self.frames = trained.tests["frames"][0]
        self.deviations = np.sqrt(self.ubm.variances)
        self.offsets = trained.system.get_method(ReferenceSpeakers).params
        self.posteriors = softmax(self.compute_log_densities(0) + np.log(self.ubm.weights), axis=1)

    def convert_to_means(self, offset):
        return self.ubm.means + offset * self.deviations

    def compute_log_densities(self, offset):
        return norm.logpdf(self.frames[:, None], self.convert_to_means(offset), self.deviations).sum(2)

    def compute_mean_llrs(self, kind):
        ubm_log_densities = self.compute_log_densities(0)
        llrs = [self.compute_log_densities(offset) - ubm_log_densities for offset in self.offsets[kind]]
        return np.sum(self.posteriors * llrs, axis=(1, 2)) / len(self.frames)

    def map_adapt_means(self, prior_offset, relevance):
        counts = self.posteriors.sum(0)[:, None]
        sums = self.posteriors.T @ self.frames
        return (sums + relevance * self.convert_to_means(prior_offset)) / (counts + relevance)


def train_and_check_system(adaptation_method, *overrides):
    trained = TrainedSystem(
        "gmm-svm",
        "references.clusters=4",
        f"adapt.method={adaptation_method}",
        f"adapt.relevance={RELEVANCE}",
        "projection.nap=0",
        *overrides,
    )
    trained.assert_identifies_all()
    trained.assert_trials_independent()
    return trained


def assert_adapted_from_prior(trained, prior_offset):
    expected = FrameLevelOracle(trained).map_adapt_means(prior_offset, RELEVANCE)
    np.testing.assert_allclose(trained.tests["means"][0], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["speakers", "clusters"])
def test_anchor_embedding_matches_log_likelihood_ratios(kind):
    trained = TrainedSystem("anchor", f"anchor.against={kind}", "references.clusters=12")
    expected = FrameLevelOracle(trained).compute_mean_llrs(kind)
    np.testing.assert_allclose(trained.tests["raw"][0], expected, atol=1e-3)
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_speaker_cluster_prior_matches_most_likely_ward_cluster():
    trained = train_and_check_system("speaker-clusters")

    oracle = FrameLevelOracle(trained)
    offsets = oracle.offsets["speakers"]
    supervectors = (offsets * np.sqrt(oracle.ubm.weights)[:, None]).reshape(len(offsets), -1)
    labels = fcluster(ward(supervectors), 4, "maxclust")
    centroids = [offsets[labels == label].mean(0) for label in range(1, 5)]
    clusters = oracle.offsets["clusters"]
    np.testing.assert_allclose(np.sort(clusters, axis=0), np.sort(centroids, axis=0), atol=1e-5)
    assert_adapted_from_prior(trained, clusters[oracle.compute_mean_llrs("clusters").argmax()])


def test_rsw_prior_matches_weighted_ridge_regression_on_frames():
    trained = train_and_check_system("rsw", "rsw.nearest=5", "rsw.ridge=3")

    oracle = FrameLevelOracle(trained)
    nearest_offsets = oracle.offsets["speakers"][np.argsort(-oracle.compute_mean_llrs("speakers"))[:5]]
    targets = (oracle.frames[:, None] - oracle.ubm.means) / oracle.deviations
    inputs = np.tile(nearest_offsets.reshape(5, -1).T, (len(targets), 1))
    sample_weights = np.broadcast_to(oracle.posteriors[..., None], targets.shape)
    regression = Ridge(3, fit_intercept=False).fit(inputs, targets.ravel(), sample_weights.ravel())
    assert_adapted_from_prior(trained, np.tensordot(regression.coef_, nearest_offsets, 1))


def test_rmp_prior_matches_ridge_regression_on_correlated_components():
    trained = train_and_check_system("rmp", "rmp.sources=2", "rmp.ridge=0.5", "references.relevance=8")

    oracle = FrameLevelOracle(trained)
    offsets = oracle.offsets["speakers"]
    test_offset = (oracle.map_adapt_means(0, relevance=8) - oracle.ubm.means) / oracle.deviations
    component_rows = (offsets - offsets.mean(0)).swapaxes(0, 1).reshape(oracle.ubm.component_count, -1)
    correlations = abs(np.corrcoef(component_rows))
    prior_offset = np.empty(test_offset.shape)
    for target, dim in np.ndindex(test_offset.shape):
        sources = np.argsort(-correlations[target])[1:3]
        regression = Ridge(0.5).fit(offsets[:, sources, dim], offsets[:, target, dim])
        prior_offset[target, dim] = regression.predict(test_offset[None, sources, dim])[0]
    assert_adapted_from_prior(trained, prior_offset)


def test_reference_speakers_rejects_more_than_background_size():
    with pytest.raises(SpkidError, match="The largest that works is 20"):
        TrainedSystem("anchor", "references.speakers=21")
