"""The GLDS polynomial expansion and its extractor."""

import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

from spkid.errors import SpkidError
from spkid.models.frame_level.glds import compute_mean_monomials
from tests.in_memory import TrainedSystem


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 5])
def test_compute_mean_monomials_matches_sklearn(degree):
    frames = np.random.default_rng(0).normal(size=(1500, 4)).astype(np.float32)
    expected = PolynomialFeatures(degree).fit_transform(frames.astype(float)).mean(0)
    np.testing.assert_allclose(compute_mean_monomials(frames, degree), expected, atol=1e-4)


@pytest.mark.parametrize(("degree", "expected_dim"), [(2, 136), (3, 816), (4, 3876), (5, 15504)])
def test_compute_mean_monomials_dimension_for_15_features(degree, expected_dim):
    assert len(compute_mean_monomials(np.ones((2, 15), np.float32), degree)) == expected_dim


def test_glds_svm_identifies_speakers():
    trained = TrainedSystem("glds-svm", "projection.nap=3")
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_glds_rejects_more_inputs_than_features():
    with pytest.raises(SpkidError, match="The largest that works is 5"):
        TrainedSystem("glds-svm", "glds.inputs=6")
