"""Experiments whose passes are sharded on one machine."""

import os
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from spkid.core import data
from spkid.engine import builder, local_shards, workers
from spkid.engine.shards import CorpusPass, Reduction, Shard
from spkid.errors import SpkidError
from spkid.formats import archive_index
from spkid.formats.archive import Archive
from spkid.parallel import use_threads
from spkid.scoring.svm import SvmBackend
from tests.runs import SMALL_UBM_OPTIONS, assert_same_scores, list_built_archives, read_scores


@pytest.fixture(scope="module", autouse=True)
def _short_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "SECONDS_PER_BLOCK", 40)
        yield


@pytest.fixture(scope="module")
def run(spkid, corpus):
    def run_experiment(exp, *arguments, config="gmm-svm", until="score", jobs=1, status=0):
        options = "--corpus", corpus, "--exp", exp, "--until", until, "--jobs", jobs, *SMALL_UBM_OPTIONS
        return spkid("run", config, *options, *arguments, status=status)

    return run_experiment


@pytest.fixture(scope="module")
def expected_scores(run, tmp_path_factory):
    """The scores of a run without shards."""
    exp = tmp_path_factory.mktemp("unsharded")
    run(exp)
    assert not list(exp.rglob("*.shards"))
    return read_scores(exp)


@pytest.fixture
def exp(expected_scores, tmp_path, monkeypatch):
    """The path of a new experiment in which every pass of a step is sharded."""
    monkeypatch.setattr(builder, "MIN_LARGE_INPUT_BYTES", 0)
    monkeypatch.setattr(local_shards, "MIN_BLOCKS_FOR_SHARDS", 2)
    monkeypatch.setattr(archive_index, "MAX_COPIED_BYTES", 0)
    return tmp_path / "exp"


def assert_no_orphan_shards(exp):
    shard_directories = list(exp.rglob("*.shards"))
    assert shard_directories
    for directory in shard_directories:
        assert set(directory.iterdir()) == set(Archive(directory.with_suffix(".h5")).shard_paths)
    assert not [*exp.rglob("*.parts"), *exp.rglob("*.partial")]


def get_pid(block):
    return {"pid": np.array([os.getpid()])}


def fail_or_block(directory, block):
    """Fail in block 0 once another block has started, which runs for minutes."""
    if block:
        (directory / "started").touch()
        time.sleep(30 if threading.current_thread() is threading.main_thread() else 0.05)
        (directory / f"finished-{block}").touch()
        return {}
    while not (directory / "started").exists():
        time.sleep(0.01)
    raise SpkidError("block 0")


def test_write_shards_each_process_writes_own_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(Shard, "write_results", None)  # Only this process is affected.
    shards = CorpusPass(get_pid, range(32), Reduction.APPEND, tmp_path).make_shards(4)
    pool = workers.WorkerPool()
    with use_threads(2):
        local_shards.write_shards(shards, pool, "test")
    pool.close()
    pids = [set(Archive(shard.path)["pid"].tolist()) for shard in shards]
    assert all(len(shard_pids) == 1 for shard_pids in pids)
    assert len(set.union(*pids) - {os.getpid()}) == 2


@pytest.mark.parametrize("uses_processes", [False, True])
def test_write_shards_error_stops_running_shards(tmp_path, uses_processes):
    shards = CorpusPass(partial(fail_or_block, tmp_path), range(400), Reduction.APPEND, tmp_path).make_shards(
        2
    )
    with use_threads(2), pytest.raises(SpkidError, match="block 0"):
        local_shards.write_shards(shards, workers.WorkerPool() if uses_processes else None, "test")
    assert len(list(tmp_path.glob("finished-*"))) < (1 if uses_processes else 200)
    assert not any(shard.is_finished() for shard in shards)


def test_run_in_processes_matches_unsharded_scores(run, exp, expected_scores, monkeypatch):
    labels_in_processes = set()

    def record_shards(shards, pool, label):
        if pool:
            labels_in_processes.add(label.split()[1])
        return local_shards.write_shards(shards, pool, label)

    monkeypatch.setattr(builder, "write_shards", record_shards)
    monkeypatch.setattr(builder, "MIN_CPUS_FOR_PROCESSES", 2)
    monkeypatch.setattr(workers, "MIN_BLOCKS_FOR_PROCESSES", 2)
    run(exp, until="make-supervectors", jobs=2)
    run(exp, jobs=2)
    assert {"feats-background.h5", "stats-background.h5", "vectors-background.h5"} <= labels_in_processes
    assert_same_scores(read_scores(exp), expected_scores)
    assert_no_orphan_shards(exp)
    assert not Archive(exp / "scores.h5").shard_paths


def test_shared_pass_writes_shards_per_archive(run, exp, tmp_path, monkeypatch):
    options = "--set", "augment.background=0"
    run(exp, *options, config="best", until="extract-feats")
    assert_no_orphan_shards(exp)
    monkeypatch.setattr(local_shards, "MIN_BLOCKS_FOR_SHARDS", 1000)
    run(tmp_path / "unsharded", *options, config="best", until="extract-feats")
    links = list(exp.glob("*feats-background*.h5"))
    assert len(links) > 1
    for link in links:
        expected = Archive(tmp_path / "unsharded" / link.name)
        assert Archive(link).shard_paths
        np.testing.assert_array_equal(
            np.concatenate(Archive(link)["frames"]), np.concatenate(expected["frames"])
        )


def test_interrupted_pass_retains_finished_shards(run, spkid, exp, expected_scores, monkeypatch):
    written_paths = []
    write_results = Shard.write_results

    def interrupt_second_shard(shard, results):
        written_paths.append(shard.path)
        if len(written_paths) == 2:
            raise KeyboardInterrupt
        write_results(shard, results)

    monkeypatch.setattr(Shard, "write_results", interrupt_second_shard)
    run(exp, status=130)
    assert " of its " in spkid("status", exp).stdout
    spkid("train-ubm", "--exp", exp)  # A later stage completes the shards that the user did not start.
    run(exp)
    assert written_paths.count(written_paths[0]) == 1
    assert_same_scores(read_scores(exp), expected_scores)
    assert_no_orphan_shards(exp)


def test_orphan_shards_replaced_or_cleaned(run, spkid, exp, expected_scores):
    run(exp, until="extract-feats")
    index_path = (exp / "feats-background.h5").resolve()
    index_path.unlink()
    run(exp)
    assert_same_scores(read_scores(exp), expected_scores)
    index_path.unlink()
    spkid("clean", exp)
    assert_no_orphan_shards(exp)


def test_clean_removes_only_unused_shards(run, spkid, exp):
    run(exp)
    old_shards = Archive(exp / "stats-background.h5").shard_paths
    run(exp, "--set", "ubm.gaussians=8")
    spkid("clean", exp)
    assert old_shards and not old_shards[0].parent.exists()
    assert_no_orphan_shards(exp)
    assert "failed" not in spkid("status", exp).stdout


def test_missing_shard_reported_and_rebuilt_after_deletion(run, spkid, exp, expected_scores):
    run(exp, until="extract-feats")
    index_path = (exp / "feats-background.h5").resolve()
    Archive(index_path).shard_paths[0].unlink()
    assert "lacks 1" in spkid("status", exp).stdout
    assert f"delete {index_path} and run again" in run(exp, status=2).stderr
    index_path.unlink()
    run(exp)
    assert_same_scores(read_scores(exp), expected_scores)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree], ids=["moved", "links dereferenced"])
def test_relocated_experiment_resumes_and_exports(run, spkid, exp, tmp_path, expected_scores, relocate):
    run(exp, until="adapt")
    new_exp = Path(relocate(exp, tmp_path / "new"))
    shutil.rmtree(exp, ignore_errors=True)
    assert "feats-background" not in list_built_archives(run(new_exp))
    assert_same_scores(read_scores(new_exp), expected_scores)
    spkid("export", "--exp", new_exp, tmp_path / "model.h5")


def test_named_archives_after_experiment_deletion(run, spkid, exp, tmp_path, expected_scores):
    run(exp, until="prepare-data")
    for shard in ("2/2", "1/2"):
        spkid("extract-feats", "--exp", exp, "--shard", shard)
    spkid("extract-feats", "--exp", exp, "--feats-test", tmp_path / "test.h5")
    assert len(Archive(exp / "feats-background.h5").shard_paths) == 2
    other_exp = tmp_path / "other"
    run(other_exp, until="prepare-data")
    spkid("train-ubm", "--exp", other_exp, "--feats-background", exp / "feats-background.h5")
    shutil.rmtree(exp)
    spkid("adapt", "--exp", other_exp, "--feats-test", tmp_path / "test.h5")
    spkid("score", "--exp", other_exp)
    assert_same_scores(read_scores(other_exp), expected_scores)


def test_run_in_processes_preloads_later_modules(run, exp, tmp_path, monkeypatch):
    (tmp_path / "lazy_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(SvmBackend, "lazy_imports", ("lazy_module",))
    monkeypatch.setattr(workers, "MIN_BLOCKS_FOR_PROCESSES", 2)
    run(exp, until="evaluate", jobs=2)
    assert sys.modules.pop("lazy_module", None)
