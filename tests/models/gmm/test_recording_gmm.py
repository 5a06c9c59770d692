"""The embedding from a mixture that is fitted to one recording."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

from spkid.arrays import ragged
from spkid.models.gmm.recording_gmm import RecordingGmmExtractor
from spkid.models.gmm.speaker_gmms import fit_gmm
from tests.in_memory import DIMS, TrainedSystem, simulate_utterances


def build_extractor(override):
    return TrainedSystem("thesis", override).system.get_method(RecordingGmmExtractor)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_fit_gmm_matches_sklearn_from_same_initialization():
    frames = simulate_utterances([0], 1, seed=0, length=600).column("frames")[0]
    variance_floor = np.full(DIMS, 1e-6)

    initial_gmm = fit_gmm(frames, 3, variance_floor, iteration_count=0, seed=1)
    gmm = fit_gmm(frames, 3, variance_floor, iteration_count=6, seed=1)

    reference = GaussianMixture(
        3,
        covariance_type="diag",
        max_iter=6,
        tol=0,
        reg_covar=0,
        weights_init=initial_gmm.weights,
        means_init=initial_gmm.means,
        precisions_init=1 / initial_gmm.variances,
    )
    np.testing.assert_allclose(gmm.means, reference.fit(frames.astype(float)).means_, atol=2e-3)


@pytest.mark.parametrize(("frame_count", "distinct_count"), [(1, 1), (40, 10), (400, 64)])
def test_recording_gmm_repeats_means_of_short_recording(frame_count, distinct_count):
    extractor = build_extractor("recording-gmm.gaussians=64")
    batch = simulate_utterances([0], 1, seed=0, length=frame_count).read()

    means = extractor.apply(batch)["raw"].reshape(64, DIMS)

    assert len(np.unique(means, axis=0)) == distinct_count
    np.testing.assert_array_equal(means, np.resize(means[:distinct_count], means.shape))


def test_recording_gmm_depends_only_on_recording_and_seed():
    extractor = build_extractor("seed=0")
    frames = simulate_utterances([0], 3, seed=0).column("frames")
    last_utterance = {"frames": ragged(frames[2:])}

    embedding = extractor.apply(last_utterance)["raw"]

    np.testing.assert_array_equal(extractor.apply({"frames": frames})["raw"][2:], embedding)
    assert not np.allclose(build_extractor("seed=1").apply(last_utterance)["raw"], embedding)


def test_thesis_system_trains_only_on_enrollment():
    trained = TrainedSystem("thesis")
    assert {method.trains_on for method in trained.system.get_methods() if method.learns} == {"enrol"}
    trained.assert_trials_independent()
