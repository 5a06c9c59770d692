"""One directory for each speaker: [role/]speaker/[session/]file, or speaker/role/[session/]file."""

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import ROLE_BY_ALIAS, UNLABELED_ROLES, UNLABELED_SPEAKER
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource


def matches_layout(source: CorpusSource) -> bool:
    """Return whether any audio file is in a subdirectory."""
    return any("/" in file for file in source.audio_files)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the files, with the role, the speaker and the session that their directories name."""
    parents_by_file = {file: file.split("/")[:-1] for file in source.audio_files if "/" in file}
    while _has_common_root(list(parents_by_file.values())):  # An extracted archive often adds one.
        parents_by_file = {file: parents[1:] for file, parents in parents_by_file.items()}
    starts_with_role = all(parents[0].lower() in ROLE_BY_ALIAS for parents in parents_by_file.values())
    rows = []
    problems = []
    for file, parents in parents_by_file.items():
        path = source.get_absolute_path(file)
        role = ROLE_BY_ALIAS[parents.pop(0).lower()] if starts_with_role else ""
        if not parents and role not in UNLABELED_ROLES:
            problems.append(f"{path}: not in a speaker's directory; move it, or set data.pattern")
            continue
        speaker, *subdirectories = parents or [UNLABELED_SPEAKER]
        if subdirectories and not starts_with_role and subdirectories[0].lower() in ROLE_BY_ALIAS:
            role = ROLE_BY_ALIAS[subdirectories.pop(0).lower()]
        rows.append(
            CorpusRow(strip_audio_extension(file), path, speaker, "/".join(subdirectories), role=role)
        )
    listing = source.create_listing(rows)
    listing.problems += problems
    return listing


def _has_common_root(parent_lists: list[list[str]]) -> bool:
    """Return whether all the files are in subdirectories of one directory."""
    return len({parents[0] for parents in parent_lists}) == 1 and all(
        len(parents) > 1 for parents in parent_lists
    )
