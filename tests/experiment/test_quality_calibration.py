"""Quality-aware calibration (QMF), in experiments and exported models."""

import numpy as np
import pytest

from spkid import Speakers, export, run
from spkid.arrays import make_text_column
from spkid.config.load import load_config
from spkid.config.sections import CalibrationSettings
from spkid.core.data import Data
from spkid.experiment.calibration.folds import make_background_folds
from spkid.experiment.calibration.quality import select_measures
from spkid.experiment.prepared_corpus import UtteranceSet
from spkid.formats.archive import Archive
from spkid.inference.recording import Recording
from spkid.scoring.calibration import apply_calibration
from spkid.scoring.quality_measures import measure_signal
from spkid.systems.system import System
from tests.networks import write_network
from tests.runs import assert_same_scores, read_scores

TOP_N = 4
PENALTY = 0.1
"""With so few speakers, a weaker one overfits, and the fit is not monotonic."""
ALL_MEASURES = ["duration", "snr", "norm", "cohort"]


@pytest.fixture
def run_calibrated(run_pairs):
    """A function that returns the scores of `run_pairs`, calibrated on the background."""
    base_settings = {
        "calibration.enabled": True,
        "calibration.penalty": PENALTY,
        "calibration.enrolment": 1,
        "projection.learn_from": "none",
    }
    return lambda settings: run_pairs(["background"], base_settings | settings)


def test_quality_measures_match_definitions(run_calibrated, rows, embeddings, tmp_path):
    scores = run_calibrated({"calibration.quality": True, "norm.method": "as", "norm.top": TOP_N})
    calibration = Archive(tmp_path / "exp/calibration.h5")
    assert calibration["measures"].tolist() == ALL_MEASURES
    assert calibration["weights"].reshape(2, 9)[:, 1:].any()

    background = {}
    for row in rows:
        if row["role"] == "background":
            background.setdefault(row["speaker"], []).append(embeddings[row["utterance"]])
    paths = {row["utterance"]: row["path"] for row in rows}

    def compute_cosine(left, right):
        return left @ right / np.linalg.norm(left) / np.linalg.norm(right)

    def compute_top_scores(name):
        cohort = [np.mean(speaker, 0) for speaker in background.values()]
        return sorted(compute_cosine(embeddings[name], mean) for mean in cohort)[-TOP_N:]

    def measure_side(name):
        seconds, snr_db = measure_signal(Recording.from_audio(paths[name]).waveform)
        return (
            np.log(seconds),
            snr_db,
            np.log(np.linalg.norm(embeddings[name])),
            np.mean(compute_top_scores(name)),
        )

    measures = {name: measure_side(name) for name, _ in scores}

    def compute_llr(pair):
        cosine = compute_cosine(*map(embeddings.get, pair))
        score = np.mean([(cosine - np.mean(top)) / np.std(top) for top in map(compute_top_scores, pair)])
        quality = np.sort([measures[name] for name in pair], axis=0).ravel()
        return apply_calibration(np.array([score]), quality, calibration)

    assert_same_scores(scores, {pair: compute_llr(pair) for pair in scores})


def test_unavailable_measures_logged(run_calibrated, tmp_path, caplog):
    caplog.set_level("INFO", "spkid")
    default_scores = run_calibrated({})
    assert "calibration.quality=true enables them" in caplog.text
    assert run_calibrated({"calibration.quality": False}) == default_scores
    assert run_calibrated({"calibration.quality": True}) != default_scores
    assert "omits the quality measure cohort, as no system has a cohort" in caplog.text
    assert Archive(tmp_path / "exp/calibration.h5")["measures"].tolist() == ALL_MEASURES[:3]


@pytest.mark.parametrize(
    "config, settings, expected_measures",
    [
        ("pretrained", {"scorer": "cosine", "norm.method": "as"}, ALL_MEASURES),
        (
            "gmm-svm",
            {"calibration.measures": ALL_MEASURES, "augment.enrolment": 1, "calibration.changed": 0.3},
            ALL_MEASURES,
        ),
        ("gmm-ubm", {"calibration.measures": ["norm"]}, []),
    ],
)
def test_exported_model_matches_experiment(
    corpus, rows, tmp_path, config, settings, expected_measures, monkeypatch
):
    monkeypatch.setattr("spkid.scoring.calibration.MIN_SLOPE", -np.inf)  # The tiny network is uninformative.
    if config == "pretrained":
        settings = settings | {
            "neural.model": str(write_network(tmp_path / "n.onnx", framework="3d-speaker"))
        }
    else:
        settings = settings | {"ubm.gaussians": 8}
    run(
        config,
        corpus,
        tmp_path / "exp",
        settings | {"calibration.enabled": True, "calibration.quality": True},
    )
    model = export(tmp_path / "exp", tmp_path / "model.h5")
    assert model.contents.fusion["measures"].tolist() == expected_measures
    assert model.contents.fusion["weights"].reshape(2, -1)[:, 1:].any() == bool(expected_measures)
    speakers = Speakers(model, tmp_path / "speakers.db")
    names = sorted({row["speaker"] for row in rows if row["role"] == "enrol"})[:2]
    for name in names:
        speakers.enrol(
            name, [row["path"] for row in rows if (row["speaker"], row["role"]) == (name, "enrol")]
        )
    test = next(row for row in rows if row["role"] == "test")
    scores = {(name, test["utterance"]): speakers.verify(name, test["path"]).score for name in names}
    assert_same_scores(scores, read_scores(tmp_path / "exp"), tolerance=1e-2)


@pytest.mark.parametrize("seconds, expected", [(2, ("duration", "norm")), (0, ("norm",))])
def test_select_measures_without_audio(seconds, expected, caplog):
    data = Data.from_columns({"rate": np.array([0]), "seconds": np.array([seconds])})
    systems = [System(load_config("pretrained", ["vector=external", "scorer=cosine"]))]
    roles = {"test": UtteranceSet(data, "", "test")}
    assert select_measures(CalibrationSettings(quality=True), systems, roles).names == expected
    assert {name for name in ALL_MEASURES if f"omits the quality measure {name}" not in caplog.text} == set(
        expected
    )


def test_background_folds_without_durations_enroll_one_utterance():
    speakers = make_text_column(f"s{row // 8}" for row in range(48))
    sessions = make_text_column(f"v{row // 4}" for row in range(48))
    blanks = make_text_column([""] * 48)
    columns = {
        "speaker": speakers,
        "session": sessions,
        "text": blanks,
        "sex": blanks,
        "seconds": np.zeros(48),
    }
    fold, _ = make_background_folds(Data.from_columns(columns), CalibrationSettings(), 0, False)
    assert len(fold.enrollment_rows) == len(set(fold.model_names.tolist())) == 6
