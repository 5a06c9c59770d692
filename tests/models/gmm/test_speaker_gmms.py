"""The scorer that fits a mixture to each speaker."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from spkid.errors import SpkidError
from spkid.models.gmm.ubm import Ubm
from tests.in_memory import TrainedSystem


def compute_mean_log_likelihood(frames, weights, means, variances):
    log_densities = [multivariate_normal(*gaussian).logpdf(frames) for gaussian in zip(means, variances)]
    return logsumexp(log_densities, axis=0, b=weights[:, None]).mean()


def score_models(frames, models):
    gmms = zip(models["weights"], models["means"], models["variances"])
    return np.array([compute_mean_log_likelihood(frames, *gmm) for gmm in gmms])


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize("against", ["ubm", "cohort"])
def test_speaker_gmm_score_matches_log_likelihood_ratio(covariance, against):
    trained = TrainedSystem("gmm", f"gmm.covariance={covariance}", f"gmm.against={against}", "gmm.cohort=3")

    frames = trained.tests["frames"][0]
    if against == "ubm":
        background_score = compute_mean_log_likelihood(
            frames, **trained.system.get_method(Ubm).gmm.to_arrays()
        )
    else:
        background_score = np.log(np.exp(score_models(frames, trained.system.scorer.params)).mean())
    expected = score_models(frames, trained.models) - background_score
    np.testing.assert_allclose(trained.scores[0], expected, atol=1e-3)
    np.testing.assert_allclose(trained.models["weights"].sum(1), 1)
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_speaker_gmm_rejects_too_many_gaussians():
    with pytest.raises(SpkidError, match="s00 has 600 frames. The largest that works is 30"):
        TrainedSystem("gmm", "gmm.gaussians=31")
