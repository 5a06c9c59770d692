"""The MLP frame classifier."""

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier

from spkid.errors import SpkidError
from spkid.models.frame_level.standardization import FrameStandardizer
from tests.in_memory import TrainedSystem, simulate_utterances

SMALL_MLP_OVERRIDES = ("mlp.hidden=[16, 8]", "mlp.epochs=4", "mlp.rate=0.01", "mlp.noise=0.1")


@pytest.mark.parametrize("speaker_count", [2, 4])
def test_mlp_score_matches_sklearn_mean_log_posterior(speaker_count, monkeypatch):
    networks = []
    partial_fit = MLPClassifier.partial_fit

    def record_partial_fit(*args, **kwargs):
        networks.append(partial_fit(*args, **kwargs))

    monkeypatch.setattr(MLPClassifier, "partial_fit", record_partial_fit)

    trained = TrainedSystem("mlp", *SMALL_MLP_OVERRIDES, speakers=speaker_count)

    standardizer = FrameStandardizer.from_arrays(trained.system.scorer.params)
    frames = standardizer.standardize_frames(trained.tests["frames"][0])
    expected = networks[-1].predict_log_proba(frames.astype(float)).mean(0) + np.log(speaker_count)
    np.testing.assert_allclose(trained.scores[0], expected, atol=1e-3)
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_mlp_train_rejects_single_speaker():
    with pytest.raises(SpkidError, match="at least two"):
        TrainedSystem("mlp", *SMALL_MLP_OVERRIDES, speakers=1)


def test_mlp_enrol_rejects_unseen_speaker():
    scorer = TrainedSystem("mlp", *SMALL_MLP_OVERRIDES).system.scorer
    with pytest.raises(SpkidError, match="trained without s09"):
        scorer.enrol(simulate_utterances([9], 1, seed=0).read())
