"""Files whose names have the labels, in a `data.pattern` such as {text}_{speaker}_{take}.wav."""

import re

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import parse_role, parse_sex
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.errors import SpkidError

MAX_FIELDS = 12
FIELD_PATTERN = re.compile(r"\{([A-Za-z]\w*)\}|\*", re.ASCII)
"""A named field, or a wildcard."""


def matches_layout(source: CorpusSource) -> bool:
    """Return whether `data.pattern` is set."""
    return bool(source.settings.pattern)


def read_listing(source: CorpusSource) -> CorpusListing:
    """List the files whose paths end in `data.pattern`. Fields that are not columns become extra labels."""
    expression = _compile_pattern(source.settings.pattern)
    depth = source.settings.pattern.replace("\\", "/").count("/") + 1
    rows = []
    problems = []
    for file in source.audio_files:
        match = expression.fullmatch(strip_audio_extension("/".join(file.split("/")[-depth:])))
        if not match:
            continue
        fields = match.groupdict()
        row = CorpusRow(
            utterance=strip_audio_extension(file),
            path=source.get_absolute_path(file),
            speaker=fields.pop("speaker"),
            session=fields.pop("session", ""),
            text=fields.pop("text", ""),
        )
        try:
            row.sex = parse_sex(fields.pop("sex", ""))
            row.role = parse_role(fields.pop("role", ""))
        except ValueError as error:
            problems.append(f"{row.path}: {error}")
        row.extra = fields
        rows.append(row)
    listing = source.create_listing(rows)
    listing.problems += problems
    return listing


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern`. A field ends at the first match of the text after it; the last takes the rest."""
    parts = FIELD_PATTERN.split(strip_audio_extension(pattern.replace("\\", "/")).removesuffix(".*"))
    literals = parts[::2]
    fields = [name.lower() if name else None for name in parts[1::2]]  # None is a wildcard.
    names = [name for name in fields if name]
    has_valid_names = "speaker" in names and len(set(names)) == len(names)
    has_separators = all(literals[1:-1])
    if not (has_valid_names and has_separators and len(fields) <= MAX_FIELDS):
        raise SpkidError(
            f"data.pattern is '{pattern}'. It needs {{speaker}}, and may have up to {MAX_FIELDS} different "
            "fields with some text between them, as in '{text}_{speaker}_{take}.wav'."
        )
    *leading_terms, last_term = [
        (f"(?P<{name}>[^/]+?)" if name else "[^/]*?") + re.escape(literal)
        for name, literal in zip(fields, literals[1:])
    ]
    # Atomic groups prevent exponential backtracking on a name that does not match.
    atomic_terms = "".join(f"(?>{term})" for term in leading_terms)
    return re.compile(re.escape(literals[0]) + atomic_terms + last_term, re.I)
