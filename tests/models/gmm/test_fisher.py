"""The Fisher vector extractor."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from spkid.errors import SpkidError
from spkid.models.gmm.ubm import Ubm
from tests.in_memory import TrainedSystem


@pytest.mark.parametrize("power", [1, 0.5])
def test_fisher_vector_matches_numerical_gradient(power):
    trained = TrainedSystem(
        "fisher-svm", "fisher.weights=true", "fisher.variances=true", f"fisher.power={power}"
    )
    ubm = trained.system.get_method(Ubm).gmm
    frames = trained.tests["frames"][0]

    def compute_log_likelihood(parameters):
        gaussian_parameters, weight_logits = np.split(parameters, [2 * ubm.means.size])
        means, deviations = gaussian_parameters.reshape(2, *ubm.means.shape)
        log_densities = norm.logpdf(frames[:, None], means, deviations).sum(2)
        return logsumexp(log_densities, axis=1, b=softmax(weight_logits)).mean()

    parameters = np.concatenate([ubm.means.ravel(), np.sqrt(ubm.variances).ravel(), np.log(ubm.weights)])
    mean_information = (ubm.weights[:, None] / ubm.variances).ravel()
    fisher_information = np.concatenate([mean_information, 2 * mean_information, ubm.weights])
    expected = approx_fprime(parameters, compute_log_likelihood) / np.sqrt(fisher_information)
    embedding = trained.tests["raw"][0]
    np.testing.assert_allclose(np.sign(embedding) * abs(embedding) ** (1 / power), expected, atol=1e-3)


def test_fisher_svm_identifies_speakers():
    trained = TrainedSystem("fisher-svm", "projection.nap=2")
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_fisher_vector_rejects_full_covariance_ubm():
    with pytest.raises(SpkidError, match="diagonal UBM"):
        TrainedSystem("fisher-svm", "ubm.covariance=full")
