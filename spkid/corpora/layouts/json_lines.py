"""JSON manifests. The keys of a file's first record distinguish Lhotse's from NeMo's."""

import os
import re
from itertools import chain, islice

from spkid.corpora.field_values import DEVELOPMENT_SPLITS, ROLE_BY_ALIAS
from spkid.corpora.layouts import lhotse, nemo
from spkid.corpora.layouts.json_records import read_json_records
from spkid.corpora.layouts.manifest import MANIFEST_FILE_NAMES, assign_roles_from_splits
from spkid.corpora.rows import CorpusListing
from spkid.corpora.source import CorpusSource

JSON_FILE_PATTERN = re.compile(r".*\.jsonl?(\.gz)?", re.I)
SPLIT_NAMES = {*ROLE_BY_ALIAS, *DEVELOPMENT_SPLITS}


def matches_layout(source: CorpusSource) -> bool:
    """Return whether `source` is a JSON file, or a directory with Lhotse's manifests and no table."""
    if os.path.isdir(source.path):
        return bool(_list_lhotse_manifests(source))
    return bool(JSON_FILE_PATTERN.fullmatch(source.path))


def read_listing(source: CorpusSource) -> CorpusListing:
    """Read one manifest, or all those of a directory. Their file names then give the rows' splits."""
    listing = CorpusListing()
    paths = _list_lhotse_manifests(source) if os.path.isdir(source.path) else [source.path]
    has_splits = len(paths) > 1
    for path in paths:
        first_row_index = len(listing.rows)
        _read_manifest(path, source, listing)
        if has_splits:
            split = next((word for word in reversed(_split_file_name(path)) if word in SPLIT_NAMES), "")
            for row in listing.rows[first_row_index:]:
                row.extra = {"split": split}
    if has_splits and source.needs_roles:
        assign_roles_from_splits(listing, source.path)
    return listing


def _split_file_name(path: str) -> list[str]:
    return re.findall("[a-z]+", os.path.basename(path).lower())


def _list_lhotse_manifests(source: CorpusSource) -> list[str]:
    """Return the directory's supervision manifests or, failing those, its cut manifests."""
    file_names = sorted(os.listdir(source.path))
    if any(name in MANIFEST_FILE_NAMES for name in file_names):
        return []
    json_names = [
        name for name in file_names if JSON_FILE_PATTERN.fullmatch(name) and not name.startswith(".")
    ]
    supervision_names = [name for name in json_names if "supervisions" in _split_file_name(name)]
    cut_names = [name for name in json_names if "cuts" in _split_file_name(name)]
    return list(map(source.get_absolute_path, supervision_names or cut_names))


def _read_manifest(path: str, source: CorpusSource, listing: CorpusListing) -> None:
    remaining_records = read_json_records(path)
    head = list(islice(remaining_records, 1))
    first_record = head[0][1] if head else None
    keys = first_record.keys() if isinstance(first_record, dict) else ()
    records = chain(head, remaining_records)
    if "sources" in keys and source.needs_speakers:
        _read_manifest(lhotse.find_paired_manifest(path, "recordings", "supervisions"), source, listing)
    elif "sources" in keys:
        lhotse.read_recordings(path, records, source, listing)
    elif "recording_id" in keys:
        lhotse.read_supervisions(path, records, source, listing)
    elif "supervisions" in keys or "tracks" in keys:
        lhotse.read_cuts(path, records, source, listing)
    else:
        nemo.read_entries(path, records, source, listing)
