"""Formats configs as YAML, and the config reference as Markdown, from the same key definitions."""

import json
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml

from spkid.config.sections import RUN_SECTIONS, get_method_choices, get_sections, list_system_sections
from spkid.config.values import KeyDefinition, describe_bounds, get_key_definitions
from spkid.core.settings import Config, GeneralSettings, Section


def format_config(config: Config, explain: bool = False) -> str:
    """Return the full config as YAML. With `explain`, each key has its help text as a comment."""
    lines = _format_sections(config, explain)
    if config.systems:
        if explain:
            lines += ["", "# The systems to fuse, each as its changes to the keys above."]
        lines.append("systems:")
    for name, system_config in config.systems.items():
        override_lines = _format_sections(system_config, explain=False, base=config)
        lines.append(f"  {_format_value(name)}:{'' if override_lines else ' {}'}")
        lines += [f"    {line}" for line in override_lines]
    return "\n".join(lines) + "\n"


def format_config_reference() -> str:
    """Return the page docs/config-reference.md."""
    lines = ["# Config reference", "", "`spkid config --reference` writes this page."]
    for section_name, section in get_sections().items():
        title = f"`{section_name}`" if section_name else "Top level"
        lines += ["", f"## {title}", "", str(section.__doc__), ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for key, definition in get_key_definitions(section).items():
            help_text = _format_help(_join_key(section_name, key), definition).replace("|", "\\|")
            lines.append(f"| `{key}` | `{_format_value(getattr(section(), key))}` | {help_text} |")
    return "\n".join(lines) + "\n"


def flatten_config(config: Config) -> dict[str, str]:
    """Return every dotted key, with its value in the form that `--set` takes.

    In a fusion, the methods' keys appear only under `systems.NAME`.
    """
    top_level_names = ["", *RUN_SECTIONS] if config.systems else list(get_sections())
    system_names = [name for name in get_sections() if name not in RUN_SECTIONS]
    values = _flatten_sections(config, top_level_names, prefix="")
    for name, system_config in config.systems.items():
        values |= _flatten_sections(system_config, system_names, prefix=f"systems.{name}.")
    return values


def _flatten_sections(config: Config, section_names: Iterable[str], prefix: str) -> dict[str, str]:
    return {
        prefix + _join_key(name, key): json.dumps(value, ensure_ascii=False)
        for name in section_names
        for key, value in msgspec.to_builtins(config[get_sections()[name]]).items()
    }


def _join_key(section_name: str, key: str) -> str:
    return f"{section_name}.{key}" if section_name else key


def _format_value(value: Any) -> str:
    """Return `value` as one line of YAML, quoted as it would be inside a list."""
    value = msgspec.to_builtins(value)
    # Unless it is escaped, YAML reads U+0085 as a line break, and folds that into a space.
    allow_unicode = "\x85" not in json.dumps(value, ensure_ascii=False)
    line = yaml.safe_dump([value], default_flow_style=True, width=1 << 20, allow_unicode=allow_unicode)
    return line.strip()[1:-1]


def _format_help(dotted_key: str, definition: KeyDefinition) -> str:
    is_literal = get_origin(definition.value_type) is Literal
    choices = get_args(definition.value_type) if is_literal else get_method_choices().get(dotted_key)
    sentences = [definition.description]
    if choices:
        sentences.append(f"One of {', '.join(choices)}.")
    if definition.bounds.keys() == {"ge", "le"}:
        sentences.append("Range [{ge}, {le}].".format(**definition.bounds))
    elif definition.bounds:
        sentences.append(f"{describe_bounds(definition.bounds).capitalize()}.")
    return " ".join(sentences)


def _list_printed_sections(config: Config) -> list[type[Section]]:
    """Return the sections that the run reads, in processing order, and any other with a non-default value."""
    modified = [section for section, settings in config.sections.items() if settings != section()]
    sections: list[type[Section]] = [GeneralSettings, RUN_SECTIONS["data"]]
    sections += [*list_system_sections(config), *modified, *RUN_SECTIONS.values()]
    return [section for section in dict.fromkeys(sections) if section in get_sections().values()]


def _format_sections(config: Config, explain: bool, base: Config | None = None) -> list[str]:
    """Return YAML lines. For a system of the fusion `base`, only its own keys that differ are included."""
    name_by_section = {section: name for name, section in get_sections().items()}
    lines = []
    for section in _list_printed_sections(config):
        if base is not None and section in RUN_SECTIONS.values():
            continue
        section_name = name_by_section[section]
        key_lines = []
        for key, definition in get_key_definitions(section).items():
            value = getattr(config[section], key)
            if base is None or value != getattr(base[section], key):
                if explain:
                    key_lines.append(f"# {_format_help(_join_key(section_name, key), definition)}")
                key_lines.append(f"{key}: {_format_value(value)}")
        if not section_name:
            lines += key_lines
        elif key_lines:
            if explain:
                lines += ["", f"# {section.__doc__}"]
            lines += [f"{section_name}:", *(f"  {line}" for line in key_lines)]
    return lines
