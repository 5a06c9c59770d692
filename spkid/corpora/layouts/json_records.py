"""The parsing that NeMo's and Lhotse's manifests share: JSON records, audio paths and speakers."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from spkid.corpora.field_values import UNLABELED_SPEAKER
from spkid.corpora.layouts.manifest import resolve_manifest_path
from spkid.corpora.rows import CorpusListing
from spkid.errors import SpkidError
from spkid.formats.kaldi.tables import resolve_kaldi_path
from spkid.formats.table import LINE_PATTERN, MAX_LINE_LENGTH, MAX_TABLE_BYTES
from spkid.formats.text import read_text

LIST_START = re.compile(r"\s*+\[\s*")
LIST_END = re.compile(r"\]\s*+\Z")
LIST_SEPARATOR = re.compile(r"\s*+(?:,\s*|(?=\]\s*+\Z))")

JsonRecords = Iterable[tuple[int, Any]]
"""Each decoded record, after its line number."""


def read_json_records(path: str) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the value of each line or, as in Lhotse's `.json`, of each list element."""
    text = read_text(path, MAX_TABLE_BYTES)
    list_start = LIST_START.match(text)
    encoded_records = _split_list(text, list_start.end(), path) if list_start else _split_lines(text)
    for line_number, encoded_record in encoded_records:
        if len(encoded_record) > MAX_LINE_LENGTH:
            raise SpkidError(
                f"{path}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters."
            )
        try:
            yield line_number, msgspec.json.decode(encoded_record)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _create_syntax_error(path, line_number, error) from None


def convert_records[T](
    path: str, records: JsonRecords, record_type: type[T], listing: CorpusListing
) -> Iterator[tuple[int, T]]:
    """Yield each of the `records` of `path` as a `record_type`. An invalid one is reported in `listing`."""
    for line_number, record in records:
        try:
            yield line_number, msgspec.convert(record, record_type, strict=False)
        except msgspec.ValidationError as error:
            is_mixed_cut = isinstance(record, dict) and "tracks" in record
            problem = "a mixed or padded cut is not one recording" if is_mixed_cut else error
            listing.add_line_problem(path, line_number, problem)


def resolve_audio_path(path: str, manifest_path: str) -> str:
    """Make `path` absolute. It may be relative to the manifest or to the recipe's directory."""
    directory = os.path.dirname(manifest_path)
    manifest_relative_path = resolve_manifest_path(path, directory)
    if os.path.exists(manifest_relative_path):
        return manifest_relative_path
    recipe_relative_path = resolve_kaldi_path(path, directory)
    return recipe_relative_path if os.path.exists(recipe_relative_path) else manifest_relative_path


def parse_speaker(values: Iterable[str | int | None], key: str, is_required: bool) -> str:
    """Return the first of the `values` that is not None, as text. `key` names it in the error if none is."""
    speaker = next((str(value).strip() for value in values if value is not None), "")
    if not speaker and is_required:
        raise ValueError(f"it has no {key}")
    return speaker or UNLABELED_SPEAKER


def _split_lines(text: str) -> Iterator[tuple[int, str]]:
    for line_number, match in enumerate(LINE_PATTERN.finditer(text), 1):
        if line := match[0].strip():
            yield line_number, line


def _split_list(text: str, offset: int, path: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each element of the list whose first element is at `offset`."""
    decoder = json.JSONDecoder()
    line_number = 1 + text.count("\n", 0, offset)
    while not LIST_END.match(text, offset):
        try:
            end = offset + decoder.raw_decode(text[offset : offset + MAX_LINE_LENGTH])[1]
            separator = LIST_SEPARATOR.match(text, end)
            if not separator:
                raise ValueError("expected ',' or a final ']' after this element")
        except (ValueError, RecursionError) as error:
            raise _create_syntax_error(path, line_number, error) from None
        yield line_number, text[offset:end]
        line_number += text.count("\n", offset, separator.end())
        offset = separator.end()


def _create_syntax_error(path: str, line_number: int, error: Exception) -> SpkidError:
    cause = (
        "the JSON is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    )
    return SpkidError(
        f"{path}, line {line_number}: {cause}. Each line or list element must be one whole JSON object of "
        f"at most {MAX_LINE_LENGTH:,} characters, as NeMo and Lhotse write them."
    )
