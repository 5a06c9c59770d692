"""Runs a training function with several BLAS threads, whose count is a setting of the whole process."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from logging.handlers import QueueHandler
from queue import SimpleQueue

from spkid.allocator import release_memory
from spkid.arrays import Arrays
from spkid.engine.workers import WorkerPool
from spkid.parallel import get_cpu_pool, limit_blas_threads, use_threads


def call_with_blas_threads(thread_count: int, function: Callable[[], Arrays]) -> Arrays:
    """Return `function()`, computed in this process. No other job may run in it meanwhile."""
    import_module("scipy.linalg")  # SciPy has its own BLAS, and only a loaded library can be limited.
    with use_threads(thread_count), limit_blas_threads(thread_count):
        return function()


def call_in_worker(workers: WorkerPool, thread_count: int, function: Callable[[], Arrays]) -> Arrays:
    """Return `function()` from a worker process, for which this process's maps leave `thread_count` CPUs."""
    cpu_pool = get_cpu_pool()
    log_level = logging.getLogger("spkid").getEffectiveLevel()
    with ExitStack() as cpus:
        for _ in range(thread_count):
            cpus.enter_context(cpu_pool.acquire_cpu(owner=object()))
        result, records = workers.run_block(
            partial(_call_and_collect_log, thread_count, log_level), function, cpu_pool.interrupted.is_set
        )
    for record in records:
        logging.getLogger(record.name).handle(record)
    return result


def _call_and_collect_log(
    thread_count: int, log_level: int, function: Callable[[], Arrays]
) -> tuple[Arrays, list[logging.LogRecord]]:
    records = SimpleQueue[logging.LogRecord]()
    handler = QueueHandler(records)
    logger = logging.getLogger("spkid")
    logger.setLevel(log_level)
    logger.addHandler(handler)
    try:
        return call_with_blas_threads(thread_count, function), [records.get() for _ in range(records.qsize())]
    finally:
        logger.removeHandler(handler)
        release_memory()
