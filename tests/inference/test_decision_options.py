"""A given threshold, closed-set identification, and saved embeddings in place of audio."""

import json

import numpy as np
import pytest

from spkid import Embedding, Model, Speakers, SpkidError, match

NAMES = ("simulated012", "simulated013")


@pytest.fixture
def speakers(model, files, tmp_path):
    speakers = Speakers(model, tmp_path / "team.db")
    for name in NAMES:
        speakers.enrol(name, *files(name, "enrol"))
    return speakers


@pytest.mark.parametrize(("margin", "expected_status"), [(-0.01, 0), (0.01, 1)])
def test_verify_and_match_use_given_threshold(spkid, model, speakers, files, margin, expected_status):
    first, second = files(NAMES[0], "test")[:2]
    cases = [
        (
            speakers.verify(NAMES[0], first),
            ["verify", model, "--speakers", speakers.store.path, NAMES[0], first],
        ),
        (match(model, first, second, threshold=0), ["match", model, first, second]),
    ]
    for verdict, command in cases:
        threshold = verdict.score + margin
        result = json.loads(
            spkid(*command, "--threshold", threshold, "--json", status=expected_status).stdout
        )
        assert (result["threshold"], result["far"]) == (threshold, None)
        assert result["llr"] == pytest.approx(verdict.llr, abs=1e-3)


def test_identify_threshold_and_closed_set(spkid, model, speakers, files):
    impostor_path = files("simulated014", "test")[0]
    best_match = speakers.identify(impostor_path, closed_set=True).ranking[0]
    assert speakers.identify(impostor_path, threshold=best_match.score + 0.01).name is None
    assert speakers.identify(impostor_path, threshold=best_match.score).name == best_match.name
    command = ["identify", model, "--speakers", speakers.store.path, impostor_path]
    (result,) = json.loads(spkid(*command, "--closed-set", "--json").stdout)
    assert (result["name"], result["threshold"]) == (best_match.name, None)
    assert "at most one" in spkid(*command, "--closed-set", "--far", "1%", status=2).stderr
    assert "finite" in spkid(*command, "--threshold", "nan", status=2).stderr


def test_verify_saved_embedding_matches_audio(model, speakers, files):
    path = files(NAMES[0], "test")[0]
    vector = Model(model).embed(path)
    expected = speakers.verify(NAMES[0], path)
    verdict = speakers.verify(NAMES[0], vector)
    assert verdict.score == pytest.approx(expected.score, abs=1e-4)
    assert verdict.threshold == expected.threshold
    with pytest.raises(SpkidError, match="pooled statistics"):
        speakers.enrol("Ann", vector)


@pytest.mark.parametrize("vector", [np.ones(7), np.full(7, np.nan), np.ones((2, 7))])
def test_verify_refuses_invalid_embedding(speakers, vector):
    with pytest.raises(SpkidError, match=r"\(samples, rate\)"):
        speakers.verify(NAMES[0], vector)


def test_pretrained_enrols_saved_embeddings(campplus, real_data):
    model = Model("pretrained")
    first, second, third = sorted((real_data / "accents/a0036").iterdir())[:3]
    from_audio = Speakers(model, ":memory:")
    from_audio.enrol("Ann", first, second)
    expected = from_audio.verify("Ann", third)
    seconds = from_audio.store.read_enrollment_tables("Ann")[1]["heard"]
    speakers = Speakers(model, ":memory:")
    speakers.enrol("Ann", Embedding(model.embed(first), seconds[0]))
    speakers.enrol("Ann", second, add=True)
    assert speakers.verify("Ann", third).score == pytest.approx(expected.score, abs=1e-3)
    assert speakers.identify(model.embed(third)).name == "Ann"
    other_paths = sorted((real_data / "pins/p02").iterdir())[:2]
    with pytest.raises(SpkidError, match="different people"):
        speakers.enrol("Two", *map(model.embed, [first, second, *other_paths]))
    with pytest.raises(SpkidError, match="twice"):
        speakers.enrol("Ann", model.embed(first), add=True)
