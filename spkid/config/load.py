"""Loads a config from a file or by a shipped name, with the configs that it extends and `--set` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path

from spkid.config.sections import RUN_SECTIONS, get_method_choices, get_sections
from spkid.config.tree import (
    MAX_FILE_BYTES,
    ConfigEntry,
    ConfigTree,
    describe_repeated_key,
    expand_dotted_key,
    iterate_locations,
    merge_trees,
    parse_yaml,
)
from spkid.config.values import convert_section, get_key_definitions, get_mapping
from spkid.core.settings import Config, GeneralSettings
from spkid.errors import SpkidError, raise_if_errors, suggest_closest_match
from spkid.formats import migrations
from spkid.formats.text import read_text

SHIPPED_CONFIG_DIRECTORY = Path(__file__).parents[1] / "conf"
MAX_EXTENDS_DEPTH = 16
PATH_KEYS = (
    "data.corpus",
    "data.background",
    "data.adapt",
    "data.trials",
    "storage.cache",
    "storage.archives",
    "augment.noises",
    "augment.responses",
    "external.path",
)
"""A path in a file is relative to that file's directory, and one in `--set` to the working directory."""
TOP_LEVEL_ONLY_KEYS = frozenset({*RUN_SECTIONS, "systems"})


def list_shipped_configs() -> dict[str, Path]:
    """Return the path of each shipped config, by name in sorted order."""
    paths = sorted(SHIPPED_CONFIG_DIRECTORY.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path for path in paths}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load and validate the file or shipped config `source`, and apply the `KEY=VALUE` `overrides`."""
    tree = _read_tree(str(source), Path(), depth=0)
    for override in overrides:
        tree = _apply_override(tree, _resolve_tree(_parse_override(override), Path(), depth=0))
    return _convert_config(tree)


def parse_config(text: str, source: str) -> Config:
    """Parse and validate the YAML `text`. `source` names it in messages."""
    return _convert_config(_resolve_tree(_parse_tree(text, source), Path(), depth=0))


def _parse_override(override: str) -> ConfigTree:
    key, separator, text = override.partition("=")
    location = f"--set {override}"
    if not separator:
        raise SpkidError(f"{location}: write it as KEY=VALUE, such as ubm.gaussians=512.")
    # Only lists, mappings and quoted strings are YAML here, so that a path or a pattern needs no quoting.
    is_yaml = text.startswith(("[", '"', "'")) or re.fullmatch(r"\{(.*: .*)?\}", text)
    entry = parse_yaml(text, location) if is_yaml else ConfigEntry(text, location)
    return expand_dotted_key(key.strip(), entry)


def _apply_override(tree: ConfigTree, override: ConfigTree) -> ConfigTree:
    """Merge `override` into `tree`, and into each system of a fusion, which may set the same key itself."""
    tree = merge_trees(tree, override)
    systems = tree["systems"].value if "systems" in tree else None
    if not isinstance(systems, dict) or override.keys() & TOP_LEVEL_ONLY_KEYS:
        return tree
    system_overrides = {
        name: ConfigEntry(override, entry.location)
        for name, entry in systems.items()
        if isinstance(entry.value, dict)
    }
    return merge_trees(tree, {"systems": ConfigEntry(system_overrides, "")})


def _read_tree(name: str, directory: Path, depth: int) -> ConfigTree:
    """Read the file `name`, relative to `directory`, or else the shipped config of that name."""
    path = directory / Path(name).expanduser()
    if not path.is_file():
        shipped_configs = list_shipped_configs()
        stem = name.removeprefix("conf/").removesuffix(".yaml")
        if stem not in shipped_configs:
            suggestion = suggest_closest_match(stem, shipped_configs)
            raise SpkidError(f"{name} is neither a file nor a shipped config; {suggestion}")
        path = shipped_configs[stem]
    if depth > MAX_EXTENDS_DEPTH:
        raise SpkidError(
            f"{path}: configs extend each other in a cycle, or more than {MAX_EXTENDS_DEPTH} deep."
        )
    return _resolve_tree(_parse_tree(read_text(path, MAX_FILE_BYTES), str(path)), path.parent, depth)


def _parse_tree(text: str, source: str) -> ConfigTree:
    """Parse a config, and expand its dotted top-level keys."""
    errors: list[str] = []
    tree: ConfigTree = {}
    for key, entry in get_mapping(parse_yaml(text, source), "a config", errors).items():
        subtree = expand_dotted_key(key, entry)
        existing_locations = dict(iterate_locations({name: tree[name] for name in subtree if name in tree}))
        for dotted_key, location in iterate_locations(subtree):
            if dotted_key in existing_locations:
                errors.append(describe_repeated_key(dotted_key, location, existing_locations[dotted_key]))
        tree = merge_trees(tree, subtree)
    raise_if_errors("The config cannot be read:", errors)
    return tree


def _resolve_tree(tree: ConfigTree, directory: Path, depth: int) -> ConfigTree:
    """Resolve the paths and `extends` of `tree`, and of its systems, relative to `directory`."""
    if "storage" in tree and isinstance(storage := tree["storage"].value, dict):
        tree["storage"] = ConfigEntry(migrations.upgrade_storage_keys(storage), tree["storage"].location)
    tree = {key: _resolve_paths(entry, key, directory) for key, entry in tree.items()}
    if "systems" in tree and isinstance(systems := tree["systems"].value, dict):
        for name, entry in systems.items():
            if isinstance(entry.value, dict):
                systems[name] = ConfigEntry(_resolve_tree(entry.value, directory, depth + 1), entry.location)
    parent = tree.pop("extends", None)
    if parent is None:
        return tree
    if not isinstance(parent.value, str):
        raise SpkidError(f"{parent.location}: extends takes the name or the path of one config.")
    inherited = _read_tree(parent.value, directory, depth + 1)
    inherited.pop("description", None)
    return merge_trees(inherited, tree)


def _resolve_paths(entry: ConfigEntry, key: str, directory: Path, is_path: bool = False) -> ConfigEntry:
    """Make the paths in `entry` absolute. `is_path` says that its parent key holds paths."""
    value, location = entry
    is_network_file = key == "neural.model" and re.fullmatch(r"(?!hf:).*[./].*", str(value))
    is_path = is_path or key in PATH_KEYS or bool(is_network_file)
    if isinstance(value, dict):
        children = {
            name: _resolve_paths(child, f"{key}.{name}", directory, is_path) for name, child in value.items()
        }
        return ConfigEntry(children, location)
    if not is_path:
        return entry
    if value in ("", "null", "~"):
        return ConfigEntry("", location)

    def make_absolute(path: str) -> str:
        return str((directory / Path(path.replace("\\", "/")).expanduser()).absolute())

    if isinstance(value, str):
        return ConfigEntry(make_absolute(value), location)
    return ConfigEntry(list(map(make_absolute, value)), location)


def _convert_config(tree: ConfigTree) -> Config:
    """Convert a resolved tree, or raise one `SpkidError` that lists all its errors."""
    errors: list[str] = []
    systems = get_mapping(tree.pop("systems", ConfigEntry("", "")), "systems", errors)
    config = _convert_system(tree, errors)
    for name, entry in systems.items():
        system_tree = get_mapping(entry, f"systems.{name}", errors)
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            errors.append(
                f"{entry.location}: a system's name has only letters, digits, - and _, not {name!r}"
            )
        for key in system_tree.keys() & TOP_LEVEL_ONLY_KEYS:
            errors.append(
                f"{system_tree[key].location}: {key} belongs at the top level, not in systems.{name}"
            )
        if isinstance(entry.value, dict):  # null removes an inherited system.
            config.systems[name] = _convert_system(merge_trees(tree, system_tree), errors)
    raise_if_errors("The config has errors:", list(dict.fromkeys(errors)))
    return config


def _convert_system(tree: ConfigTree, errors: list[str]) -> Config:
    sections = get_sections()
    general_keys = get_key_definitions(GeneralSettings)
    general_entry = ConfigEntry({key: entry for key, entry in tree.items() if key in general_keys}, "")
    config = Config({GeneralSettings: convert_section(GeneralSettings, general_entry, "", errors)})
    for name, entry in tree.items():
        if name and name in sections:
            config.sections[sections[name]] = convert_section(sections[name], entry, name, errors)
        elif name not in general_keys:
            errors.append(f"{entry.location}: {name} is not a key; {_suggest_top_level_key(name)}")
    for key, choices in get_method_choices().items():
        section_name, _, field = key.rpartition(".")
        method_name = getattr(config[sections[section_name]], field)
        if method_name not in choices:
            errors.append(
                f"{tree[section_name or field].location}: {key} cannot be {method_name!r}; "
                f"{suggest_closest_match(method_name, choices)} (or is its plug-in missing?)"
            )
    for key, location in iterate_locations(tree):
        if _is_set_by_user(config, key, location):
            config.user_keys[key] = location
    return config


def _suggest_top_level_key(name: str) -> str:
    """Suggest the sections that have a key `name`, or else the closest top-level key."""
    sections = get_sections()
    dotted_keys = [
        f"{section_name}.{name}"
        for section_name, section in sections.items()
        if name in get_key_definitions(section)
    ]
    if dotted_keys:
        return f"did you mean {' or '.join(dotted_keys)}?"
    top_level_keys = [*filter(None, sections), *get_key_definitions(GeneralSettings), "extends", "systems"]
    return suggest_closest_match(name, top_level_keys)


def _is_set_by_user(config: Config, key: str, location: str) -> bool:
    """Return whether the user set `key`. A default in a file does not count: a dump has every key."""
    if location.startswith("--set"):
        return True
    if location.startswith(str(SHIPPED_CONFIG_DIRECTORY)):
        return False
    head, _, tail = key.partition(".")
    section = get_sections().get(head, GeneralSettings) if tail else GeneralSettings
    field = (tail or head).partition(".")[0]
    return getattr(config[section], field, None) != getattr(section(), field, None)
