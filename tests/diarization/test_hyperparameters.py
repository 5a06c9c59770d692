"""The hyperparameters: in the model file, in `--set`, and as recipes/diarization fits them."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from spkid import Model, SpkidError, Turn, diarize, write_rttm, write_vectors
from spkid.inference.hyperparameters import TRAINED_HYPERPARAMETERS, Hyperparameters

ROOT = Path(__file__).parents[2]


def count_speakers(turns):
    return len({turn.speaker for turn in turns})


def test_export_stores_hyperparameters(model):
    assert Model(model).contents.metadata.hyperparameters == msgspec.to_builtins(TRAINED_HYPERPARAMETERS)


def test_pretrained_model_stores_default_hyperparameters():
    assert Model("pretrained").contents.metadata.hyperparameters == msgspec.to_builtins(Hyperparameters())


def test_hyperparameters_default_if_not_stored(model):
    for name, expected in ((model, TRAINED_HYPERPARAMETERS), ("pretrained", Hyperparameters())):
        contents = Model(name).contents
        metadata = msgspec.structs.replace(contents.metadata, hyperparameters={})
        assert Model.from_contents(replace(contents, metadata=metadata), Path()).hyperparameters == expected


def test_with_hyperparameters_returns_accumulated_copy():
    original = Model("pretrained")
    changed = original.with_hyperparameters({"merge_threshold": 3}).with_hyperparameters(
        {"noise_seconds": "2"}
    )
    assert changed.hyperparameters == Hyperparameters(merge_threshold=3, noise_seconds=2)
    assert changed.key == original.key
    assert original.hyperparameters == Hyperparameters()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"merge_treshold": 1}, "merge_threshold"),
        ({"noise_seconds": 0}, "noise_seconds.*at least 0.01"),
        ({"merge_threshold": np.nan}, "merge_threshold"),
        ({"change_penalty": "high"}, "change_penalty"),
    ],
)
def test_with_hyperparameters_rejects_invalid_value(values, message):
    with pytest.raises(SpkidError, match=message):
        Model("pretrained").with_hyperparameters(values)


def test_diarize_command_set_option(spkid, model, dialogue_path):
    for options, expected_count in (([], 2), (["--set", "merge_threshold=-1e5"], 1)):
        turns = json.loads(spkid("diarize", model, dialogue_path, "--json", *options).stdout)["talk"]
        assert count_speakers(Turn(**turn) for turn in turns) == expected_count
    assert "NAME=VALUE" in spkid("diarize", model, dialogue_path, "--set", "3", status=2).stderr


def test_group_command_set_option(spkid, tmp_path):
    write_vectors(tmp_path / "v.npz", zip("abc", np.eye(192)))
    command = ["group", "pretrained", tmp_path / "v.npz", "--out", tmp_path / "g.csv", "--json"]
    assert len(json.loads(spkid(*command).stdout)["speakers"]) == 3
    assert len(json.loads(spkid(*command, "--set", "group_threshold=-100").stdout)["speakers"]) == 1


def test_fit_script_lowers_error_and_writes_model(model, dialogue_path, tmp_path):
    fit = runpy.run_path(str(ROOT / "recipes/diarization/fit.py"))
    reference = [Turn(5 * index, 5 * index + 5, "ab"[index % 2]) for index in range(4)]
    write_rttm("reference.rttm", {"talk": reference})
    merging_model = Model(model)
    while count_speakers(diarize(merging_model, dialogue_path)) > 1:
        drift_variance = 1.25 * merging_model.hyperparameters.drift_variance
        merging_model = merging_model.with_hyperparameters({"drift_variance": drift_variance})
    merging_model.contents.write_file(tmp_path / "merging.h5")
    arguments = ["merging.h5", ".", "--out", "fitted.h5"]
    assert "speaker count error 1.0 -> 0.0" in CliRunner().invoke(fit["main"], arguments).output
    assert count_speakers(diarize("fitted.h5", dialogue_path)) == 2
    assert "fitted.h5 exists" in CliRunner().invoke(fit["main"], arguments).output


def test_docs_match_hyperparameter_defaults():
    text = (ROOT / "docs/diarization.md").read_text()
    for name, value in msgspec.structs.asdict(Hyperparameters()).items():
        assert f"| `{name}` | {value:g} |" in text
