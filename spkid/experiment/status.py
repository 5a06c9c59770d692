"""`spkid status` and `spkid clean`: which archives an experiment has, lacks, or no longer needs."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, cast

from spkid.config.load import parse_config
from spkid.config.sections import StorageSettings
from spkid.engine.cache import get_lock_path, get_shard_directory, list_cache_entries
from spkid.engine.graph import Job
from spkid.engine.node import BuildContext, Node, describe_differences
from spkid.engine.shards import ROW_PASS_NAME, find_progress
from spkid.errors import SpkidError
from spkid.evaluation.report.tables import format_text_table
from spkid.experiment.directory import SHARED_CACHE_MARKER, ExperimentDirectory
from spkid.experiment.experiment import Experiment
from spkid.experiment.prepared_corpus import PreparedCorpus
from spkid.formats.archive import Archive, create_archive
from spkid.parallel import map_in_threads, use_threads
from spkid.stage_names import STAGES

MAX_LISTED_DIFFERENCES = 3


class StatusRow(NamedTuple):
    """One line of the status table."""

    stage: str
    file_name: str
    state: str
    details: str


def format_status(experiment_class: type[Experiment], path: Path) -> str:
    """Return the status table of the experiment in the directory `path`.

    It uses the config of a running or failed command if that can be planned, and otherwise the saved config.
    """
    state = ExperimentDirectory(path).state
    attempt = state["attempt"]
    config_file = experiment_class.config_file
    if attempt.get("building") or attempt.get("error"):
        try:
            table = format_status_table(experiment_class(path, parse_config(attempt["config"], str(path))))
        except SpkidError:
            if not (path / config_file).exists():
                raise
        else:
            if state.get("config") in (None, attempt["config"]):
                return table
            return f"{table}\nThis is by the last command's settings. The results belong to {config_file}."
    return format_status_table(experiment_class.from_directory(path))


def format_status_table(experiment: Experiment, last_stage: str = "evaluate") -> str:
    """Return one line per archive and result file up to `last_stage`. The experiment is not changed."""
    graph = experiment.graph
    directory = experiment.directory
    stages = STAGES[: STAGES.index(last_stage) + 1]
    with tempfile.TemporaryDirectory() as temporary_directory:
        result_files = experiment.list_result_files(_load_corpus(experiment, Path(temporary_directory)))
    nodes = {name: node for name, node in graph.nodes.items() if node.stage in stages}
    job_by_node = {node: job for job in graph.plan_jobs(graph.find_sinks(nodes.values())) for node in job}
    rows = [
        StatusRow(node.stage, f"{name}.h5", *_describe_node(experiment, name, node, job_by_node.get(node)))
        for name, node in nodes.items()
    ]
    for stage, file_name, is_current in result_files:
        if stage not in stages:
            continue
        if is_current:
            rows.append(StatusRow(stage, file_name, "done", ""))
        elif (directory.path / file_name).exists():
            rows.append(StatusRow(stage, file_name, "stale", "from other settings or data"))
        else:
            rows.append(StatusRow(stage, file_name, "to do", ""))
    rows.sort(key=lambda row: STAGES.index(row.stage))
    table = format_text_table(rows)
    error = directory.state["attempt"].get("error")
    if error and not any(row.state == "failed" for row in rows):
        return f"{table}\nThe last command failed: {error}"
    return table


def remove_unused_archives(experiment: Experiment) -> int:
    """Delete the cache entries that the config and the results do not use, and return the bytes freed."""
    graph = experiment.graph
    if experiment.config[StorageSettings].cache or (graph.cache_directory / SHARED_CACHE_MARKER).exists():
        raise SpkidError(f"{graph.cache_directory} is shared, and other experiments may need its archives.")
    with experiment.open_session():
        experiment.list_result_files(experiment.prepare_corpus())
        used_archives = {graph.get_path(node).resolve() for node in graph.nodes.values()}
        # The published results come from the linked archives.
        used_archives |= {link.resolve() for link in experiment.directory.path.glob("*.h5")}
        used_entries = used_archives | set(map(get_lock_path, used_archives))
        used_entries |= {get_shard_directory(path) for path in used_archives if path.exists()}
        used_entries |= set(map(graph.get_work_directory, graph.plan_jobs(graph.nodes.values())))
        used_names = {entry.name for entry in used_entries}
        freed_bytes = 0
        # An index sorts before its shards, so a kill leaves no index without them.
        for entry in sorted(list_cache_entries(graph.cache_directory)):
            if entry.name in used_names:
                continue
            freed_bytes += sum(path.stat().st_size for path in [entry, *entry.rglob("*")])
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
    return freed_bytes


def _load_corpus(experiment: Experiment, temporary_directory: Path) -> PreparedCorpus:
    """Return the prepared corpus. If it is not in the cache, it is built in `temporary_directory`."""
    graph = experiment.graph
    node = experiment.add_corpus_node()
    if graph.get_path(node).exists():
        return PreparedCorpus(graph.get_archive(node))
    path = temporary_directory / "corpus.h5"
    build_corpus = cast(Callable[[BuildContext], None], node.task)
    with use_threads(experiment.jobs), create_archive(path, dict(node.make_origin())) as archive:
        # The corpus's task uses only these two members of a context.
        build_corpus(cast(BuildContext, SimpleNamespace(archive=archive, map_blocks=map_in_threads)))
    graph.add_path_alias(node, path)
    return PreparedCorpus(Archive(path))


def _describe_node(experiment: Experiment, name: str, node: Node, job: Job | None) -> tuple[str, str]:
    """Return the state of `node`, and details. `job` would build it; None if nothing needs it."""
    directory = experiment.directory
    path = experiment.graph.get_path(node)
    if path.exists():
        try:
            archive = Archive(path)
            return "done", f"{archive.origin['seconds']:.1f} s, {archive.count_bytes() / 1e6:,.1f} MB"
        except SpkidError as error:
            return "failed", str(error)
    finished_count, shard_count = find_progress(
        experiment.graph.get_work_directory(job or (node,)) / ROW_PASS_NAME
    )
    progress = [f"has {finished_count} of its {shard_count} shards"] if shard_count else []
    attempt = directory.state["attempt"]
    if node.key in attempt.get("building", ()):
        if directory.is_locked():
            return "running", "".join(progress)
        return "failed", "; ".join([attempt.get("error", "its run was killed"), *progress])
    if not job:
        return (
            "not needed",
            "computed where it is read" if node.is_optional else "what follows from it is done",
        )
    link = directory.path / f"{name}.h5"
    if not link.exists():
        return "to do", "".join(progress)
    actual = Archive(link).origin
    expected = node.make_origin()
    differences = describe_differences(actual["needs"], expected["needs"])
    differences += describe_differences(actual["made_with"], expected["made_with"])
    return "stale", "made with " + "; ".join([*differences[:MAX_LISTED_DIFFERENCES], *progress])
