"""The command line as a whole: help, start-up, completion and usage errors."""

import json
import subprocess
import sys

import numpy as np
import pytest

from spkid.cli.command_group import COMMAND_MODULES
from spkid.config.load import list_shipped_configs


def list_imported_modules(code):
    """Run `code` in a new interpreter, and return the names of the modules that it imported."""
    output = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    return set(output.splitlines()[-1].split())


@pytest.mark.parametrize("command", COMMAND_MODULES)
def test_help_includes_example(spkid, command):
    assert f"  spkid {command} " in spkid(command, "--help").stdout.partition("Example")[2]


def test_help_avoids_numpy_import():
    assert "numpy" not in list_imported_modules(
        "from spkid.cli import main; main(['-h'], standalone_mode=False)"
    )


def test_load_config_avoids_slow_imports():
    code = (
        "import spkid.experiment.experiment; from spkid.config.load import load_config; load_config('best')"
    )
    assert not {"scipy", "sklearn", "matplotlib", "numba", "av", "submitit"} & list_imported_modules(code)


@pytest.mark.parametrize(("words", "expected"), [("spkid tr", "train-ubm"), ("spkid run gmm-s", "gmm-svm")])
def test_shell_completion(words, expected):
    environment = {
        "_SPKID_COMPLETE": "bash_complete",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    completions = subprocess.check_output([sys.executable, "-m", "spkid"], env=environment, text=True)
    assert f"plain,{expected}\n" in completions


def test_config_lists_shipped_configs(spkid):
    assert [line.split()[0] for line in spkid("config").stdout.splitlines()] == list(list_shipped_configs())


def test_config_prints_key_help(spkid):
    output = spkid("config", "gmm-svm", "--set", "ubm.gaussians=8").stdout
    assert "  # Number of components. Range [1, 16384].\n  gaussians: 8\n" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run gmm-smv --corpus . --exp exp", "did you mean gmm-svm?"),
        ("enrole", "Did you mean enrol?"),
        ("run gmm-svm --exp exp", "--corpus"),
        ("run gmm-svm --corpus nowhere --exp exp", "nowhere"),
        ("run gmm-svm --corpus . --exp exp --set svm.c", "KEY=VALUE"),
        ("run gmm-svm --corpus . --exp exp --store cache", "No such option"),
        ("adapt --exp exp", "has no config.yaml"),
        ("adapt --exp exp --shard 0/3", "I from 1 to N"),
        ("evaluate --trials a", "--scores"),
        ("evaluate --scores a --trials b", "Cannot read"),
        ("inspect a.h5", "does not exist"),
        ("status exp", "has no config.yaml"),
        ("compare exp", "not a finished experiment"),
    ],
)
def test_usage_error_message_and_exit_status(spkid, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = spkid(*arguments.split(), status=2)
    assert message in result.stderr
    assert not result.stdout


def test_run_warns_about_unused_key(spkid, corpus, tmp_path):
    overrides = ["--set", "ivector.rank=5", "--set", "svm.c=1", "--set", "seed=1"]
    stderr = spkid("run", "gmm-svm", "--corpus", corpus, "--exp", tmp_path, "--dry-run", *overrides).stderr
    assert "ivector.rank changes nothing" in stderr
    assert stderr.count("changes nothing") == 1


def test_compare_labels_and_confusion_matrix(spkid, corpus, store, tmp_path):
    for name in ("vq", "msso"):
        spkid("run", name, "--corpus", corpus, "--exp", tmp_path / name, "--cache", store)
    arguments = ["compare", tmp_path / "vq", tmp_path / "msso", "--label", "Ours"]
    assert "2 different labels" in spkid(*arguments, status=2).stderr
    table = spkid(*arguments, "--label", "Theirs", "--format", "csv").stdout
    metrics = json.loads((tmp_path / "vq/metrics.json").read_bytes())
    assert f"Ours,{metrics['tic']:.6g}," in table
    assert "Theirs," in table

    lines = (tmp_path / "vq/confusion.csv").read_text("utf-8-sig").split()
    header, *rows = (line.split(",") for line in lines)
    counts = np.array([row[1:] for row in rows], int)
    assert header[1:] == [row[0] for row in rows]
    assert 100 * counts.trace() / counts.sum() == pytest.approx(metrics["tic"])
