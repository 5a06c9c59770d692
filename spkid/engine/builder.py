"""Builds the archives of one job, and runs its passes on threads, in processes or on a cluster."""

import logging
import operator
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from spkid import __version__
from spkid.allocator import release_memory
from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data, apply_to_rows
from spkid.engine.blas_threads import call_in_worker, call_with_blas_threads
from spkid.engine.cache import count_archive_bytes, get_lock_path, get_shard_directory
from spkid.engine.graph import Graph, Job
from spkid.engine.local_shards import choose_shard_count, write_shards
from spkid.engine.locks import acquire_lock
from spkid.engine.node import BuildContext, MapTask, Node, SharedTask
from spkid.engine.progress import track_progress
from spkid.engine.scheduler import Resources
from spkid.engine.shards import ROW_PASS_NAME, CorpusPass, Reduction, Shard, append_results, find_progress
from spkid.engine.workers import WorkerPool, can_start_workers
from spkid.errors import SpkidError
from spkid.formats.archive import ArchiveWriter, create_archive
from spkid.formats.archive_index import ShardSummary, join_shards, read_shard_summary
from spkid.formats.atomic import remove_stale_partial_files
from spkid.parallel import get_cpu_pool, map_in_threads, sum_arrays

log = logging.getLogger(__name__)

MIN_SECONDS_TO_LOG = 5
"""A faster build is logged only with --verbose."""
MIN_SECONDS_TO_CHECKPOINT = 1.0
CHECKPOINT_BYTES_PER_SECOND = 10**8
"""A faster pass, or one whose result grows faster, is cheaper to repeat after a crash than to save."""
MIN_LARGE_INPUT_BYTES = 1 << 25
"""A job on smaller archives would not recover the cost of shards or of a process."""
MIN_CPUS_FOR_PROCESSES = 4
"""Fewer threads rarely wait for the GIL, except in the passes of a node that `runs_in_processes`."""


class ClusterExecutor(Protocol):
    """Runs shards as the jobs of a batch scheduler."""

    def get_max_shards(self, stage: str) -> int:
        """Return the maximum number of shards for a pass of `stage`."""

    def run_shards(self, shards: list[Shard], stage: str, label: str) -> None:
        """Run the `shards` of one pass, and return when their files exist. `label` prefixes messages."""


def build_job(
    graph: Graph,
    job: Job,
    workers: WorkerPool,
    cluster: ClusterExecutor | None,
    completes_shards: bool,
    is_alone: bool,
) -> None:
    """Build the missing archives of `job`, after waiting for any other run that is building them.

    Unless `completes_shards`, a pass that lacks some of the shards that the user runs is an error.
    `is_alone` is whether no other job runs in this process meanwhile.
    """
    if job[0].resources.threads > 1 and get_cpu_pool().count < MIN_CPUS_FOR_PROCESSES:
        workers.close()  # The passes after a training run on threads, so it can have the workers' memory.
    with workers.preloader.run_job(), ExitStack() as locks:
        for node in sorted(job, key=lambda node: node.key):
            wait_message = f"{_format_label(graph, node)} is being built by another run; waiting"
            locks.enter_context(acquire_lock(get_lock_path(graph.get_path(node)), wait_message))
        job = tuple(node for node in job if not graph.get_path(node).exists())
        if job:
            JobBuilder(graph, job, workers, cluster, completes_shards, is_alone).build_archives()
    _release_inputs(graph, job)


def resolve_resources(job: Job) -> Resources:
    """Return what `job` needs if it runs on this machine. Its inputs must exist."""
    resources = job[0].resources
    cpu_count = get_cpu_pool().count
    # A short training takes all the threads, which is quicker than to start a process for it.
    if 1 < resources.threads < cpu_count and not (_has_large_inputs(job) and can_start_workers()):
        return resources._replace(threads=cpu_count)
    return resources


def _has_large_inputs(job: Job) -> bool:
    paths = {archive.path for node in job for archive in node.inputs}
    return sum(map(count_archive_bytes, paths)) >= MIN_LARGE_INPUT_BYTES


def _release_inputs(graph: Graph, job: Job) -> None:
    """Free the memory of the inputs of `job` that no missing archive reads."""
    pending_nodes = graph.find_missing(node for node in graph.nodes.values() if not node.is_optional)
    pending_inputs = {archive for node in pending_nodes for archive in node.inputs}
    for node in job:
        for archive in node.inputs:
            if archive not in pending_inputs:
                archive.clear_cache()
    release_memory()


class JobBuilder:
    """The `BuildContext` of a job.

    Each pass has a numbered directory of shards. The build is deterministic, so after a crash the same passes
    come in the same order, and those with all their shards are read instead of run.
    """

    archive: ArchiveWriter

    def __init__(
        self,
        graph: Graph,
        job: Job,
        workers: WorkerPool,
        cluster: ClusterExecutor | None,
        completes_shards: bool = True,
        is_alone: bool = True,
    ) -> None:
        self._graph = graph
        self._job = job
        self._workers = workers
        self._runs_in_processes = all(node.runs_in_processes for node in job)
        self._work_directory = graph.get_work_directory(job)
        self._cluster = cluster
        self._completes_shards = completes_shards
        self._is_alone = is_alone
        self._stage = job[0].stage
        self._pass_count = 0
        self._shard_summaries: dict[Path, ShardSummary] = {}
        self._label = _format_label(graph, job[0]) + (f" and {len(job) - 1} more" if len(job) > 1 else "")

    def build_archives(self) -> None:
        """Write all archives of the job, and delete its work directory."""
        task = _resolve_task(self._job)
        start_time = time.perf_counter()
        with ExitStack() as open_archives:
            writers = []
            for node in self._job:
                path = self._graph.get_path(node)
                remove_stale_partial_files(path)
                shutil.rmtree(get_shard_directory(path), ignore_errors=True)
                origin = {**node.make_origin(), "spkid": __version__}
                writers.append(open_archives.enter_context(create_archive(path, origin)))
            self.archive = writers[0]
            if isinstance(task, MapTask):
                self._write_rows(writers, task)
            else:
                task(self)
            seconds_per_archive = (time.perf_counter() - start_time) / len(writers)
            for writer in writers:
                writer.origin["seconds"] = round(seconds_per_archive, 3)
            # No run returns to a complete archive, so a kill after its renaming must leave nothing behind.
            shutil.rmtree(self._work_directory, ignore_errors=True)
        level = logging.INFO if seconds_per_archive >= MIN_SECONDS_TO_LOG else logging.DEBUG
        for node in self._job:
            log.log(level, "%s done in %.1f s", _format_label(self._graph, node), seconds_per_archive)

    def build_shard(self, number: int, count: int) -> None:
        """Write shard `number` of `count`, counted from 1. The job must be shardable."""
        task = _resolve_task(self._job)
        assert isinstance(task, MapTask)
        corpus_pass = self._make_row_pass(task)
        corpus_pass.directory.mkdir(parents=True, exist_ok=True)
        corpus_pass.get_manual_marker(count).touch()
        self._run_missing_shards([corpus_pass.make_shard(number, count)])
        log.info("%s shard %d/%d done", self._label, number, count)

    def map_blocks[T](self, function: Callable[[T], Arrays], blocks: Sequence[T]) -> Iterable[Arrays]:
        """Implement `BuildContext.map_blocks`."""
        return self._run_pass(self._start_pass(function, blocks, Reduction.CONCATENATE))

    def total(self, function: Callable[[Batch], Arrays], data: Data, blocks: Sequence[Array]) -> Arrays:
        """Implement `Passes.total`."""
        corpus_pass = self._start_pass(partial(apply_to_rows, function, data), blocks, Reduction.SUM)
        return self._run_with_checkpoint(corpus_pass, sum_arrays)

    def run_once(self, function: Callable[[], Arrays], resumable: bool = True) -> Arrays:
        """Implement `Passes.run_once`, as a pass whose only block is `function`."""
        thread_count = min(resolve_resources(self._job).threads, get_cpu_pool().count)
        call_function: Callable[[Any], Arrays] = operator.call
        if not self._cluster and thread_count > 1:
            # The thread count, and so the rounding, is the same whichever jobs happen to run beside this one.
            call_function = (
                partial(call_with_blas_threads, thread_count)
                if self._is_alone
                else partial(call_in_worker, self._workers, thread_count)
            )
        corpus_pass = self._start_pass(call_function, [function], Reduction.SINGLE)
        if resumable:
            return self._run_with_checkpoint(corpus_pass, next)
        return next(self._run_pass(corpus_pass))

    def _write_rows(self, writers: list[ArchiveWriter], task: MapTask) -> None:
        self.archive.write_arrays(task.make_extra_arrays())
        corpus_pass = self._make_row_pass(task)
        is_sharded = not task.is_single_file and (self._runs_in_processes or _has_large_inputs(self._job))
        local_shard_count = choose_shard_count(len(corpus_pass.blocks)) if is_sharded else 0
        shards = self._complete_shards(corpus_pass, local_shard_count)
        if not shards:
            append_results(writers, self._run_locally(corpus_pass))
            return
        for index, (node, writer) in enumerate(zip(self._job, writers)):
            directory = None if task.is_single_file else get_shard_directory(self._graph.get_path(node))
            paths = [shard.paths[index] for shard in shards]
            summaries = [self._shard_summaries.get(path) or read_shard_summary(path) for path in paths]
            join_shards(writer, summaries, directory)

    def _make_row_pass(self, task: MapTask) -> CorpusPass:
        directory = self._work_directory / ROW_PASS_NAME
        return CorpusPass(task.function, task.make_blocks(), Reduction.APPEND, directory, len(self._job))

    def _start_pass(
        self, function: Callable[[Any], Arrays], blocks: Sequence[Any], reduction: Reduction
    ) -> CorpusPass:
        self._pass_count += 1
        directory = self._work_directory / str(self._pass_count)
        return CorpusPass(function, blocks, reduction, directory)

    def _run_with_checkpoint(
        self, corpus_pass: CorpusPass, reduce_results: Callable[[Iterator[Arrays]], Arrays]
    ) -> Arrays:
        start_time = time.perf_counter()
        result = reduce_results(self._run_pass(corpus_pass))
        result_bytes = sum(np.asarray(array).nbytes for array in result.values())
        min_seconds = MIN_SECONDS_TO_CHECKPOINT * max(result_bytes / CHECKPOINT_BYTES_PER_SECOND, 1)
        is_slow = time.perf_counter() - start_time > min_seconds
        if is_slow and not any(find_progress(corpus_pass.directory)):
            corpus_pass.make_shard(1, 1).write_results(iter([result]))
        return result

    def _run_pass(self, corpus_pass: CorpusPass) -> Iterator[Arrays]:
        """Yield the results of a pass: from existing shards, from the cluster, or computed locally."""
        if shards := self._complete_shards(corpus_pass):
            return (result for shard in shards for result in shard.read_results())
        return self._run_locally(corpus_pass)

    def _complete_shards(self, corpus_pass: CorpusPass, local_shard_count: int = 0) -> list[Shard]:
        """Run the missing shards of a pass, and return all of them.

        Their count is that of an earlier attempt, or else the cluster's, or else `local_shard_count`.
        """
        _, shard_count = find_progress(corpus_pass.directory)
        if not shard_count and self._cluster:
            shard_count = min(self._cluster.get_max_shards(self._stage), len(corpus_pass.blocks))
        shards = corpus_pass.make_shards(shard_count or local_shard_count)
        missing = [f"{shard.number}/{shard.count}" for shard in shards if not shard.is_finished()]
        if missing and not self._completes_shards and corpus_pass.get_manual_marker(len(shards)).exists():
            raise SpkidError(
                f"{self._label} lacks {len(missing)} of its {len(shards)} shards: {', '.join(missing)}. "
                f"Run `spkid {self._stage}` with --shard for each, or without it for all of them."
            )
        if shards and not missing and corpus_pass.reduction in (Reduction.SUM, Reduction.SINGLE):
            log.debug("%s pass %d was finished by an earlier run", self._label, self._pass_count)
        self._run_missing_shards(shards)
        return shards

    def _run_locally(self, corpus_pass: CorpusPass) -> Iterator[Arrays]:
        map_blocks = self._workers.map if self._runs_in_processes else map_in_threads
        results = map_blocks(corpus_pass.function, corpus_pass.blocks)
        return track_progress(results, len(corpus_pass.blocks), self._label)

    def _run_missing_shards(self, shards: list[Shard]) -> None:
        missing_shards = [shard for shard in shards if not shard.is_finished()]
        if not missing_shards:
            return
        block_count = sum(len(shard.corpus_pass.blocks) for shard in missing_shards)
        is_row_pass = shards[0].corpus_pass.reduction is Reduction.APPEND
        if self._cluster:
            self._cluster.run_shards(missing_shards, self._stage, self._label)
        elif is_row_pass and len(missing_shards) >= max(min(get_cpu_pool().count, block_count), 2):
            workers = self._workers if self._should_use_processes() else None
            summaries = write_shards(missing_shards, workers, self._label)
            self._shard_summaries = {summary.path: summary for summary in summaries}
        else:  # One shard at a time, with its blocks in parallel.
            for shard in missing_shards:
                shard.write_results(self._run_locally(shard.corpus_pass))

    def _should_use_processes(self) -> bool:
        has_many_cpus = get_cpu_pool().count >= MIN_CPUS_FOR_PROCESSES
        return self._runs_in_processes or (
            has_many_cpus and all(node.can_run_in_processes() for node in self._job)
        )


def _format_label(graph: Graph, node: Node) -> str:
    return f"{node.stage}: {graph.get_name(node)}.h5"


def _resolve_task(job: Job) -> MapTask | Callable[[BuildContext], None]:
    """Return the task of `job`. The requests of nodes that share a pass are merged into one task."""
    task = job[0].task
    if isinstance(task, SharedTask):
        return task.merge_requests([node.task.request for node in job if isinstance(node.task, SharedTask)])
    return task
