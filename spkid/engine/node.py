"""A node of the graph: the inputs that determine one archive's content, and the task that builds it."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypedDict

from spkid.arrays import Array, Arrays
from spkid.core.method import Passes
from spkid.engine.scheduler import Resources
from spkid.formats.archive import Archive, ArchiveWriter
from spkid.formats.digests import compute_json_key

Lineage = dict[str, Any]
"""JSON values that determine a result: the settings of each method, by name, and the keys of other inputs.
A trained method's entry has the key of its parameters as `trained`."""


class BuildContext(Passes, Protocol):
    """What a node's build function receives: the archive to write, and executors for its passes."""

    @property
    def archive(self) -> ArchiveWriter:
        """The archive that is being built."""

    def map_blocks[T](self, function: Callable[[T], Arrays], blocks: Sequence[T]) -> Iterable[Arrays]:
        """Yield `function(block)` for each block, in order."""


@dataclass(frozen=True)
class MapTask:
    """An archive whose rows are `function(block)` for each block. It can be built in shards."""

    function: Callable[[Any], Arrays]
    make_blocks: Callable[[], Sequence[Any]]
    make_extra_arrays: Callable[[], Arrays] = dict
    """Returns the arrays that the archive holds besides those rows."""
    is_single_file: bool = False
    """Whether the archive is never an index over shards, whatever its size."""


@dataclass(frozen=True)
class SharedTask:
    """One node's `request` to a single pass that builds all the missing archives of a `group`."""

    group: str
    request: Any
    merge_requests: Callable[[list[Any]], MapTask]
    """Returns the pass for several requests. It names the columns of request N as `N:name`."""


type BuildTask = MapTask | SharedTask | Callable[[BuildContext], None]


class RowNames(NamedTuple):
    """The column that identifies an archive's rows, and a function that returns its expected values."""

    column: str
    get_names: Callable[[], Array]


class NodeOrigin(TypedDict):
    """The provenance record in every archive of the graph. The field names are part of the file format.

    The builder adds `spkid`, the version, and `seconds`, the build time.
    """

    kind: str
    stage: str
    key: str
    needs: Lineage
    """`Node.requirements`."""
    made_with: dict[str, Any]
    """`Node.build_parameters`."""


@dataclass(frozen=True, eq=False)
class Node:
    """The specification of one archive. Its `key` is a hash of everything that determines the content."""

    kind: str
    """Such as `feats` or `ubm`."""
    stage: str
    requirements: Lineage
    """What an archive must have been built with in order to override this one."""
    build_parameters: dict[str, Any]
    """Everything else that determines the content."""
    task: BuildTask
    inputs: Collection[Archive] = ()
    row_names: RowNames | None = None
    resources: Resources = Resources()
    """The most BLAS threads that it can use, and its peak memory."""
    runs_in_processes: bool = False
    """Whether its passes hold the GIL for so long that threads would not scale."""
    can_run_in_processes: Callable[[], bool] = lambda: False
    """Returns whether every worker process can afford a copy of its models. Its inputs exist by then."""
    is_optional: bool = False
    """Whether later stages compute its rows themselves, so that only its own stage builds it."""
    override_key: str = ""
    """The key of the archive that the user gave in its place, if any."""

    @cached_property
    def key(self) -> str:
        """The cache key."""
        return self.override_key or compute_json_key(self.kind, self.requirements, self.build_parameters)

    @property
    def is_shardable(self) -> bool:
        """Whether it is a single map over blocks."""
        return isinstance(self.task, MapTask | SharedTask)

    def make_origin(self) -> NodeOrigin:
        """Return the provenance record as it would be read back from JSON, so that the two compare equal."""
        origin = NodeOrigin(
            kind=self.kind,
            stage=self.stage,
            key=self.key,
            needs=self.requirements,
            made_with=self.build_parameters,
        )
        return json.loads(json.dumps(origin))


def describe_differences(actual: Any, expected: Any, path: str = "") -> list[str]:
    """Return one line per difference between two provenance values, as `features.cepstra = 20, not 30`.

    `path` is the dotted key of the values within their records.
    """
    if isinstance(actual, dict) and isinstance(expected, dict):
        return [
            line
            for key in dict.fromkeys([*actual, *expected])
            for line in describe_differences(actual.get(key), expected.get(key), f"{path}.{key}")
        ]
    path = path.lstrip(".")
    if actual == expected or path == "notes":
        return []
    if path == "utterances":
        return ["other utterances"]
    if path.endswith(".trained"):
        return [f"another {path.removesuffix('.trained')}"]
    if isinstance(actual, dict) or isinstance(expected, dict):
        return [f"{'with' if actual else 'without'} {path}"]
    return [f"{path} = {json.dumps(actual)}, not {json.dumps(expected)}"]
