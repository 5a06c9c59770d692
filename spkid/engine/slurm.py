"""Runs shards as Slurm job arrays, through submitit."""

import io
import logging
import os
import pickle
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

from spkid.core.registry import make_registry_initializer
from spkid.engine.progress import track_progress
from spkid.engine.settings import MEMORY_OPTIONS, ClusterSettings, SlurmResources, normalize_option_name
from spkid.engine.shards import Shard
from spkid.engine.slurm_queue import MEMORY_VARIABLES, SlurmQueue
from spkid.engine.slurm_submission import SlurmSubmission, SlurmTask, get_submission_path
from spkid.errors import SpkidError, raise_if_errors
from spkid.parallel import get_cpu_pool, use_threads

log = logging.getLogger(__name__)

REQUIRED_PROGRAMS = ("sbatch", "squeue", "scancel", "srun")
"""submitit refuses to submit without srun, although the jobs do not use it."""
DEFAULT_SBATCH_OPTIONS = {"time": "4:00:00", "mem": "4G"}
DEFAULT_MAX_SHARDS = 32
SBATCH_OPTION_BY_KEY = {
    "partition": "partition",
    "account": "account",
    "time": "time",
    "memory": "mem",
    "cpus": "cpus-per-task",
}
FAILURE_MESSAGES = {
    "TIMEOUT": "ran out of time; raise cluster.time",
    "OUT_OF_MEMORY": "ran out of memory; raise cluster.memory",
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted by another job",
}
TERMINAL_STATES = {
    *FAILURE_MESSAGES,
    "COMPLETED",
    "FAILED",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "SPECIAL_EXIT",
}
MAX_POLL_SECONDS = 15
GRACE_SECONDS = {"COMPLETED": 60, "PREEMPTED": 5, "NODE_FAIL": 5}
"""How long a finished job's file may take to appear on this host, and Slurm to requeue a job."""

_environment_lock = threading.Lock()
"""submitit passes the process's own environment to sbatch, so a submission changes that temporarily."""


class StageResources(NamedTuple):
    """The resolved `cluster` settings of one stage."""

    sbatch_options: dict[str, Any]
    max_shards: int
    max_concurrent_tasks: int | None


class SlurmExecutor:
    """The `ClusterExecutor` for Slurm. `default_cpus` applies to jobs for which `cluster.cpus` is not set."""

    def __init__(self, settings: ClusterSettings, log_directory: Path, default_cpus: int | None) -> None:
        if missing_programs := [program for program in REQUIRED_PROGRAMS if not shutil.which(program)]:
            raise SpkidError(
                f"The config asks for Slurm, but PATH does not have {', '.join(missing_programs)}. "
                "Run this on a cluster's login node, or give --executor local."
            )
        self._settings = settings
        self._log_directory = log_directory
        self._default_cpus = default_cpus

    def resolve_resources(self, stage: str) -> StageResources:
        """Merge the defaults, the general `cluster` keys and those of `stage`. Later ones take precedence."""
        options: dict[str, Any] = {**DEFAULT_SBATCH_OPTIONS, "cpus-per-task": self._default_cpus or 1}
        with _environment_lock:
            if MEMORY_VARIABLES & os.environ.keys():
                del options["mem"]
        stage_settings = self._settings.stages.get(stage, SlurmResources())
        for layer in (self._settings, stage_settings):
            if layer.memory or layer.has_sbatch_memory_option:
                options = {name: value for name, value in options.items() if name not in MEMORY_OPTIONS}
            for key, option in SBATCH_OPTION_BY_KEY.items():
                if (value := getattr(layer, key)) is not None:
                    options[option] = value
            if layer.gpus is not None:
                options.pop("gres", None)
                options |= {"gres": f"gpu:{layer.gpus}"} if layer.gpus else {}
            options |= {normalize_option_name(key): value or True for key, value in layer.sbatch.items()}
        return StageResources(
            options,
            max_shards=stage_settings.shards or self._settings.shards or DEFAULT_MAX_SHARDS,
            max_concurrent_tasks=stage_settings.width or self._settings.width,
        )

    def get_max_shards(self, stage: str) -> int:
        """Return the maximum number of shards for a pass of `stage`."""
        return self.resolve_resources(stage).max_shards

    def run_shards(self, shards: list[Shard], stage: str, label: str) -> None:
        """Run the `shards` of one pass, without resubmitting those that a killed run left in the queue."""
        path = get_submission_path(shards[0])
        resources = self.resolve_resources(stage)
        submission, queue = _open_submission(path, shards[0].count, stage, resources, label)
        try:
            tasks = _find_active_tasks(submission, queue)
            if tasks:
                log.info("%s is still in Slurm as %s; waiting for it", label, _describe_tasks(tasks))
            unsubmitted = [shard for shard in shards if not (shard.number in tasks or shard.is_finished())]
            if unsubmitted:
                # If this run is killed before it knows the job IDs, the next one cancels the jobs by name.
                submission.write_with_tasks(path, {})
                with _environment_lock:
                    get_cpu_pool().check_interrupt()
                    new_tasks = self._submit_array(unsubmitted, stage, queue, submission.width)
                tasks |= new_tasks
                submission.write_with_tasks(path, tasks)
                log.info("%s sent to Slurm as %s", label, _describe_tasks(new_tasks))
            jobs = [(tasks[shard.number], shard) for shard in shards if shard.number in tasks]
            failures = list(filter(None, track_progress(_wait_for_jobs(jobs, queue), len(jobs), label)))
        except BaseException:
            queue.cancel_jobs()
            raise
        finally:
            path.unlink(missing_ok=True)
        raise_if_errors(
            f"{label} {len(failures)} of {len(jobs)} jobs failed. The same command redoes only those.",
            failures,
        )
        for task in (*submission.tasks.values(), *tasks.values()):
            task.paths.submitted_pickle.unlink(missing_ok=True)
        for messages in filter(None, map(_read_messages, shards)):
            log.info("%s", messages)

    def _submit_array(
        self, shards: list[Shard], stage: str, queue: SlurmQueue, max_concurrent_tasks: int | None
    ) -> dict[int, SlurmTask]:
        """Submit `shards` as one job array, and return the task for each shard number."""
        import submitit

        executor = submitit.SlurmExecutor(self._log_directory)
        executor.update_parameters(
            job_name=queue.job_name,
            array_parallelism=max_concurrent_tasks or len(shards),
            time=None,
            wckey=None,
            use_srun=False,
            stderr_to_stdout=True,
            additional_parameters=queue.options,
        )
        for shard in shards:
            _get_message_path(shard).unlink(missing_ok=True)
        excluded_variables = {name: os.environ[name] for name in os.environ.keys() - queue.environment.keys()}
        try:
            for name in excluded_variables:
                del os.environ[name]
            with redirect_stderr(io.StringIO()):  # submitit prints sbatch's error before it raises it.
                jobs = executor.map_array(
                    _run_shard_job,
                    [make_registry_initializer()] * len(shards),
                    map(pickle.dumps, shards),
                    map(_get_message_path, shards),
                    map(get_submission_path, shards),
                )
        except submitit.core.utils.FailedJobError as error:
            raise SpkidError(f"Slurm refused the jobs of {stage}: {str(error).strip()}") from None
        finally:
            os.environ.update(excluded_variables)
        return {shard.number: SlurmTask(job.job_id, str(executor.folder)) for shard, job in zip(shards, jobs)}


def _run_shard_job(
    initialize_registry: Callable[[], None], pickled_shard: bytes, message_path: Path, submission_path: Path
) -> None:
    """Compute a shard on a cluster node. Log messages go to `message_path`, for the driver to repeat.

    If `submission_path` is gone, a later run has built the archive without Slurm, and the shard is obsolete.
    """
    if not submission_path.exists():
        return
    # submitit would catch these to requeue the job, which hides a timeout and delays a cancellation.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    logger = logging.getLogger("spkid")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.FileHandler(message_path, "w", "utf-8", delay=True))
    try:
        initialize_registry()
        with use_threads(None):
            pickle.loads(pickled_shard).compute_and_write()
    except (SpkidError, OSError, MemoryError) as error:
        if submission_path.exists():
            logger.error("%s", error)
            raise


def _get_message_path(shard: Shard) -> Path:
    return shard.path.with_suffix(".txt")


def _read_messages(shard: Shard) -> str:
    path = _get_message_path(shard)
    return path.read_text("utf-8").strip() if path.exists() else ""


def _wait_for_jobs(jobs: list[tuple[SlurmTask, Shard]], queue: SlurmQueue) -> Iterator[str | None]:
    """Yield once per job as it ends: its failure message, or None. This polls squeue, as sacct may be off."""
    unfinished = {task.job_id: (task, shard) for task, shard in jobs}
    start_time = time.monotonic()
    end_times: dict[str, float] = {}
    while unfinished:
        poll_seconds = min(0.2 + (time.monotonic() - start_time) / 20, MAX_POLL_SECONDS)
        get_cpu_pool().check_interrupt(poll_seconds)
        states = queue.query_states()
        for job_id, (task, shard) in list(unfinished.items()):
            # squeue drops a task immediately if it is cancelled while pending, and any other after a delay.
            unlisted_state = "COMPLETED" if task.paths.stdout.exists() else "CANCELLED"
            state = "RUNNING" if states is None else states.get(job_id, unlisted_state)
            if shard.is_finished():
                del unfinished[job_id]
                yield None
            elif state in TERMINAL_STATES:
                end_time = end_times.setdefault(job_id, time.monotonic())
                if time.monotonic() - end_time >= GRACE_SECONDS.get(state, 0):
                    del unfinished[job_id]
                    yield f"job {job_id} {_describe_failure(state, task, shard)}; log: {task.paths.stdout}"
            else:
                end_times.pop(job_id, None)


def _describe_failure(state: str, task: SlurmTask, shard: Shard) -> str:
    if state in FAILURE_MESSAGES:
        return FAILURE_MESSAGES[state]
    if not task.paths.stdout.exists():
        return f"left no log ({state}); the experiment must be on a file system that the nodes share"
    exception_lines = re.findall(r"^[\w.]+Error: .*", task.paths.stdout.read_text("utf-8", "replace"), re.M)
    fallback = exception_lines[-1] if exception_lines else f"{state}, perhaps killed for its memory"
    return f"failed: {_read_messages(shard) or fallback}"


def _open_submission(
    path: Path, shard_count: int, stage: str, resources: StageResources, label: str
) -> tuple[SlurmSubmission, SlurmQueue]:
    """Return the submission that a killed run left at `path` if it matches `resources`, or else a new one."""
    # Ctrl-C can come before sbatch has returned the job ID, so jobs are cancelled by a unique name.
    with _environment_lock:
        queue = SlurmQueue(f"spkid-{stage}-{os.urandom(4).hex()}", resources.sbatch_options)
    submission = SlurmSubmission(queue.job_name, queue.options, shard_count, resources.max_concurrent_tasks)
    if previous := SlurmSubmission.from_file(path):
        with _environment_lock:
            previous_queue = SlurmQueue(previous.job_name, previous.options)
        if previous.tasks and previous.has_same_resources(submission):
            return previous, previous_queue
        reason = "the `cluster` keys have changed" if previous.tasks else "their submission was interrupted"
        log.info("%s: cancelling an earlier run's Slurm jobs, as %s", label, reason)
        previous_queue.cancel_jobs()
    return submission, queue


def _find_active_tasks(submission: SlurmSubmission, queue: SlurmQueue) -> dict[int, SlurmTask]:
    """Return the tasks of `submission` that are pending or running, by shard number."""
    if not submission.tasks:
        return {}
    while (states := queue.query_states()) is None:
        get_cpu_pool().check_interrupt(MAX_POLL_SECONDS)
    active_ids = {job_id for job_id, state in states.items() if state not in (*TERMINAL_STATES, "COMPLETING")}
    return {number: task for number, task in submission.tasks.items() if task.job_id in active_ids}


def _describe_tasks(tasks: dict[int, SlurmTask]) -> str:
    array_ids = dict.fromkeys(task.job_id.partition("_")[0] for task in tasks.values())
    return f"job {' and '.join(array_ids)}, with {len(tasks)} task(s)"
