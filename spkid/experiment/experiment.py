"""Runs an experiment: builds the archives that its config lacks, and publishes the results."""

import json
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, ClassVar, Self

from spkid.audio.file_digest import TIMELINE_VERSION, compute_audio_file_digest
from spkid.config.dump import format_config
from spkid.config.load import load_config, parse_config
from spkid.config.sections import StorageSettings
from spkid.core.settings import Config, GeneralSettings
from spkid.corpora import Corpus, load_corpus
from spkid.corpora.settings import DataSettings
from spkid.device import CPU
from spkid.engine import builder
from spkid.engine.graph import Graph, Job
from spkid.engine.node import Node
from spkid.engine.scheduler import Resources, run_tasks
from spkid.engine.settings import ClusterSettings
from spkid.engine.slurm import SlurmExecutor
from spkid.engine.workers import WorkerPool
from spkid.errors import SpkidError
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.experiment.directory import (
    CONFIG_FILE,
    RESULT_FILES,
    SHARED_CACHE_MARKER,
    CommandAttempt,
    ExperimentDirectory,
    GroupWriter,
)
from spkid.experiment.evaluate import needs_extra_columns
from spkid.experiment.plan import Plan, can_score_without_training, needs_background, plan_experiment
from spkid.experiment.prepared_corpus import PreparedCorpus, make_corpus_node
from spkid.experiment.results import (
    RESULT_LAZY_IMPORTS,
    compute_result_keys,
    write_evaluation,
    write_score_file,
)
from spkid.experiment.saved_config import find_new_edits, find_retained_edits, load_saved_config
from spkid.formats.archive import Archive
from spkid.formats.archive_index import copy_archive
from spkid.formats.digests import FileDigestCache, compute_file_digest, compute_json_key, compute_value_digest
from spkid.parallel import map_in_threads, use_threads
from spkid.stage_names import STAGES

log = logging.getLogger(__name__)

RESULT_FILE_BY_STAGE = {"score": "scores.txt", "evaluate": "metrics.json"}
"""The stages that publish a group of files, each with its main file."""


def _list_lazy_imports(plan: Plan) -> list[str]:
    """Return the slow modules that a whole run of `plan` imports after its first passes."""
    methods = [method for system in plan.system_set.systems for method in system.get_methods()]
    names = [name for method in methods for name in method.lazy_imports]
    names += ["scipy.linalg"] * any(method.trains_exclusively for method in methods)
    return [*names, *RESULT_LAZY_IMPORTS]


class Experiment:
    """A `config` and the directory at `path`. `jobs` is the thread count; None for all available CPUs."""

    command: ClassVar[str] = "run"
    """A directory belongs to one command."""
    config_file: ClassVar[str] = CONFIG_FILE

    def __init__(self, path: Path, config: Config, jobs: int | None = None) -> None:
        self.directory = ExperimentDirectory(path)
        self.config = config
        self.jobs = jobs
        storage = config[StorageSettings]
        self.graph = Graph(Path(storage.cache or self.directory.default_cache_directory), storage.archives)
        self.workers = WorkerPool()
        self._requested_stage: str | None = None
        """Set when a single stage was requested, which does not complete the shards of other stages."""
        self._is_shard = False
        self._has_session = False
        """Only a session stops the workers."""
        self._state_lock = threading.RLock()

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Return the experiment at `path`, with its saved config."""
        return cls(path, load_saved_config(path))

    # Commands

    def run(self, last_stage: str = "evaluate") -> None:
        """Build what is missing up to `last_stage`, and publish the results."""
        with self.open_run(last_stage) as targets:
            self.build(targets)

    def run_stage(self, stage: str, output_paths: dict[str, Path] | None = None) -> Plan:
        """Build the archives of `stage` and their inputs, and copy those named in `output_paths` there."""
        self._requested_stage = stage
        output_paths = output_paths or {}
        with self.open_session():
            plan = self._start_run()
            self.graph.check_names(output_paths)
            self.build([*self._get_stage_nodes(stage), *(self.graph.nodes[name] for name in output_paths)])
            self._finish_run(plan, [stage])
            for name, path in output_paths.items():
                self._copy_archive(self.graph.nodes[name], path)
        return plan

    def run_shard(self, stage: str, number: int, count: int) -> None:
        """Build shard `number` of `count` of the archives of `stage`.

        An archive that others depend on is built whole, by whichever shard reaches it first.
        """
        self._requested_stage = stage
        self._is_shard = True
        if format_config(self.config) != format_config(load_saved_config(self.directory.path)):
            raise SpkidError(
                "A shard uses the saved config. Change that first, with `spkid prepare-data --set`."
            )
        with self.open_session():
            self.make_plan()
            shardable_nodes = [node for node in self._get_stage_nodes(stage) if node.is_shardable]
            sinks = set(self.graph.find_sinks(shardable_nodes))
            for job in self.graph.plan_jobs(shardable_nodes):
                if job[0].stage == stage and sinks.issuperset(job):
                    builder.JobBuilder(self.graph, job, self.workers, cluster=None).build_shard(number, count)
                else:
                    self.build_job(job, is_alone=True)

    def read_metrics(self) -> dict[str, Any]:
        """Return the content of `metrics.json`."""
        return json.loads((self.directory.path / "metrics.json").read_bytes())

    @contextmanager
    def open_session(self) -> Iterator[None]:
        """Lock the directory and start the threads. A failure is recorded for `spkid status`."""
        directory = self.directory
        with directory.acquire_lock(shared=self._is_shard), use_threads(self.jobs):
            owner = directory.state.get("command", self.command)
            if owner != self.command:
                raise SpkidError(f"{directory.path} holds the work of `spkid {owner}`. Use another --exp.")
            directory.check_names_available(RESULT_FILES)
            directory.state["attempt"] = {}
            self._has_session = True
            self._mark_cache_if_shared()
            self._update_attempt({"config": format_config(self.config)})
            try:
                if not self.uses_cluster and self.config.device is CPU:  # A GPU is logged when it is opened.
                    log.info("Device: cpu")
                yield
            except BaseException as error:
                with suppress(OSError):
                    self._update_attempt({"error": str(error) or "interrupted"})
                raise
            finally:
                self._has_session = False
                self.workers.close()

    @contextmanager
    def open_run(self, last_stage: str = "evaluate") -> Iterator[list[Node]]:
        """Yield the target nodes for `last_stage`, which the caller builds, and then publish the results."""
        with self.open_session():
            plan = self._start_run()
            stages = STAGES[: STAGES.index(last_stage) + 1]
            if last_stage == "evaluate":
                self.workers.preloader.module_names += _list_lazy_imports(plan)
            yield self.graph.find_sinks(node for node in self.graph.nodes.values() if node.stage in stages)
            self._finish_run(plan, stages)

    # The corpus

    @cached_property
    def corpus(self) -> Corpus | None:
        """The corpus as it is now on disk. None in a shard, or if it is gone and `corpus.h5` replaces it."""
        if self._is_shard:
            return None
        settings = self.config[DataSettings]
        is_gone = settings.corpus and not os.path.exists(settings.corpus)
        if is_gone and self._prepared_corpus_path.exists() and self._matches_prepared_settings():
            log.warning("%s is gone; using the corpus as it was last prepared.", settings.corpus)
            return None
        seed = self.config[GeneralSettings].seed
        with use_threads(self.jobs):
            return load_corpus(
                settings,
                seed,
                self._file_digests,
                needs_background(self.config),
                can_score_without_training(self.config),
                needs_extra_columns(self.config[EvaluateSettings]),
            )

    def add_corpus_node(self) -> Node:
        """Add and return the node of `corpus.h5`."""
        if self.corpus:
            return self.graph.add_node("corpus", make_corpus_node(self.corpus, self.config[DataSettings]))
        # This node has the key of the existing archive, so it is never built.
        build_parameters = Archive(self._prepared_corpus_path).origin["made_with"]
        node = Node("corpus", "prepare-data", {}, build_parameters, task=lambda context: None)
        return self.graph.add_node("corpus", node)

    def prepare_corpus(self) -> PreparedCorpus:
        """Build `corpus.h5` if it is missing, and return it."""
        node = self.add_corpus_node()
        if self.corpus:
            self._file_digests.save()
        if self.graph.find_missing([node]):
            self.build([node])
            if self._requested_stage != "prepare-data":
                log.info("%s", self.format_corpus_summary())
        return PreparedCorpus(self.graph.get_archive(node))

    def format_corpus_summary(self) -> str:
        """Return the prepared corpus's summary, with notes on the files that were ignored."""
        summary = PreparedCorpus(self.graph.get_archive(self.graph.nodes["corpus"])).origin["summary"]
        return "\n".join([summary, *(self.corpus.ignored_file_notes if self.corpus else [])])

    @property
    def _prepared_corpus_path(self) -> Path:
        return self.directory.path / "corpus.h5"

    @cached_property
    def _file_digests(self) -> FileDigestCache:
        corpus_key = compute_json_key(self.config[DataSettings].corpus, TIMELINE_VERSION)
        cache_path = self.graph.cache_directory / ".digests" / corpus_key
        # Small files take so many system calls that threads would contend for the GIL.
        map_batches = self.workers.map if self._has_session and not self.uses_cluster else map_in_threads
        return FileDigestCache(compute_audio_file_digest, cache_path, map_batches)

    def _compute_trial_list_digest(self) -> int:
        """Return the digest of the trial lists; 0 without any, or if one is missing."""
        paths = self.config[DataSettings].trial_paths
        if not (paths and all(map(os.path.isfile, paths))):
            return 0
        return reduce(compute_value_digest, map(compute_file_digest, paths))

    def _matches_prepared_settings(self) -> bool:
        """Return whether the data settings, the seed and the trial list are those of `corpus.h5`."""
        state = self.directory.state
        last_config = parse_config(state.get("config") or "", CONFIG_FILE)
        if last_config[DataSettings] != self.config[DataSettings]:
            return False
        if last_config[GeneralSettings].seed != self.config[GeneralSettings].seed:
            return False
        digest = self._compute_trial_list_digest()
        return digest in (0, state.get("prepared", digest))

    # Planning

    def make_plan(self) -> Plan:
        """Prepare the corpus, and add the remaining nodes to the graph."""
        plan = plan_experiment(self.config, self.graph, self.prepare_corpus())
        self.directory.check_names_available(f"{name}.h5" for name in self.graph.nodes)
        cached_overrides = self.graph.copy_overrides_to_cache()
        if cached_overrides == self.config[StorageSettings].archives:
            return plan
        self.config = self.config.with_values(StorageSettings, archives=cached_overrides)
        self.graph = Graph(self.graph.cache_directory, cached_overrides)
        return self.make_plan()

    def list_result_files(self, corpus: PreparedCorpus) -> list[tuple[str, str, bool]]:
        """Add all nodes to the graph, and return each result file's stage, name and whether it is current."""
        keys = compute_result_keys(plan_experiment(self.config, self.graph, corpus), self.config)
        return [
            (stage, name, self.directory.is_published(stage, keys[stage]))
            for stage, name in RESULT_FILE_BY_STAGE.items()
        ]

    def _get_stage_nodes(self, stage: str) -> list[Node]:
        if stage == "evaluate":
            return self.graph.find_sinks(self.graph.nodes.values())
        nodes = [node for node in self.graph.nodes.values() if node.stage == stage]
        if not nodes:
            log.info("%s: this system has nothing to do here", stage)
        return nodes

    # Building

    @property
    def uses_cluster(self) -> bool:
        """Whether the passes are submitted to a cluster."""
        return self._cluster is not None

    def build(self, targets: Sequence[Node]) -> None:
        """Build those of `targets` that are missing, and their missing inputs."""
        run_tasks(self.graph.plan_jobs(targets), self.build_job, self.get_resources, self.uses_cluster)

    def get_resources(self, job: Job) -> Resources:
        """Return what `job` needs of this machine."""
        return Resources(threads=0) if self.uses_cluster else builder.resolve_resources(job)

    def build_job(self, job: Job, is_alone: bool) -> None:
        """Build the archives of `job`, whose inputs must exist, and link to them."""
        keys = {node.key for node in job}
        with self._state_lock:
            self._update_attempt({"building": sorted(self._get_building_keys() | keys)})
        completes_shards = self._requested_stage in (None, job[0].stage)
        builder.build_job(self.graph, job, self.workers, self._cluster, completes_shards, is_alone)
        if self._is_shard:
            return
        with self._state_lock:
            self._update_attempt({"building": sorted(self._get_building_keys() - keys)})
            self._link_new_archives(job)

    @cached_property
    def _cluster(self) -> builder.ClusterExecutor | None:
        settings = self.config[ClusterSettings]
        if settings.uses_slurm and not self._is_shard:
            return SlurmExecutor(settings, self.directory.path / "slurm", self.jobs)
        return None

    def _get_building_keys(self) -> set[str]:
        return set(self.directory.state["attempt"].get("building", ()))

    def _update_attempt(self, fields: CommandAttempt) -> None:
        if not self._is_shard:
            self.directory.state["attempt"].update(fields)
            self.directory.save_state()

    def _mark_cache_if_shared(self) -> None:
        cache_directory = self.graph.cache_directory
        marker = cache_directory / SHARED_CACHE_MARKER
        if (
            cache_directory.resolve() != self.directory.default_cache_directory.resolve()
            and not marker.exists()
        ):
            cache_directory.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _link_new_archives(self, job: Job) -> None:
        paths = {self.graph.get_name(node): self.graph.get_path(node) for node in job}
        has_results = self.directory.state["published"].keys() - {"config"}
        if has_results:
            # If this run fails, the existing links must still lead to what the results came from.
            paths = {
                name: path
                for name, path in paths.items()
                if not (self.directory.path / f"{name}.h5").exists()
            }
        self.directory.link_archives(paths)

    # Publishing

    def _start_run(self) -> Plan:
        if find_new_edits(self.directory):
            self.directory.withdraw_groups(RESULT_FILE_BY_STAGE)
        plan = self.make_plan()
        self.directory.state["command"] = self.command
        # A config that may still fail must not replace the one that the results came from.
        if not (self.directory.path / CONFIG_FILE).exists():
            self._publish_with_config({}, stale_groups=list(RESULT_FILE_BY_STAGE))
        return plan

    def _finish_run(self, plan: Plan, stages: Sequence[str]) -> None:
        directory = self.directory
        keys = compute_result_keys(plan, self.config)
        writers: dict[str, GroupWriter] = {}
        if "score" in stages or "evaluate" in stages:
            writers["score"] = partial(write_score_file, plan)
        if "evaluate" in stages:
            writers["evaluate"] = partial(write_evaluation, plan, self.config, directory.path.name)
        stale_groups = [
            group
            for group, key in keys.items()
            if group not in writers and not directory.is_published(group, key)
        ]
        self._publish_with_config({group: (keys[group], writers[group]) for group in writers}, stale_groups)
        paths = {name: self.graph.get_path(node) for name, node in self.graph.nodes.items()}
        directory.link_archives(paths, only=True)

    def _publish_with_config(
        self, groups: dict[str, tuple[str, GroupWriter]], stale_groups: Sequence[str]
    ) -> None:
        """Publish `groups` and the config. An equivalent config file is kept, with the user's comments."""
        directory = self.directory
        config_text = format_config(self.config)
        edits = find_retained_edits(self.config, directory)

        def write_config(output_directory: Path) -> None:
            (output_directory / CONFIG_FILE).write_text(config_text, "utf-8")

        if not (
            directory.has_config and format_config(load_config(directory.path / CONFIG_FILE)) == config_text
        ):
            groups = {"config": ("", write_config), **groups}
        directory.publish(groups, stale_groups)
        directory.state["config"] = config_text
        directory.state["edits"] = edits
        directory.state["place"] = os.path.normpath(directory.path)
        if self.corpus:
            directory.state["prepared"] = self._compute_trial_list_digest()
        directory.save_state()

    def _copy_archive(self, node: Node, destination: Path) -> None:
        source = self.graph.get_path(node)
        if destination.resolve() == source.resolve():
            return
        try:
            can_replace = not destination.exists() or Archive(destination).origin["kind"] == node.kind
        except SpkidError:
            can_replace = False
        if not can_replace:
            raise SpkidError(
                f"{destination} exists, and is not an earlier {node.kind} archive. Name another file."
            )
        copy_archive(source, destination)
