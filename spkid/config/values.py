"""Converts the strings of a config tree to the types of their keys.

msgspec converts and checks numbers and booleans. This module adds the spellings that msgspec does not
accept, such as `08`, `yes` and `up to 256`, and the messages.
"""

import math
import re
from functools import cache, reduce
from operator import or_
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from spkid.config.tree import ConfigEntry, ConfigTree
from spkid.core.settings import UP_TO_PREFIX, Section, Size
from spkid.errors import suggest_closest_match

NULL_WORDS = ("", "null", "~", "none")
BOOLEAN_SYNONYMS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
NONE_CHOICE_SYNONYMS = ("null", "~", "no", "off", "false")
BOUND_PHRASES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}

Bounds = dict[str, Any]
"""The `ge`, `gt`, `le` and `lt` arguments of `msgspec.Meta`."""


class KeyDefinition(NamedTuple):
    """The annotation of one key of a section."""

    value_type: Any
    description: str
    bounds: Bounds


@cache
def get_key_definitions(section: type[Section]) -> dict[str, KeyDefinition]:
    """Return the definitions of the keys of `section`, by name."""
    definitions = {}
    for field in msgspec.structs.fields(section):
        value_type, meta = get_args(field.type)
        definitions[field.name] = KeyDefinition(value_type, meta.description, meta.extra or {})
    return definitions


def describe_bounds(bounds: Bounds) -> str:
    """Return `bounds` as text, such as `at least 1 and at most 20`."""
    return " and ".join(f"{BOUND_PHRASES[name]} {limit}" for name, limit in bounds.items())


def convert_section[S: Section](section: type[S], entry: ConfigEntry, name: str, errors: list[str]) -> S:
    """Convert `entry` to a `section`, whose dotted key is `name`.

    An invalid value appends a message to `errors`, and its key keeps the default.
    """
    definitions = get_key_definitions(section)
    values = {}
    for key, item in get_mapping(entry, name, errors).items():
        dotted_key = f"{name}.{key}" if name else key
        if key not in definitions:
            suggestion = suggest_closest_match(key, definitions)
            errors.append(f"{item.location}: {dotted_key} is not a key; {suggestion}")
            continue
        value_type, _, bounds = definitions[key]
        try:
            values[key] = _convert_entry(value_type, bounds, item, dotted_key, errors)
        except ValueError as error:
            errors.append(f"{item.location}: {dotted_key} {error}")
    try:
        return section(**values)
    except ValueError as error:
        errors.append(f"{entry.location}: in {name}, {error}")
        return section()


def get_mapping(entry: ConfigEntry, name: str, errors: list[str]) -> ConfigTree:
    """Return the keys of `entry`. Null has none; any other value appends a message to `errors`."""
    if isinstance(entry.value, dict):
        return entry.value
    if entry.value not in NULL_WORDS:
        errors.append(f"{entry.location}: {name} takes `key: value` lines, not {entry.value!r}")
    return {}


def _convert_entry(value_type: Any, bounds: Bounds, entry: ConfigEntry, name: str, errors: list[str]) -> Any:
    if isinstance(value_type, type) and issubclass(value_type, Section):
        return convert_section(value_type, entry, name, errors)
    if get_origin(value_type) is dict:
        _, item_type = get_args(value_type)
        return {
            key: _convert_entry(item_type, {}, item, f"{name}.{key}", errors)
            for key, item in get_mapping(entry, name, errors).items()
        }
    value = entry.value
    if get_origin(value_type) is Union and get_origin(get_args(value_type)[-1]) is tuple:  # T | tuple[T, ...]
        value_type, tuple_type = get_args(value_type)
        if isinstance(value, list) and len(value) > 1:
            value_type = tuple_type
        elif isinstance(value, list):
            value = "".join(value)
    if get_origin(value_type) is tuple and not isinstance(value, dict):
        if isinstance(value, str):
            value = [] if value.lower() in NULL_WORDS else [value]
        return tuple(_convert_scalar(get_args(value_type)[0], bounds, text) for text in value)
    if not isinstance(value, str):
        raise ValueError("takes a plain value")
    return _convert_scalar(value_type, bounds, value)


def _convert_scalar(value_type: Any, bounds: Bounds, text: str) -> Any:
    word = text.strip().lower()
    if value_type is str:
        return text
    if value_type == Size:
        size = _convert_number(int, bounds, re.sub(r"^up\s*to\s*", "", word))
        return f"{UP_TO_PREFIX}{size}" if word.startswith("up") else size
    if get_origin(value_type) is Union:
        non_null_type = reduce(or_, (member for member in get_args(value_type) if member is not NoneType))
        return None if word in NULL_WORDS else _convert_scalar(non_null_type, bounds, text)
    if get_origin(value_type) is Literal:
        choices = get_args(value_type)
        if "none" in choices and word in NONE_CHOICE_SYNONYMS:
            return "none"
        if word not in choices:
            raise ValueError(f"cannot be {text!r}; {suggest_closest_match(word, choices)}")
        return word
    if value_type is bool:
        return _convert_or_raise(BOOLEAN_SYNONYMS.get(word, word), bool, f"takes true or false, not {text!r}")
    return _convert_number(value_type, bounds, word)


def _convert_number(number_type: Any, bounds: Bounds, word: str) -> float:
    advice = "; write numbers with a point for decimals and no commas" if "," in word else ""
    type_message = f"takes {'a whole number' if number_type is int else 'a number'}, not {word!r}{advice}"
    try:
        number = float(word)  # msgspec parses only JSON's numbers, which exclude `08` and `.5`.
    except ValueError:
        raise ValueError(type_message) from None
    if not math.isfinite(number):
        raise ValueError(type_message)
    number = _convert_or_raise(number, number_type, type_message)
    for name, limit in bounds.items():
        bound = {name: limit}
        bounded_type = Annotated[number_type, msgspec.Meta(**bound)]
        _convert_or_raise(number, bounded_type, f"must be {describe_bounds(bound)}, not {word}")
    return number


def _convert_or_raise(value: Any, value_type: Any, message: str) -> Any:
    try:
        return msgspec.convert(value, value_type, strict=False)
    except msgspec.ValidationError:
        raise ValueError(message) from None
