"""Fixtures that exist only for format version 2: a finished experiment, tuned stores and embeddings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from spkid import Model, Speakers, read_vectors
from spkid.formats import migrations
from spkid.inference.thresholds.calibration import DecisionCalibration
from tests.runs import list_built_archives, read_metrics

FIXTURE_DIRECTORY = Path(__file__).with_name("v2")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
TEST_AUDIO = FIXTURE_DIRECTORY / "test.flac"


def identify_test_audio(model, store_name, directory):
    store = shutil.copy(FIXTURE_DIRECTORY / f"{store_name}.db", directory)
    return Speakers(model, store).identify(TEST_AUDIO)


def get_scores(identification):
    return {match.name: match.score for match in identification.ranking}


def test_finished_experiment_not_rebuilt(tmp_path, spkid):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "project.tar.xz", tmp_path)
    experiment_directory = tmp_path / "exp"
    result = spkid("run", experiment_directory / "config.yaml", "--exp", experiment_directory)
    assert list_built_archives(result) <= {
        "corpus"
    }  # Only corpus.h5 depends on the paths of the audio files.
    assert read_metrics(experiment_directory)["eer"] == pytest.approx(EXPECTED["eer"])


def test_tuned_store_trained_model(tmp_path, monkeypatch):
    # The release had other offsets, which were 0 for this trial.
    monkeypatch.setattr(DecisionCalibration, "compute_offsets", lambda _, measures: np.zeros(()))
    result = identify_test_audio(FIXTURE_DIRECTORY / "model.h5", "tuned", tmp_path)
    assert get_scores(result) == pytest.approx(EXPECTED["tuned"]["scores"], abs=0.01)
    assert result.threshold == pytest.approx(EXPECTED["tuned"]["threshold"], abs=0.05)


def test_tuned_store_pretrained_model(campplus, tmp_path):
    result = identify_test_audio("pretrained", "pretrained-tuned", tmp_path)
    # The shipped back end is not the fixture's, and the conversion of the tuning is approximate.
    scores = get_scores(result)
    assert list(scores) == list(EXPECTED["pretrained-tuned"]["scores"])
    assert Model("pretrained").threshold(speakers=2).score < scores["007"] < result.threshold


def test_exported_pretrained_model_threshold_offset():
    origin = {"model_version": 2, "rise": 0.0, "systems": [{"methods": {"pretrained": {}}}]}
    assert migrations.upgrade_model_origin(origin)["rise"] == migrations.VERSION_2_PRETRAINED_OFFSET
    assert migrations.upgrade_model_origin(origin | {"hyperparameters": {}})["rise"] == 0
    assert Model("pretrained").contents.metadata.threshold_offset == 0


def test_tuning_survives_store_upgrade(tmp_path):
    speakers = Speakers(FIXTURE_DIRECTORY / "model.h5", shutil.copy(FIXTURE_DIRECTORY / "tuned.db", tmp_path))
    expected = speakers.verify("007", TEST_AUDIO)
    speakers.enrol("Omar", TEST_AUDIO)
    speakers.store.remove("Omar")
    assert speakers.store.read_tuning()
    assert speakers.verify("007", TEST_AUDIO) == expected


def test_read_vectors_hdf5():
    embeddings = read_vectors(FIXTURE_DIRECTORY / "vectors.h5")
    assert list(embeddings) == ["test"]
    expected = Model(FIXTURE_DIRECTORY / "model.h5").embed(TEST_AUDIO)
    np.testing.assert_allclose(embeddings["test"], expected, atol=0.01)
