"""Runs the shards of a pass on this machine. Each thread or worker process writes its own shard's files."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from spkid.arrays import Arrays
from spkid.engine.progress import track_progress
from spkid.engine.shards import Shard
from spkid.engine.workers import WorkerPool
from spkid.formats.archive_index import ShardSummary, read_shard_summary
from spkid.parallel import get_cpu_pool, limit_blas_threads

MIN_BLOCKS_FOR_SHARDS = 32
"""A shorter pass writes its archives directly, as a shard's files take milliseconds to create and to join."""
SHARDS_PER_CPU = 8
"""On average a CPU is idle for half a shard at the end of a pass."""
MAX_BLOCKS_PER_SHARD = 32
"""Bounds the work that a kill loses."""
MAX_SHARDS = 1000
"""Slurm's default limit on a job array, which may have to complete them."""


def choose_shard_count(block_count: int) -> int:
    """Return the number of shards for a local pass over `block_count` blocks; 0 if it needs none."""
    if block_count < MIN_BLOCKS_FOR_SHARDS:
        return 0
    shard_count = max(SHARDS_PER_CPU * get_cpu_pool().count, block_count // MAX_BLOCKS_PER_SHARD)
    return min(shard_count, block_count, MAX_SHARDS)


def write_shards(shards: Sequence[Shard], workers: WorkerPool | None, label: str) -> list[ShardSummary]:
    """Compute and write the `shards` of one pass in parallel: in `workers` if that pays, or else on threads.

    An error or an interruption stops the running shards too. `label` prefixes the progress reports.
    Returns the summary of each file, which its writer reads so that the join has little serial work.
    """
    cpu_pool = get_cpu_pool()
    has_stopped = threading.Event()
    function = shards[0].corpus_pass.function
    if workers and not workers.accepts_pass(sum(len(shard.corpus_pass.blocks) for shard in shards)):
        workers = None
    write_in_worker = partial(_write_shard, function)

    def is_cancelled() -> bool:
        return has_stopped.is_set() or cpu_pool.interrupted.is_set()

    def compute_block(block: Any) -> Arrays:
        if is_cancelled():
            raise CancelledError
        return function(block)

    def run_shard(shard: Shard) -> list[ShardSummary]:
        with cpu_pool.acquire_cpu(owner=has_stopped):
            if workers:
                # A worker receives the function only once, so it is not sent with each shard.
                bare_shard = replace(shard, corpus_pass=replace(shard.corpus_pass, function=dict))
                return workers.run_block(write_in_worker, bare_shard, is_cancelled)
            return _write_shard(compute_block, shard)

    def wait_for_shard(future: Future[list[ShardSummary]]) -> list[ShardSummary]:
        with workers.preloader.suspend_job() if workers else nullcontext():
            return future.result()

    with limit_blas_threads(1), ThreadPoolExecutor(cpu_pool.count) as executor:
        try:
            futures = [executor.submit(run_shard, shard) for shard in shards]
            results = track_progress(map(wait_for_shard, futures), len(futures), label)
            return [summary for summaries in results for summary in summaries]
        except CancelledError:
            raise KeyboardInterrupt from None
        finally:
            has_stopped.set()
            executor.shutdown(cancel_futures=True)


def _write_shard(function: Callable[[Any], Arrays], shard: Shard) -> list[ShardSummary]:
    shard.write_results(map(function, shard.corpus_pass.blocks))
    return list(map(read_shard_summary, shard.paths))
