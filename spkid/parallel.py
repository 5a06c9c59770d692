"""Parallel maps on threads, which share one command's CPUs and use one BLAS thread each."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache

from threadpoolctl import ThreadpoolController

from spkid.arrays import Arrays
from spkid.device import DeviceArray, download_array, get_namespace

CPU_COUNT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "NSLOTS", "PBS_NUM_PPN", "NCPUS")
"""The environment variables by which a user or a batch scheduler limits the CPU count."""


class CpuPool:
    """The CPUs of one command, which all its concurrent maps share."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.interrupted = threading.Event()
        self._cpu_released = threading.Condition()
        self._cpus_by_owner: dict[object, int] = {}

    @contextmanager
    def acquire_cpu(self, owner: object) -> Iterator[None]:
        """Wait for a free CPU, and hold it for the map that `owner` identifies.

        An owner's first CPU is granted even if none is free, as their holders may be waiting for its result.
        """
        with self._cpu_released:
            self._cpu_released.wait_for(
                lambda: owner not in self._cpus_by_owner or sum(self._cpus_by_owner.values()) < self.count
            )
            self._cpus_by_owner[owner] = self._cpus_by_owner.get(owner, 0) + 1
        try:
            self.check_interrupt()
            yield
        finally:
            self.release_cpu(owner)

    def try_acquire_cpu(self, owner: object) -> bool:
        """Take a CPU for `owner` if one is free, and return whether one was."""
        with self._cpu_released:
            is_free = sum(self._cpus_by_owner.values()) < self.count
            if is_free:
                self._cpus_by_owner[owner] = self._cpus_by_owner.get(owner, 0) + 1
            return is_free

    def release_cpu(self, owner: object) -> None:
        """Return one of the CPUs that `owner` holds."""
        with self._cpu_released:
            self._cpus_by_owner[owner] -= 1
            if not self._cpus_by_owner[owner]:
                del self._cpus_by_owner[owner]
            self._cpu_released.notify_all()

    def check_interrupt(self, timeout_seconds: float = 0) -> None:
        """Raise `KeyboardInterrupt` if the command is interrupted within the timeout.

        Only the main thread receives Ctrl-C, so other threads call this.
        """
        if self.interrupted.wait(timeout_seconds):
            raise KeyboardInterrupt


# A new thread starts from the default, so `map_in_threads` inside a map runs sequentially.
_cpu_pool: ContextVar[CpuPool | None] = ContextVar("cpu_pool", default=None)
_enclosing_map_pool: ContextVar[CpuPool | None] = ContextVar("enclosing_map_pool", default=None)
"""In a thread of a map: the pool in which that thread holds a CPU."""


def count_available_cpus() -> int:
    """Return the CPU count that the affinity mask, a container's quota and `CPU_COUNT_VARIABLES` allow."""
    import loky

    values = (os.environ.get(name, "").partition(",")[0].strip() for name in CPU_COUNT_VARIABLES)
    limits = [int(value) for value in values if value.isdecimal() and int(value)]
    return min([loky.cpu_count(), *limits])


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries. That takes 5 ms, so it is repeated only for another `module_count`."""
    return ThreadpoolController()


def get_thread_pools() -> ThreadpoolController:
    """Return the controller of the BLAS and OpenMP libraries that are loaded."""
    return _find_thread_pools(len(sys.modules))


def limit_blas_threads(count: int) -> AbstractContextManager[object]:
    """Set the thread count of the loaded BLAS and OpenMP libraries, until the returned context exits."""
    return get_thread_pools().limit(limits=count)


def get_cpu_pool() -> CpuPool:
    """Return the pool of the enclosing `use_threads`, or else a pool of one CPU."""
    return _cpu_pool.get() or CpuPool(1)


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Let the enclosed maps and BLAS calls use `count` threads, or all CPUs. A nested call has no effect."""
    if _cpu_pool.get():
        yield
        return
    cpu_pool = CpuPool(count or count_available_cpus())
    token = _cpu_pool.set(cpu_pool)
    try:
        with limit_blas_threads(cpu_pool.count):
            yield
    finally:
        _cpu_pool.reset(token)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each item, in order. About two results per thread are buffered."""
    cpu_pool = get_cpu_pool()
    thread_count = min(cpu_pool.count, len(items))
    if thread_count <= 1:
        yield from map(function, items)
        return

    owner = object()  # If `run_item` named itself, that cycle would keep the arrays of `function` alive.

    def run_item(item: T) -> R:
        _enclosing_map_pool.set(cpu_pool)
        with cpu_pool.acquire_cpu(owner):
            return function(item)

    pending: deque[Future[R]] = deque()
    with limit_blas_threads(1), ThreadPoolExecutor(thread_count) as executor:
        try:
            for item in items:
                pending.append(executor.submit(run_item, item))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


def map_on_idle_cpus[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item. Inside another map, the CPUs that are idle share the items."""
    cpu_pool = _enclosing_map_pool.get()
    if cpu_pool is None or len(items) <= 1:
        return list(map_in_threads(function, items))
    pending = deque(enumerate(items))
    results: dict[int, R] = {}
    helpers: list[Future[None]] = []
    owner = object()

    def run_next_item() -> None:
        try:
            index, item = pending.popleft()
        except IndexError:  # Another thread took the last one.
            return
        results[index] = function(item)

    def run_helper() -> None:
        _enclosing_map_pool.set(cpu_pool)
        try:
            while pending:
                run_next_item()
        finally:
            pending.clear()
            cpu_pool.release_cpu(owner)

    with ThreadPoolExecutor(cpu_pool.count) as executor:
        try:
            while pending:
                while len(pending) > len(helpers) + 1 and cpu_pool.try_acquire_cpu(owner):
                    helpers.append(executor.submit(run_helper))
                run_next_item()
        finally:
            pending.clear()
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]


def sum_arrays(terms: Iterable[Arrays]) -> Arrays:
    """Sum the arrays of each name, in float64 so that the grouping of `terms` does not matter.

    Tensors are summed on their device, so that only their total is transferred.
    """
    totals: dict[tuple[str, object], DeviceArray] = {}
    for term in terms:
        for name, array in term.items():
            xp = get_namespace(array)
            if (name, xp) in totals:
                totals[name, xp] += array
            else:
                totals[name, xp] = xp.asarray(array, dtype=xp.float64, copy=True)
    host_totals: Arrays = {}
    for (name, _), total in totals.items():
        host_totals[name] = (
            download_array(total) + host_totals[name] if name in host_totals else download_array(total)
        )
    return host_totals
