"""The model `pretrained`, a user's own network, and `match`."""

import csv
import json
import shutil

import numpy as np
import pytest
import soundfile

from scripts.simulate import synthesize_voice
from spkid import Model, Speakers, SpkidError, export, match, run
from spkid.scoring.pretrained import compute_regularized_whitener
from tests import layouts
from tests.networks import write_network
from tests.runs import read_scores, write_manifest


@pytest.fixture(scope="module")
def accent_rows(real_data, campplus):
    """The manifest rows of eight real speakers."""
    with open(real_data / "accents.csv", newline="") as file:
        return [row | {"path": str(real_data / row["path"])} for row in csv.DictReader(file)][:96]


@pytest.fixture(scope="module")
def trial_paths(accent_rows):
    """An enrollment, a target test, and an impostor of the other sex."""
    enrollment, target = accent_rows[:2]
    impostor = next(row for row in accent_rows if row["sex"] != enrollment["sex"])
    return enrollment["path"], target["path"], impostor["path"]


def test_match_command_exit_status(spkid, model, files):
    enrollment, target = files("simulated012", "enrol")[:2]
    impostor = files("simulated015", "test")[0]
    assert spkid("match", model, enrollment, enrollment).stdout.startswith("the same person")
    assert match(model, enrollment, target).score > match(model, enrollment, impostor).score
    assert not json.loads(spkid("match", model, enrollment, impostor, "--json", status=1).stdout)["accepted"]
    spkid("match", model, enrollment, "nowhere.wav", status=2)


def test_custom_network_export_and_identity_check(corpus, files, tmp_path, monkeypatch):
    network_path = write_network(tmp_path / "tiny.onnx", framework="3d-speaker")
    settings = {
        "scorer": "plda",
        "neural.model": str(network_path),
        "neural.normalise": "none",
        "neural.exact": True,
    }
    assert run("pretrained", corpus, tmp_path / "exp", settings)["tic"] > 40
    speakers = Speakers(export(tmp_path / "exp", tmp_path / "model.h5").path, tmp_path / "team.db")
    speakers.enrol("simulated012", *files("simulated012", "enrol"))
    test_path = files("simulated012", "test")[0]
    expected = read_scores(tmp_path / "exp")["simulated012", "simulated012-1-0"]

    (tmp_path / "models").mkdir()
    monkeypatch.setenv("SPKID_MODELS", str(tmp_path / "models"))
    moved_path = shutil.move(network_path, tmp_path / "models")
    verdict = Speakers(tmp_path / "model.h5", tmp_path / "team.db").verify("simulated012", test_path)
    assert verdict.score == pytest.approx(expected, abs=0.01)
    write_network(moved_path, seed=1, framework="3d-speaker")
    with pytest.raises(SpkidError, match="is not the network"):
        Speakers(tmp_path / "model.h5", tmp_path / "team.db").verify("simulated012", test_path)


def test_pretrained_scores_match_experiment_and_export(accent_rows, tmp_path):
    metrics = run("pretrained", write_manifest(tmp_path / "c.csv", accent_rows), tmp_path / "exp")
    assert metrics["eer"] < 3
    assert metrics["calibrated"]
    assert not any("background" in warning for warning in metrics["warnings"])
    name = accent_rows[0]["speaker"]
    enrollment_paths = [
        row["path"] for row in accent_rows if (row["speaker"], row["role"]) == (name, "enrol")
    ]
    expected = read_scores(tmp_path / "exp")
    for index, model in enumerate(["pretrained", export(tmp_path / "exp", tmp_path / "model.h5")]):
        speakers = Speakers(model, tmp_path / f"{index}.db")
        speakers.enrol(name, *enrollment_paths)
        for row in [row for row in accent_rows if row["role"] == "test"][:12:5]:
            score = speakers.verify(name, row["path"]).score
            assert score == pytest.approx(expected[name, row["utterance"]], abs=0.01)


def test_match_pretrained_decisions(trial_paths):
    enrollment, target, impostor = trial_paths
    assert match("pretrained", enrollment, target)
    assert not match("pretrained", enrollment, impostor)


def test_store_valid_after_backend_change(trial_paths, tmp_path):
    enrollment, target, _ = trial_paths
    speakers = Speakers("pretrained", tmp_path / "team.db")
    speakers.enrol("Zoé", enrollment)
    old_score = speakers.verify("Zoé", target).score
    new_model = Model("pretrained")
    scorer = new_model.systems[0].scorer
    scorer.params = dict(scorer.params) | {"whitener": compute_regularized_whitener(np.eye(192))}
    new_score = Speakers(new_model, tmp_path / "team.db").verify("Zoé", target).score
    assert new_score != old_score
    assert new_score == pytest.approx(match(new_model, enrollment, target).score)


def test_pretrained_trial_list_without_background(campplus, tmp_path):
    corpus = layouts.write_voxceleb1(
        tmp_path / "vox", lambda speaker, take: synthesize_voice(speaker, take % 2, take, 1), train=0
    )
    assert run("pretrained", corpus, tmp_path / "exp")["targets"] == 18


def test_optional_system_requires_repeated_phrases(spkid, rows, tmp_path):
    systems = "systems={voice: {}, words: {extends: hmm, optional: true}}"
    for has_text in (True, False):
        corpus = write_manifest(tmp_path / "c.csv", [row if has_text else row | {"text": ""} for row in rows])
        plan = spkid(
            "run", "gmm-ubm", "--corpus", corpus, "--exp", tmp_path / "exp", "--set", systems, "--dry-run"
        )
        assert ("words.models.h5" in plan.stdout) == has_text


@pytest.mark.parametrize(("gain", "noise_level"), [(1, 0), (1, 3e-4), (3e-4, 0)])
def test_match_with_trailing_silence_or_low_gain(trial_paths, gain, noise_level):
    def read_with_trailing_silence(path):
        samples, rate = soundfile.read(path)
        silence = noise_level * np.random.default_rng(0).standard_normal(80 * rate)
        return np.r_[gain * samples, silence], rate

    enrollment, target, impostor = trial_paths
    assert match("pretrained", enrollment, read_with_trailing_silence(target))
    assert not match(
        "pretrained", read_with_trailing_silence(enrollment), read_with_trailing_silence(impostor)
    )
