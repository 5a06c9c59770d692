"""A trial list without a background."""

from pathlib import Path

import numpy as np
import pytest

from scripts.simulate import synthesize_voice
from spkid.formats.archive import Archive
from tests.layouts import write_voxceleb1
from tests.runs import assert_same_scores, read_manifest_rows, read_scores, write_manifest


@pytest.fixture
def run_cosine(spkid, pair_config, pair_rows, exp, tmp_path):
    """A function that calls `spkid run` with `pair_config`, and checks the exit `status`."""

    def run_experiment(*options, extra_rows=(), status=0):
        manifest = write_manifest(tmp_path / "tests.csv", [*pair_rows, *extra_rows])
        return spkid("run", pair_config, "--corpus", manifest, "--exp", exp, *options, status=status)

    return run_experiment


def assert_cosine_scores(exp, embeddings, mean=0):
    directions = {name: (row - mean) / np.linalg.norm(row - mean) for name, row in embeddings.items()}
    scores = read_scores(exp)
    assert_same_scores(
        scores, {(model, test): directions[model] @ directions[test] for model, test in scores}
    )


def test_cosine_without_background_trains_nothing(run_cosine, spkid, embeddings, exp):
    output = run_cosine().output
    assert "Embeddings are not centred" in output
    assert "trains on the enrolled speakers" not in output
    assert_cosine_scores(exp, embeddings)
    assert {Archive(path).origin.get("learnt") for path in Path(exp).rglob("*.h5")} == {None}
    spkid("evaluate", "--exp", exp)


def test_cosine_centers_on_speakers_in_no_trial(run_cosine, corpus, embeddings, exp):
    rows = [row | {"role": ""} for row in read_manifest_rows(corpus) if row["role"] == "background"]
    run_cosine(extra_rows=rows)
    assert_cosine_scores(exp, embeddings, np.mean([embeddings[row["utterance"]] for row in rows], 0))
    run_cosine("--set", "projection.learn_from=none", extra_rows=rows)
    assert_cosine_scores(exp, embeddings)


@pytest.mark.parametrize(
    "setting", ["projection.lda=2", "scorer=plda", "norm.method=as", "calibration.enabled=true"]
)
def test_training_without_background_rejected(run_cosine, setting):
    assert "projection.learn_from=none" in run_cosine("--set", setting, status=2).output


@pytest.mark.parametrize("setting", ["scorer=plda", "calibration.enabled=true"])
def test_training_rejected_if_background_skipped(run_cosine, pair_rows, tmp_path, setting):
    unusable_row = pair_rows[0] | {"utterance": "x", "speaker": "x", "role": "background", "path": "x.wav"}
    result = run_cosine("--skip-bad", "--set", setting, extra_rows=[unusable_row], status=2)
    assert "needs background speakers" in result.output


def test_calibration_refuses_tested_enrollment_audio(spkid, tmp_path):
    corpus = write_voxceleb1(tmp_path / "vox", lambda speaker, take: synthesize_voice(speaker, 0, take, 1))
    options = ("--exp", tmp_path / "exp", "--set", "calibration.enabled=true", "--dry-run")
    assert (
        "also tests the enrollment" in spkid("run", "gmm-ubm", "--corpus", corpus, *options, status=2).stderr
    )
