"""The dependency graph of an experiment's archives."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from spkid.engine import cache
from spkid.engine.node import Node, SharedTask, describe_differences
from spkid.errors import SpkidError, raise_if_errors, suggest_closest_match
from spkid.formats import migrations
from spkid.formats.archive import Archive
from spkid.formats.archive_index import copy_archive
from spkid.formats.digests import compute_json_key
from spkid.stage_names import STAGES

Job = tuple[Node, ...]
"""Nodes that are built together: one node, or all that share a pass."""


class Graph:
    """Named nodes, whose archives are in `cache_directory`.

    `archive_overrides` maps a node's name to the path of an existing archive that is used in its place.
    """

    def __init__(self, cache_directory: Path, archive_overrides: dict[str, str]) -> None:
        self.cache_directory = cache_directory
        self.archive_overrides = archive_overrides
        self.nodes: dict[str, Node] = {}
        """In topological order. One node can have two names."""
        self._node_by_path: dict[Path, Node] = {}
        self._override_paths: dict[Node, Path] = {}

    def _get_cache_path(self, node: Node) -> Path:
        return cache.get_archive_path(self.cache_directory, node.kind, node.key)

    def get_path(self, node: Node) -> Path:
        """Return the path of the archive of `node`, which need not exist yet."""
        return self._override_paths.get(node) or self._get_cache_path(node)

    def get_archive(self, node: Node) -> Archive:
        """Return the archive of `node`. It is opened on first use, so it need not exist yet."""
        return Archive(self.get_path(node))

    def get_work_directory(self, job: Job) -> Path:
        """Return the directory for the shards of `job` while it is unfinished."""
        key = job[0].key if len(job) == 1 else compute_json_key([node.key for node in job])
        return cache.get_work_directory(self.cache_directory, job[0].kind, key)

    def get_name(self, node: Node) -> str:
        """Return the first name that `node` was added under."""
        return next(name for name, candidate in self.nodes.items() if candidate is node)

    def get_producers(self, archives: Iterable[Archive]) -> list[Node]:
        """Return the node that builds each of `archives`."""
        return [self._node_by_path[archive.path] for archive in archives]

    def add_node(self, name: str, node: Node) -> Node:
        """Add a node under `name` and return it: an equal node added earlier, an override, or else `node`."""
        if name in self.archive_overrides:
            archive = Archive(Path(self.archive_overrides[name]))
            _check_override(node, archive)
            node = replace(node, override_key=archive.origin["key"], inputs=())
            self._override_paths[node] = archive.path
        self.nodes[name] = self._node_by_path.setdefault(self.get_path(node), node)
        return self.nodes[name]

    def add_path_alias(self, node: Node, path: Path) -> None:
        """Make `node` the producer of the archive at `path`, so that other nodes can list that as input."""
        self._node_by_path[path] = node

    def copy_overrides_to_cache(self) -> dict[str, str]:
        """Copy the overrides, which their own experiments may replace, and return the new paths by name."""
        cache_paths = {name: self._get_cache_path(self.nodes[name]) for name in self.archive_overrides}
        for name, path in cache_paths.items():
            if not path.exists():
                copy_archive(self.get_path(self.nodes[name]), path)
        return {name: str(path) for name, path in cache_paths.items()}

    def check_names(self, names: Iterable[str]) -> None:
        """Raise `SpkidError` unless each of `names` is the name of a node."""
        for name in names:
            if name not in self.nodes:
                suggestion = suggest_closest_match(name, self.nodes)
                raise SpkidError(f"This system has no archive named {name}; {suggestion}")

    def find_sinks(self, nodes: Iterable[Node]) -> list[Node]:
        """Return those of `nodes` that none of the others depends on, directly or indirectly.

        An optional node counts only if none of `nodes` is in a later stage, or if it has shards to join.
        """
        nodes = list(nodes)
        last_stage = max((node.stage for node in nodes), key=STAGES.index, default=None)
        nodes = [
            node
            for node in nodes
            if not node.is_optional or node.stage == last_stage or self.get_work_directory((node,)).exists()
        ]
        ancestors: set[Node] = set()
        stack = [parent for node in nodes for parent in self.get_producers(node.inputs)]
        while stack:
            node = stack.pop()
            if node not in ancestors:
                ancestors.add(node)
                stack += self.get_producers(node.inputs)
        return [node for node in nodes if node not in ancestors]

    def find_missing(self, targets: Iterable[Node]) -> list[Node]:
        """Return the nodes to build for `targets`, in order. A finished archive's inputs are not needed."""
        missing: set[Node] = set()
        stack = list(targets)
        while stack:
            node = stack.pop()
            if node not in missing and not self.get_path(node).exists():
                missing.add(node)
                stack += self.get_producers(node.inputs)
        return [node for node in dict.fromkeys(self._node_by_path.values()) if node in missing]

    def plan_jobs(self, targets: Iterable[Node]) -> dict[Job, set[Job]]:
        """Return the jobs to run for `targets`, in order, each with the jobs that it depends on.

        A shared pass also serves the rest of the graph, so it is the same whichever stage requests it.
        """
        targets = list(targets)
        shared_jobs: dict[str, Job] = {}
        for node in self.find_missing([*targets, *self.find_sinks(self.nodes.values())]):
            if isinstance(node.task, SharedTask):
                shared_jobs[node.task.group] = (*shared_jobs.get(node.task.group, ()), node)
        job_by_node = {
            node: shared_jobs[node.task.group] if isinstance(node.task, SharedTask) else (node,)
            for node in self.find_missing(targets)
        }
        dependencies = {}
        for job in job_by_node.values():
            parents = (parent for node in job for parent in self.get_producers(node.inputs))
            dependencies[job] = {job_by_node[parent] for parent in parents if parent in job_by_node}
        return dependencies


def _check_override(node: Node, archive: Archive) -> None:
    """Raise `SpkidError` unless `archive` has the kind and the requirements of `node`."""
    kind = archive.origin.get("kind")
    if kind != node.kind:
        raise SpkidError(f"{archive.path} holds {kind}, and {node.kind} is needed.")
    actual = archive.origin["needs"]
    expected = node.make_origin()["needs"]
    if node.row_names:
        actual = migrations.match_legacy_utterances(archive, actual, expected, *node.row_names)
    raise_if_errors(
        f"{archive.path} does not belong with this run. It was made with:",
        describe_differences(actual, expected),
    )
