"""The role `adapt`: unlabelled in-domain audio that methods train on."""

import shutil
from itertools import combinations

import numpy as np
import pytest

from spkid import export
from spkid.formats.archive import Archive
from tests.runs import read_manifest_rows, write_manifest

PLUGIN = """
import numpy as np
from spkid.plugin import Scorer, Vector

class Level(Vector):
    name = "level"
    reads = ("waveform",)

    def apply(self, batch):
        return {"raw": np.array([[1, waveform.samples(16000).std()] for waveform in batch["waveform"]])}

class AdaptOnly(Scorer):
    name = "adapt-only"
    reads = ("raw",)
    learns = "backend"
    trains_on = "adapt"

    def train(self, data):
        return {"raw": data.column("raw"), "speakers": data.column("speaker")}

    def enrol_one(self, utterances):
        return {"level": utterances["raw"][:, 1:].mean(0)}

    def score(self, models, tests):
        return -abs(tests["raw"][:, 1:] - models["level"].T) / self.params["raw"][:, 1].std()

class AdaptBoth(AdaptOnly):
    name = "adapt-both"
    trains_on = "background"
    uses_adaptation_data = True

    def train(self, data):
        return super().train(self.adaptation_data) | {"background": data.column("raw")}
"""


@pytest.fixture
def manifest_rows(corpus):
    return read_manifest_rows(corpus)


@pytest.fixture
def select_rows(manifest_rows):
    return lambda *roles: [row for row in manifest_rows if row["role"] in roles]


@pytest.fixture
def run_plugin(spkid, exp, tmp_path, monkeypatch, fresh_registry):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.setenv("SPKID_PLUGINS", str(tmp_path / "plugin.py"))

    def run_experiment(scorer, rows, *options, status=0):
        (tmp_path / "config.yaml").write_text(f"vector: level\nscorer: {scorer}")
        manifest = write_manifest(tmp_path / "corpus.csv", rows)
        paths = tmp_path / "config.yaml", "--corpus", manifest, "--exp", exp
        return spkid("run", *paths, "--until", "score", *options, status=status)

    return run_experiment


def copy_audio(rows, directory):
    (directory / "nested").mkdir(parents=True)
    for index, row in enumerate(rows):
        shutil.copy(row["path"], directory / ("nested" if index % 2 else "") / f"{index}.wav")
    return f"--set=data.adapt={directory}"


def write_trials(rows, path):
    pairs = combinations(rows, 2)
    path.write_text(
        "".join(f"{int(a['speaker'] == b['speaker'])} {a['utterance']} {b['utterance']}\n" for a, b in pairs)
    )
    return f"--trials={path}"


def test_adapt_rows_train_without_labels_or_background(run_plugin, select_rows, exp, tmp_path):
    first_row, *other_rows = (row | {"role": "adapt"} for row in select_rows("background")[:4])
    rows = [first_row | {"speaker": ""}, *other_rows, *select_rows("enrol", "test")]
    assert "There is no background" not in run_plugin("adapt-only", rows).output
    assert Archive(exp / "backend.h5")["speakers"].tolist() == ["(unknown)"] * 4
    export(exp, tmp_path / "model.h5")
    assert len(Archive(tmp_path / "model.h5", "trained_on")["digest"]) == 4


def test_adapt_directory_beside_trial_list(run_plugin, select_rows, exp, tmp_path):
    tests = select_rows("test")[:12]
    options = write_trials(tests, tmp_path / "trials"), copy_audio(select_rows("enrol")[:5], tmp_path / "a")
    run_plugin("adapt-only", tests, *options)
    assert len(Archive(exp / "backend.h5")["raw"]) == 5
    shutil.copy(tests[-1]["path"], tmp_path / "a/copy.wav")
    assert "adapt adapt1/copy" in run_plugin("adapt-only", tests, *options, status=2).output


@pytest.mark.parametrize("role", ["test", "unknown"])
def test_adapt_audio_in_tests_rejected(run_plugin, manifest_rows, select_rows, role):
    leaked_row = select_rows(role)[0] | {"utterance": "copy", "role": "adapt", "speaker": ""}
    assert "adapt copy" in run_plugin("adapt-only", [*manifest_rows, leaked_row], status=2).output


def test_adapt_row_tested_by_trial_list_rejected(run_plugin, select_rows, tmp_path):
    *tests, last_row = select_rows("test")[:12]
    trials = write_trials([*tests, last_row], tmp_path / "trials")
    result = run_plugin("adapt-only", [*tests, last_row | {"role": "adapt"}], trials, status=2)
    assert f"adapt {last_row['utterance']}" in result.output


def test_adaptation_data_in_cache_key_and_folds(run_plugin, manifest_rows, select_rows, exp, tmp_path):
    background = select_rows("background")
    run_plugin("adapt-both", manifest_rows, copy_audio(background[:3], tmp_path / "a"))
    options = copy_audio(background, tmp_path / "b"), "--set=calibration.enabled=true"
    run_plugin("adapt-both", manifest_rows, *options)
    params = Archive(exp / "backend.h5")
    assert len(params["raw"]) == len(params["background"]) == len(background)
    fold_tests = Archive(exp / "fold1.scores.h5")["utterance"].tolist()
    tested_count = np.isin([row["utterance"] for row in background], fold_tests).sum()
    assert 0 < tested_count == len(background) - len(Archive(exp / "fold1.backend.h5")["raw"])


def test_unused_adapt_rows_keep_cache_keys(run_plugin, manifest_rows, select_rows, exp, tmp_path):
    run_plugin("cosine", manifest_rows)
    scores_path = (exp / "scores.h5").resolve()
    result = run_plugin("cosine", manifest_rows, copy_audio(select_rows("enrol")[:2], tmp_path / "a"))
    assert "the adapt utterances change nothing" in result.output
    assert (exp / "scores.h5").resolve() == scores_path


def test_missing_adapt_rows_rejected(run_plugin, manifest_rows):
    assert "data.adapt" in run_plugin("adapt-both", manifest_rows, status=2).output
