"""The kernel Fisher discriminant against its closed form in explicit coordinates."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from tests.in_memory import TrainedSystem

KFD_C = 2


def compute_fisher_direction(targets, impostors):
    scatter = sum(len(points) * np.cov(points.T, bias=True) for points in (targets, impostors))
    return np.linalg.solve(scatter + np.eye(len(scatter)) / KFD_C, targets.mean(0) - impostors.mean(0))


@pytest.mark.parametrize("has_background", [True, False])
@pytest.mark.parametrize("config", ["lda", "kfd"])
def test_kfd_scores_match_fisher_direction(config, has_background):
    """Without a background, the impostor set includes the target's embeddings, which must be excluded."""
    trained = TrainedSystem(config, "projection.nap=0", f"kfd.c={KFD_C}", background=has_background)
    scores = trained.scores[:, 1]

    params = trained.system.scorer.params
    targets = trained.enrolled["vectors"][trained.enrolled["speaker"] == "s01"]
    impostors = params["impostors"][params["speaker"] != "s01"]
    points = np.vstack([targets, impostors, trained.tests["vectors"]]).astype(float)
    if config == "kfd":  # Use explicit coordinates in the kernel's feature space.
        eigenvalues, eigenvectors = np.linalg.eigh(
            rbf_kernel(points, gamma=0.5 / float(params["width"]) ** 2)
        )
        points = eigenvectors * np.sqrt(eigenvalues.clip(0))
    targets, impostors, tests = np.split(points, [len(targets), len(targets) + len(impostors)])
    direction = compute_fisher_direction(targets, impostors)

    slope, offset = np.polyfit(tests @ direction, scores, 1)
    assert slope > 0
    np.testing.assert_allclose(scores, slope * tests @ direction + offset, atol=1e-3)
    # The labels are ±1, and a regression with a bias preserves their sum.
    training_outputs = slope * np.vstack([targets, impostors]) @ direction + offset
    assert training_outputs.sum() == pytest.approx(len(targets) - len(impostors), abs=0.02)
    trained.assert_identifies_all()
    trained.assert_trials_independent()
