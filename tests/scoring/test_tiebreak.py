"""The tiebreak scorer against its two component scorers."""

import numpy as np

from tests.in_memory import TrainedSystem


def train_system(override):
    return TrainedSystem("gmm-svm-tiebreak", "projection.nap=2", override, speakers=8)


def compute_pairwise_differences(scores):
    """Return each test's score differences [tests, models, models]."""
    return scores[:, :, None] - scores[:, None]


def test_tiebreak_reorders_only_near_ties_in_svm_order():
    gmm_scores = train_system("scorer=gmm-ubm").scores
    gmm_differences = compute_pairwise_differences(gmm_scores)
    svm_differences = compute_pairwise_differences(train_system("scorer=svm").scores)

    trained = train_system("tiebreak.margin=0.4")

    differences = compute_pairwise_differences(trained.scores)
    is_reordered = differences * gmm_differences < 0
    assert is_reordered.any()
    assert (abs(gmm_differences[is_reordered]) < 0.4).all()
    assert (differences * svm_differences > 0)[is_reordered].all()
    trained.assert_identifies_all()
    trained.assert_trials_independent()
    np.testing.assert_allclose(train_system("tiebreak.margin=0").scores, gmm_scores)
