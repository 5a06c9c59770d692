"""Code paths that only large inputs reach, tested on small ones by lowering their limits."""

import json
from itertools import cycle, islice

import numpy as np
import pytest

from spkid import Speakers, export, run
from spkid.engine.workers import MIN_BLOCKS_FOR_PROCESSES
from spkid.experiment.calibration import plan
from spkid.formats import float16
from spkid.formats.archive import Archive
from spkid.inference.recording_loop import PROCESS_BATCH_SIZE
from tests.runs import read_scores


@pytest.mark.parametrize("config", ["gmm-svm", "gmm-ubm"])
def test_export_with_shared_ubm_and_float16_params(corpus, rows, files, tmp_path, monkeypatch, config):
    monkeypatch.setattr(plan, "MIN_SPEAKERS_TO_SHARE_PARAMS", 3)
    monkeypatch.setattr(float16, "MIN_COMPRESSED_SIZE", 5000)
    exp = tmp_path / "exp"
    run(config, corpus, exp, {"ubm.gaussians": 16})
    model = export(exp, tmp_path / "model.h5")
    assert len(list((exp / "store").glob("ubm-*.h5"))) == 1
    assert np.median(model.held_out_scores.targets) > np.quantile(model.held_out_scores.impostors, 0.9)
    if config == "gmm-svm":
        assert Archive(model.path, "systems/0/svm").describe_datasets()["impostors"][1] == "float16"
    assert export(exp, model.path).key == model.key

    speakers = Speakers(model, tmp_path / "team.db")
    test = next(row for row in rows if row["role"] == "test")
    speakers.enrol(test["speaker"], *files(test["speaker"], "enrol"))
    expected = read_scores(exp)[test["speaker"], test["utterance"]]
    assert speakers.verify(test["speaker"], test["path"]).score == pytest.approx(expected, abs=2e-3)


def test_identify_in_worker_processes_matches_serial(spkid, corpus, rows, files, tmp_path):
    run("gmm-ubm", corpus, tmp_path / "exp", {"ubm.gaussians": 16})
    model = export(tmp_path / "exp", tmp_path / "m.h5")
    tests = [row for row in rows if row["role"] == "test"]
    for name in sorted({row["speaker"] for row in tests})[:2]:
        Speakers(model, tmp_path / "team.db").enrol(name, *files(name, "enrol"))
    audio_paths = list(
        islice(cycle(row["path"] for row in tests), MIN_BLOCKS_FOR_PROCESSES * PROCESS_BATCH_SIZE)
    )
    arguments = ["identify", model.path, "--speakers", tmp_path / "team.db", *audio_paths, corpus, "--json"]
    serial, parallel = (json.loads(spkid(*arguments, "--jobs", jobs, status=2).stdout) for jobs in (1, 2))
    assert serial == parallel
    assert [result.get("code") for result in parallel] == [None] * len(audio_paths) + ["not_audio"]
