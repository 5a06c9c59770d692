"""A scorer other than `pretrained` gets the same treatment by declaring the same capabilities."""

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice
from spkid import Model, NoSpeech, export, group_vectors, match, run
from spkid.scoring.distances import CosineBackend

SETTINGS = {"ubm.gaussians": 16, "scorer": "cosine", "norm.method": "none"}
SHIPPED_SCORES = {"impostors": np.array([1.0, 0.0]), "targets": np.array([9.0, 2.0])}


@pytest.fixture(scope="module")
def cosine_experiment(corpus, tmp_path_factory):
    exp = tmp_path_factory.mktemp("exp")
    run("gmm-svm", corpus, exp, SETTINGS)
    return exp


@pytest.fixture
def cosine_model(cosine_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(CosineBackend, "is_calibrated", True)
    monkeypatch.setattr(CosineBackend, "load_held_out_scores", lambda self: SHIPPED_SCORES, raising=False)
    return export(cosine_experiment, tmp_path / "model.h5").path


def test_calibrated_scorer_uses_llr_threshold(cosine_model):
    audio = (synthesize_voice(12, 0, 0), RATE)
    assert match(cosine_model, audio, audio).threshold == pytest.approx(2.706, abs=0.001)


def test_export_copies_scorer_held_out_scores(cosine_model):
    assert Model(cosine_model).compute_false_reject_rate() == 0.5


def test_scorer_speech_classifier_rejects_recording(cosine_model, monkeypatch):
    monkeypatch.setattr(
        CosineBackend, "classify_speech", lambda self, batch: np.array([False]), raising=False
    )
    audio = (synthesize_voice(12, 0, 0), RATE)
    with pytest.raises(NoSpeech):
        match(cosine_model, audio, audio)


@pytest.mark.parametrize(("threshold", "expected_count"), [(-100, 1), (100, 2)])
def test_group_vectors_uses_plda_in_fixed_embedding_space(
    cosine_model, monkeypatch, threshold, expected_count
):
    monkeypatch.setattr(CosineBackend, "embedding_dim", 2, raising=False)
    model = Model(cosine_model).with_hyperparameters({"group_threshold": threshold})
    embeddings = {"a": np.array([1.0, 0.0]), "b": np.array([0.0, 1.0])}
    assert len(set(group_vectors(model, embeddings).speakers.values())) == expected_count
