"""CPU counts, and maps that share the CPUs."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import loky
import pytest

from spkid import parallel


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 64)
    for name in parallel.CPU_COUNT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("name", "value"), [("SLURM_CPUS_PER_TASK", "3"), ("OMP_NUM_THREADS", "3,1")])
def test_count_available_cpus_follows_environment(monkeypatch, name, value):
    assert parallel.count_available_cpus() == 64
    monkeypatch.setenv(name, value)
    assert parallel.count_available_cpus() == 3


def test_count_available_cpus_follows_lower_container_quota(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert parallel.count_available_cpus() == 3


def test_map_in_threads_progresses_while_another_map_holds_all_cpus():
    all_started = threading.Barrier(3, timeout=20)
    second_map_done = threading.Event()

    def wait_for_second_map(_):
        all_started.wait()
        return second_map_done.wait(20)

    def run_first_map():
        return list(parallel.map_in_threads(wait_for_second_map, range(2)))

    with parallel.use_threads(2), ThreadPoolExecutor(1) as executor:
        first_map = executor.submit(copy_context().run, run_first_map)
        all_started.wait()
        assert list(parallel.map_in_threads(abs, range(-3, 0))) == [3, 2, 1]
        second_map_done.set()
        assert first_map.result() == [True, True]


def test_map_on_idle_cpus_inside_map():
    all_started = threading.Barrier(4, timeout=20)

    def negate_together(number):
        all_started.wait()
        return -number

    def run_nested_map(numbers):
        return parallel.map_on_idle_cpus(negate_together, numbers)

    with parallel.use_threads(4):
        results = list(parallel.map_in_threads(run_nested_map, [[1, 2], [3, 4]]))
        assert all(map(parallel.get_cpu_pool().try_acquire_cpu, range(4)))
    assert results == [[-1, -2], [-3, -4]]


def test_map_on_idle_cpus_starts_no_thread_without_idle_cpu():
    all_busy = threading.Barrier(2, timeout=20)

    def list_thread_ids(_):
        all_busy.wait()
        thread_ids = parallel.map_on_idle_cpus(lambda _: threading.get_ident(), range(20))
        all_busy.wait()
        return set(thread_ids) == {threading.get_ident()}

    with parallel.use_threads(2):
        assert list(parallel.map_in_threads(list_thread_ids, range(2))) == [True, True]


def test_map_on_idle_cpus_raises_error_of_any_item():
    with parallel.use_threads(4), pytest.raises(ZeroDivisionError):
        list(
            parallel.map_in_threads(
                lambda items: parallel.map_on_idle_cpus((1).__truediv__, items), [[1, 0]] * 2
            )
        )


def test_map_in_threads_frees_function_without_garbage_collection():
    def return_item(item):
        return item

    function_reference = weakref.ref(return_item)
    gc.disable()
    try:
        with parallel.use_threads(2):
            assert list(parallel.map_in_threads(return_item, [0, 1])) == [0, 1]
        del return_item
        assert function_reference() is None
    finally:
        gc.enable()
