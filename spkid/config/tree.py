"""YAML as a tree of strings with their locations. `values.py` converts each string by the type of its key."""

from collections.abc import Iterator
from typing import NamedTuple

import yaml

from spkid.errors import SpkidError, raise_if_errors

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 20_000
"""Counted with the aliases expanded."""
MAX_DEPTH = 12
MERGE_TAG = "tag:yaml.org,2002:merge"


class ConfigEntry(NamedTuple):
    """A value, and the location of its key: a file and line, or a `--set` option."""

    value: str | list[str] | ConfigTree
    location: str


ConfigTree = dict[str, ConfigEntry]


def parse_yaml(text: str, source: str) -> ConfigEntry:
    """Parse `text`, with aliases and merge keys expanded. `source` names it in messages.

    Raises `SpkidError` for invalid YAML, a repeated key, or a document that exceeds the limits.
    """
    parser = _TreeParser(source, has_line_numbers="\n" in text)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return ConfigEntry("", source)
        # PyYAML expands merge keys in place and without limit, so the document is validated first.
        parser.validate_node(root, source, depth=0)
        raise_if_errors("The config cannot be read:", parser.errors)
        return parser.convert_node(root, source)
    except RecursionError:
        raise parser.make_limit_error() from None
    except yaml.YAMLError as error:
        location = parser.format_location(getattr(error, "problem_mark", None))
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        advice = " Indent with spaces, not tabs." if "\\t" in cause else ""
        raise SpkidError(f"{location} is not valid YAML: {cause}.{advice}") from None


class _TreeParser:
    """Validates and converts the nodes of one YAML document."""

    def __init__(self, source: str, has_line_numbers: bool) -> None:
        self.errors: list[str] = []
        self._source = source
        self._has_line_numbers = has_line_numbers
        self._value_count = 0

    def format_location(self, mark: yaml.Mark | None) -> str:
        return f"{self._source}, line {mark.line + 1}" if mark and self._has_line_numbers else self._source

    def make_limit_error(self) -> SpkidError:
        return SpkidError(
            f"{self._source} is past the limits of {MAX_VALUES:,} values and {MAX_DEPTH} levels."
        )

    def validate_node(self, node: yaml.Node, location: str, depth: int) -> None:
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise self.make_limit_error()
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.validate_node(item, location, depth + 1)
            if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
                self.errors.append(f"{location}: a list can hold only plain values")
        elif isinstance(node, yaml.MappingNode):
            self._validate_mapping(node, depth)

    def _validate_mapping(self, node: yaml.MappingNode, depth: int) -> None:
        location_by_key: dict[str, str] = {}
        for key, value in node.value:
            location = self.format_location(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                self.errors.append(f"{location}: a key must be a plain word")
            elif key.tag == MERGE_TAG:
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self.validate_node(parent, location, depth + 1)
            elif key.value in location_by_key:
                self.errors.append(describe_repeated_key(key.value, location, location_by_key[key.value]))
            else:
                location_by_key[key.value] = location
                self.validate_node(value, location, depth + 1)

    def convert_node(self, node: yaml.Node, location: str) -> ConfigEntry:
        if isinstance(node, yaml.SequenceNode):
            return ConfigEntry([item.value for item in node.value], location)
        if not isinstance(node, yaml.MappingNode):
            return ConfigEntry(node.value, location)
        yaml.constructor.SafeConstructor().flatten_mapping(node)
        entries = {
            key.value: self.convert_node(value, self.format_location(key.start_mark))
            for key, value in node.value
        }
        return ConfigEntry(entries, location)


def describe_repeated_key(key: str, location: str, first_location: str) -> str:
    """Return the error message for a `key` that is set twice."""
    return f"{location}: {key} was already given ({first_location}); keep one"


def expand_dotted_key(key: str, entry: ConfigEntry) -> ConfigTree:
    """Return the nested tree for `a.b.c: value`."""
    if key.count(".") >= MAX_DEPTH:
        raise SpkidError(f"{entry.location[:200]}: the key is past the limit of {MAX_DEPTH} levels.")
    head, _, tail = key.partition(".")
    return {head: ConfigEntry(expand_dotted_key(tail, entry), entry.location) if tail else entry}


def iterate_locations(tree: ConfigTree, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the location of each leaf of `tree`."""
    for key, entry in tree.items():
        if isinstance(entry.value, dict):
            yield from iterate_locations(entry.value, f"{prefix}{key}.")
        else:
            yield prefix + key, entry.location


def merge_trees(base: ConfigTree, overrides: ConfigTree) -> ConfigTree:
    """Return `base`, updated recursively with `overrides`."""
    result = dict(base)
    for key, entry in overrides.items():
        base_value = result[key].value if key in result else None
        if isinstance(base_value, dict) and isinstance(entry.value, dict):
            result[key] = ConfigEntry(merge_trees(base_value, entry.value), entry.location)
        elif isinstance(base_value, dict) and entry.value == "":
            continue  # A section heading whose keys are all commented out.
        else:
            result[key] = entry
    return result
