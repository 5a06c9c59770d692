"""Training with several BLAS threads beside other jobs."""

import logging
import os
from contextlib import closing

import numpy as np
from threadpoolctl import threadpool_info

from spkid.engine import builder
from spkid.engine.blas_threads import call_in_worker
from spkid.engine.workers import WorkerPool
from spkid.experiment.planning import planner
from spkid.formats.archive import Archive
from spkid.parallel import use_threads
from tests.runs import SMALL_UBM_OPTIONS


def describe_process():
    logging.getLogger("spkid.test").warning("%d dimensions", 5)
    thread_counts = [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
    return {"pid": np.array(os.getpid()), "thread_counts": np.array(thread_counts)}


def test_call_in_worker_sets_threads_and_forwards_log(caplog):
    with use_threads(3), closing(WorkerPool()) as workers:
        result = call_in_worker(workers, 2, describe_process)
    assert result["pid"] != os.getpid()
    assert set(result["thread_counts"].tolist()) == {2}
    assert caplog.messages == ["5 dimensions"]


def test_concurrent_training_matches_exclusive_training(spkid, corpus, tmp_path, monkeypatch):
    worker_calls = []
    monkeypatch.setattr(planner, "MAX_BLAS_THREADS", 2)
    monkeypatch.setattr(builder, "MIN_LARGE_INPUT_BYTES", 0)
    monkeypatch.setattr(
        builder, "call_in_worker", lambda *arguments: worker_calls.append(1) or call_in_worker(*arguments)
    )

    def run_experiment(name, last_stage):
        options = "--corpus", corpus, "--exp", tmp_path / name, "--jobs", 3, *SMALL_UBM_OPTIONS
        spkid("run", "ivector", *options, "--until", last_stage)

    for name in ("alone", "beside"):
        run_experiment(name, "adapt")
    run_experiment("alone", "train-subspace")
    assert not worker_calls
    (tmp_path / "beside/stats-test.h5").resolve().unlink()
    run_experiment("beside", "train-subspace")
    assert worker_calls
    np.testing.assert_array_equal(
        *(Archive(tmp_path / name / "subspace.h5")["voices"] for name in ("alone", "beside"))
    )
