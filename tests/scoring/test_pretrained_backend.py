"""The scorer `pretrained`: its shipped parameters, and their adaptation to a background."""

import numpy as np
from sklearn.metrics import roc_curve

from spkid.arrays import make_text_column, normalize_length
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.scoring.pretrained import PRETRAINED_MODEL_PATH, PretrainedBackend

CONFIG = load_config("pretrained")


def make_background(nuisance_scale, seed):
    """Return embeddings of 40 speakers in 3 sessions each, shifted per session along 3 fixed directions."""
    rng = np.random.default_rng(seed)
    directions = normalize_length(np.random.default_rng(9).normal(size=(3, 192)))
    speakers = np.arange(240) // 6
    sessions = np.arange(240) // 2
    embeddings = rng.normal(size=(40, 192))[speakers] + rng.normal(size=(240, 192))
    embeddings += nuisance_scale * rng.normal(size=(120, 3))[sessions] @ directions
    labels = {
        "speaker": make_text_column(map(str, speakers)),
        "session": make_text_column(map(str, sessions)),
    }
    return Data.from_columns({"raw": embeddings.astype(np.float32), "heard": np.full(240, 5.0), **labels})


def compute_eer(backend, data):
    batch = data.read()
    scores = backend.score({"centroid": normalize_length(batch["raw"]), "heard": batch["heard"]}, batch)
    is_cross_session = batch["session"][:, None] != batch["session"]
    is_target = batch["speaker"][:, None] == batch["speaker"]
    false_accept_rates, true_accept_rates, _ = roc_curve(
        is_target[is_cross_session], scores[is_cross_session]
    )
    return np.maximum(false_accept_rates, 1 - true_accept_rates).min()


def test_train_adapts_to_session_variability():
    shipped = PretrainedBackend(CONFIG)
    adapted = PretrainedBackend(CONFIG, params=shipped.train(make_background(15, seed=0)))
    test_data = make_background(15, seed=1)
    assert compute_eer(adapted, test_data) < compute_eer(shipped, test_data) / 2


def test_train_returns_shipped_params_without_improvement():
    shipped = PretrainedBackend(CONFIG)
    params = shipped.train(make_background(0, seed=0))
    np.testing.assert_array_equal(params["whitener"], shipped.export_params()["whitener"])


def test_shipped_file_size_and_dtypes():
    assert PRETRAINED_MODEL_PATH.stat().st_size <= 2e6
    assert all(array.dtype.kind == "f" for array in PretrainedBackend(CONFIG).export_params().values())
