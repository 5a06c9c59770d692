"""Concurrent scheduling of tasks."""

import pickle
import threading
import time

import pytest

from spkid.core.settings import Config
from spkid.engine.scheduler import Resources, run_tasks
from spkid.errors import SpkidError
from spkid.features.extractor import Features
from spkid.models.gmm.ubm import Ubm
from spkid.parallel import use_threads
from tests.runs import SMALL_UBM_OPTIONS

DEPENDENCIES = {
    "first": (),
    "left": ["first"],
    "right": ["first"],
    "exclusive": ["first"],
    "last": ["left", "right"],
}
BACKGROUND_UTTERANCE_COUNT = 108


def get_resources(task):
    return Resources(threads=8 if task == "exclusive" else 1)


def test_run_tasks_overlaps_ready_tasks_except_exclusive():
    barrier = threading.Barrier(2, timeout=20)
    running = set()
    running_by_task = {}

    def run_task(task, is_alone):
        assert is_alone == (task not in ("left", "right"))
        running.add(task)
        if task in ("left", "right"):
            barrier.wait()
        running_by_task[task] = set(running)
        running.remove(task)

    with use_threads(2):
        run_tasks(DEPENDENCIES, run_task, get_resources, uses_cluster=False)
    assert running_by_task.keys() == DEPENDENCIES.keys()
    assert running_by_task["exclusive"] == {"exclusive"}
    assert running_by_task["last"] == {"last"}


@pytest.mark.parametrize(
    ("resources", "expected_concurrency"),
    [(Resources(8), 2), (Resources(5), 3), (Resources(1, 2 * 10**9), 2), (Resources(1, 10**12), 1)],
)
def test_run_tasks_overlaps_tasks_within_threads_and_memory(resources, expected_concurrency):
    barrier = threading.Barrier(expected_concurrency, timeout=20)
    slots = threading.Semaphore(expected_concurrency)

    def run_task(task, is_alone):
        assert slots.acquire(blocking=False)
        barrier.wait()
        time.sleep(0.01)
        slots.release()

    with use_threads(16):
        run_tasks(dict.fromkeys(range(expected_concurrency), ()), run_task, lambda task: resources, False)
        barrier = threading.Barrier(1)
        run_tasks(dict.fromkeys(range(6), ()), run_task, lambda task: resources, False)


def test_run_tasks_starts_nothing_after_failure():
    started = []

    def run_task(task, is_alone):
        started.append(task)
        if task == "left":
            raise SpkidError("failed")

    with use_threads(2), pytest.raises(SpkidError):
        run_tasks(DEPENDENCIES, run_task, get_resources, uses_cluster=False)
    assert sorted(started) == ["first", "left", "right"]


@pytest.mark.parametrize(
    "command",
    [
        "sweep gmm-ubm --grid ubm.passes=1,2",
        "run best --until train-ubm --set systems.mel=null --set augment.background=0",
    ],
)
def test_sweep_points_and_fusion_members_train_concurrently(spkid, corpus, tmp_path, monkeypatch, command):
    barrier = threading.Barrier(2, timeout=20)
    train_in_passes = Ubm.train_in_passes

    def train_after_barrier(self, data, passes):
        if data.count == BACKGROUND_UTTERANCE_COUNT:  # A fold has fewer.
            barrier.wait()
        return train_in_passes(self, data, passes)

    monkeypatch.setattr(Ubm, "train_in_passes", train_after_barrier)
    spkid(*command.split(), "--corpus", corpus, "--exp", tmp_path, "--jobs", 2, *SMALL_UBM_OPTIONS)
    assert not barrier.broken


def test_pickled_method_retains_attributes_and_drops_cached_properties():
    method = Features(Config())
    method.custom_attribute = True
    attribute_names = set(vars(method))
    method.export_params()
    assert set(vars(method)) > attribute_names  # This computed a cached property.
    unpickled = pickle.loads(pickle.dumps(method))
    assert unpickled.custom_attribute
    assert set(vars(unpickled)) == attribute_names
