"""Runs tasks concurrently, each as soon as its dependencies are done."""

import logging
from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache
from graphlib import TopologicalSorter
from typing import NamedTuple

from spkid.parallel import get_cpu_pool, limit_blas_threads

log = logging.getLogger(__name__)

MAX_LOCAL_TASKS = 8
MAX_CLUSTER_TASKS = 32
BASE_MEMORY_BYTES = 10**9
MEMORY_BYTES_PER_CPU = 250 * 10**6
"""With `BASE_MEMORY_BYTES`, the budget for the memory that concurrent tasks declare."""


class Resources(NamedTuple):
    """What a task needs of this machine, besides the CPUs that its maps share with all other maps."""

    threads: int = 1
    """Its BLAS threads."""
    memory_bytes: int = 0


def _fit_machine(resources: Collection[Resources], cpu_count: int) -> bool:
    has_threads = sum(needs.threads for needs in resources) <= cpu_count
    memory_bytes = sum(needs.memory_bytes for needs in resources)
    return has_threads and memory_bytes <= BASE_MEMORY_BYTES + MEMORY_BYTES_PER_CPU * cpu_count


def run_tasks[T: Hashable](
    dependencies: Mapping[T, Collection[T]],
    run_task: Callable[[T, bool], None],
    get_resources: Callable[[T], Resources],
    uses_cluster: bool,
) -> None:
    """Call `run_task(task, is_alone)` on each key of `dependencies`, after the tasks in its value.

    Earlier keys go first. Tasks run together while their resources fit, with one BLAS thread in this process.
    A task that needs the whole machine runs alone, with all the BLAS threads. After a failure, the running
    tasks finish and no more start. With `uses_cluster` the tasks mostly wait for jobs, so more run together.
    """
    cpu_pool = get_cpu_pool()
    max_running = MAX_CLUSTER_TASKS if uses_cluster else MAX_LOCAL_TASKS
    get_resources = cache(get_resources)
    index_by_task = {task: index for index, task in enumerate(dependencies)}
    sorter = TopologicalSorter(dependencies)
    sorter.prepare()
    ready: list[T] = []
    running: dict[Future[None], T] = {}

    def select_concurrent_tasks() -> list[T]:
        selected: list[T] = []
        for task in ready:
            tasks = [*running.values(), *selected, task]
            fits = len(tasks) <= max_running and _fit_machine(list(map(get_resources, tasks)), cpu_pool.count)
            if fits and get_resources(task).threads < cpu_pool.count:
                selected.append(task)
        return selected

    with limit_blas_threads(1), ThreadPoolExecutor(max_running) as executor:
        try:
            while sorter.is_active():
                ready = sorted([*ready, *sorter.get_ready()], key=index_by_task.__getitem__)
                concurrent = select_concurrent_tasks()
                if running or len(concurrent) > 1:
                    for task in concurrent:
                        running[executor.submit(copy_context().run, run_task, task, False)] = task
                        ready.remove(task)
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        if future.exception():
                            wait(running)
                        future.result()
                        sorter.done(running.pop(future))
                else:
                    # Only this thread receives Ctrl-C immediately, and can change the BLAS thread count.
                    task = (concurrent or ready)[0]
                    ready.remove(task)
                    has_all_threads = get_resources(task).threads >= cpu_pool.count
                    with limit_blas_threads(cpu_pool.count) if has_all_threads else nullcontext():
                        run_task(task, True)
                    sorter.done(task)
        except KeyboardInterrupt:
            cpu_pool.interrupted.set()
            if running:
                log.warning("Stopping when the running blocks are done.")
            raise
