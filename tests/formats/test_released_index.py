"""Search indexes of format version 1 still open, give the same results, and can be updated."""

import json
import shutil
from pathlib import Path

import pytest
import soundfile

from scripts.simulate import RATE, synthesize_voice
from spkid import index
from tests.formats.make_index import MODELS, QUERY, describe_results

FIXTURE_DIRECTORY = Path(__file__).with_name("index-v1")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


def assert_has_expected_results(index_path, model_name):
    actual = describe_results(index_path, MODELS[model_name])
    for name, expected in EXPECTED[model_name].items():
        assert actual[name]["turns"] == expected["turns"]
        # The query is embedded again, which is less precise with bfloat16.
        assert actual[name]["score"] == pytest.approx(expected["score"], abs=0.3)


def test_search_index_of_trained_model(tmp_path):
    assert_has_expected_results(shutil.copy(FIXTURE_DIRECTORY / "trained.index", tmp_path), "trained")


def test_search_index_of_pretrained_model(campplus, tmp_path):
    assert_has_expected_results(shutil.copy(FIXTURE_DIRECTORY / "pretrained.index", tmp_path), "pretrained")


def test_index_adds_new_recording_and_recognizes_indexed_one(tmp_path):
    index_path = shutil.copy(FIXTURE_DIRECTORY / "trained.index", tmp_path)
    new_path = tmp_path / "new.wav"
    soundfile.write(new_path, synthesize_voice(9, 0, 0, 4), RATE)
    update = index(MODELS["trained"], new_path, QUERY, out=index_path)
    assert update.added == [str(new_path)]
    assert update.reused == [str(QUERY)]
    assert_has_expected_results(index_path, "trained")
    assert "new.wav" in describe_results(index_path, MODELS["trained"])
