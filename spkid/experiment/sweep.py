"""Sweeps, in which several experiments share a cache, and comparisons of finished experiments."""

import logging
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched, product
from math import prod
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from spkid.config.sections import StorageSettings
from spkid.config.unused_keys import warn_about_unused_keys
from spkid.core.settings import Config
from spkid.engine.graph import Job
from spkid.engine.scheduler import Resources, run_tasks
from spkid.engine.workers import WorkerPool
from spkid.errors import SpkidError
from spkid.evaluation.report.comparison import ComparisonRow, write_comparison
from spkid.evaluation.report.result import ExperimentResult
from spkid.experiment.directory import CONFIG_FILE, ExperimentDirectory
from spkid.experiment.experiment import Experiment
from spkid.experiment.results import load_result
from spkid.experiment.saved_config import load_replacement_config
from spkid.experiment.score_files import is_score_file
from spkid.parallel import use_threads

log = logging.getLogger(__name__)

MAX_EXPERIMENTS = 1000
EXPERIMENT_BATCH_SIZE = 8


class SweepTask(NamedTuple):
    """One job of one experiment."""

    experiment_name: str
    job: Job


def expand_grid(
    sweep_directory: Path, sources: Sequence[str], grid: Sequence[str], overrides: Sequence[str]
) -> dict[str, Config]:
    """Load and validate each of the configs `sources` at each point of the grid, and return them by name.

    `grid` has `KEY=V1,V2` strings, and `overrides` has `KEY=VALUE` strings that apply to all points.
    """
    axes = _parse_grid(grid)
    experiment_count = len(sources) * prod(map(len, axes))
    if experiment_count > MAX_EXPERIMENTS:
        raise SpkidError(
            f"A sweep can have at most {MAX_EXPERIMENTS:,} experiments, not {experiment_count:,}."
        )
    configs = {}
    for source, *point in product(sources, *axes):
        name = ",".join(point if point and len(sources) == 1 else [Path(source).stem, *point])
        if name in configs:
            raise SpkidError(f"Two experiments of the sweep would both be named {name}.")
        path = _get_experiment_path(sweep_directory, name)
        configs[name] = load_replacement_config(path, source, [*overrides, *point])
    warn_about_unused_keys(configs.values())
    return configs


def run_sweep(
    sweep_directory: Path, configs: dict[str, Config], jobs: int | None
) -> tuple[list[ComparisonRow], list[str]]:
    """Run each config in a subdirectory, and write their comparison to `sweep_directory`.

    Returns the comparison's rows, and one message per failed experiment.
    """
    default_cache = str(ExperimentDirectory(sweep_directory).default_cache_directory)
    paths = {name: _get_experiment_path(sweep_directory, name) for name in configs}

    def create_experiment(name: str) -> Experiment:
        cache = configs[name][StorageSettings].cache or default_cache
        return Experiment(paths[name], configs[name].with_values(StorageSettings, cache=cache), jobs)

    errors: dict[str, Exception] = {}
    with use_threads(jobs):
        for names in batched(configs, EXPERIMENT_BATCH_SIZE, strict=False):
            errors |= _run_experiments({name: create_experiment(name) for name in names})
    results = [load_result(path, name) for name, path in paths.items() if name not in errors]
    rows = save_comparison(sweep_directory, results) if results else []
    return rows, [f"{name}: {_format_error(errors[name])}" for name in configs if name in errors]


def name_experiments(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each experiment or score file by its path from their common directory.

    A sweep expands to its experiments.
    """

    def is_sweep_byproduct(path: Path) -> bool:
        """Return whether `path` is no experiment, but matches `sweep/*`: a cache, a report or a log."""
        if (path / CONFIG_FILE).exists() or not (path.exists() and _list_sweep_experiments(path.parent)):
            return False
        return path.is_dir() or path.with_name("comparison.csv") in paths

    candidates = [path for path in paths if not is_sweep_byproduct(path)]
    expanded = (member for path in candidates or paths for member in _list_sweep_experiments(path) or [path])
    # A score file keeps its own name if it is a symbolic link, as a pipe in /dev/fd is.
    resolved = (
        path.parent.resolve() / path.name if is_score_file(path) else path.resolve() for path in expanded
    )
    experiment_paths = list(dict.fromkeys(resolved))
    common_directory = os.path.commonpath([path.parent for path in experiment_paths])
    return {str(path.relative_to(common_directory)): path for path in experiment_paths}


def label_experiments(paths: Sequence[Path], labels: Sequence[str]) -> dict[str, Path]:
    """Name each experiment by its label. A sweep's label is a prefix to the names of its experiments."""
    if not len(paths) == len(labels) == len({label.strip() for label in labels} - {""}):
        raise SpkidError(
            f"Give {len(paths)} different labels, one for each directory or score file, or none."
        )
    return {
        label if member == path else f"{label}: {member.name}": member
        for path, label in zip(paths, labels)
        for member in _list_sweep_experiments(path) or [path]
    }


def save_comparison(output_directory: Path, results: list[ExperimentResult]) -> list[ComparisonRow]:
    """Publish the comparison of `results` in `output_directory`, and return its rows."""
    directory = ExperimentDirectory(output_directory)
    rows: list[ComparisonRow] = []

    def write_files(staging_directory: Path) -> None:
        rows.extend(write_comparison(staging_directory, results))

    with directory.acquire_lock():
        if "evaluate" in directory.state["published"]:
            raise SpkidError(
                f"{output_directory} holds an experiment and its report. "
                "Name another directory for the comparison."
            )
        directory.publish({"comparison": ("", write_files)})
    return rows


def _parse_grid(grid: Sequence[str]) -> list[list[str]]:
    """Return the `KEY=VALUE` overrides of each axis. Options with the same key form one axis."""
    axes: dict[str, list[str]] = {}
    for option in grid:
        key, separator, values = option.partition("=")
        if not (separator and values):
            raise SpkidError(f"--grid {option}: write it as KEY=V1,V2, such as ubm.gaussians=64,128.")
        key = key.strip()
        axes.setdefault(key, []).extend(f"{key}={value.strip()}" for value in values.split(","))
    return list(axes.values())


def _get_experiment_path(sweep_directory: Path, name: str) -> Path:
    return sweep_directory / quote(name, safe="=, ")


def _list_sweep_experiments(path: Path) -> list[Path]:
    """Return the experiments in the directory `path`; none if it is not a sweep."""
    is_sweep = path.is_dir() and "comparison" in ExperimentDirectory(path).state["published"]
    return sorted(config_path.parent for config_path in path.glob(f"*/{CONFIG_FILE}")) if is_sweep else []


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, SpkidError) else "".join(traceback.format_exception(error))


def _run_experiments(experiments: dict[str, Experiment]) -> dict[str, Exception]:
    """Run `experiments` as one task graph, and return their errors. A failure stops only its experiment."""
    errors: dict[str, Exception] = {}
    dependencies: dict[SweepTask, set[SweepTask]] = {}
    first_task_by_path: dict[Path, SweepTask] = {}

    @contextmanager
    def record_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors[name] = error

    def add_tasks(name: str, jobs: dict[Job, set[Job]]) -> None:
        for job, input_jobs in jobs.items():
            task = SweepTask(name, job)
            # An archive that several experiments need is built by the first, and the others wait for it.
            paths = map(experiments[name].graph.get_path, job)
            first_tasks = {first_task_by_path.setdefault(path, task) for path in paths}
            dependencies[task] = {SweepTask(name, input_job) for input_job in input_jobs} | (
                first_tasks - {task}
            )

    def run_task(task: SweepTask, is_alone: bool) -> None:
        if task.experiment_name not in errors:
            with record_error(task.experiment_name):
                experiments[task.experiment_name].build_job(task.job, is_alone)

    def get_resources(task: SweepTask) -> Resources:
        return experiments[task.experiment_name].get_resources(task.job)

    workers = WorkerPool()
    with ExitStack() as all_runs:
        runs = {name: all_runs.enter_context(ExitStack()) for name in experiments}
        for name, experiment in experiments.items():
            log.info("Planning %s", name)
            experiment.workers = workers
            with record_error(name):
                targets = runs[name].enter_context(experiment.open_run())
                add_tasks(name, experiment.graph.plan_jobs(targets))
        uses_cluster = any(experiments[task.experiment_name].uses_cluster for task in dependencies)
        run_tasks(dependencies, run_task, get_resources, uses_cluster)
        # Closing a run publishes its results, or records its error for `spkid status`.
        for name, run in runs.items():
            with record_error(name), run:
                if name in errors:
                    raise errors[name]
    return errors
