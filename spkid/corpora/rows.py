"""The rows that the reader of every layout produces."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from spkid.errors import MAX_LISTED_ITEMS, SpkidError, format_error_list

MAX_PROBLEM_COUNT = 10_000


class CorpusRow(msgspec.Struct, gc=False):
    """One utterance. An empty string is an unknown value."""

    utterance: str
    """Its unique name."""
    path: str
    """The audio file's absolute path or, if `command`, a shell command that writes the audio."""
    speaker: str
    session: str = ""
    sex: str = ""
    role: str = ""
    text: str = ""
    start: float = 0.0
    end: float = -1.0
    """The segment's times in seconds. -1 is the end of the file."""
    channel: int = -1
    """Counted from 0. -1 is the downmix of all channels."""
    command: bool = False
    feats: str = ""
    """Its entry in a Kaldi feats.scp."""
    model: str = ""
    """The model that it enrolls, if that is not named after the speaker."""
    name: str = ""
    """The corpus's name for a test whose `utterance` is another spelling, from a trial list."""
    digest: int = 0
    """Identifies the content of its files, and its segment of them."""
    extra: dict[str, str] | None = None
    """The values of a manifest's other columns, by header."""
    list_path: str = ""
    line_number: int = 0

    @property
    def origin(self) -> str:
        """Where the user can find this row: its line in a list, or else its file."""
        return f"{self.list_path}, line {self.line_number}" if self.line_number else self.path

    @property
    def is_segment(self) -> bool:
        """Whether it has a start or an end, and so may be less than its whole file."""
        return bool(self.start) or self.end >= 0


class ProblemList(list[str]):
    """Stops the reader that appends to it at `MAX_PROBLEM_COUNT` problems, to bound time and memory."""

    def append(self, problem: str) -> None:
        """Append `problem`, or raise `SpkidError` with the first problems if the list is full."""
        if len(self) >= MAX_PROBLEM_COUNT:
            heading = (
                f"Stopped reading the corpus at the limit of {MAX_PROBLEM_COUNT:,} errors. The first are:"
            )
            raise SpkidError(format_error_list(heading, self[:MAX_LISTED_ITEMS]))
        super().append(problem)


@dataclass
class CorpusListing:
    """A corpus during loading. `problems` are error messages; `Corpus` describes the other messages."""

    rows: list[CorpusRow] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ignored_file_notes: list[str] = field(default_factory=list)
    trial_list_path: str = ""
    """The trial list that is distributed with the corpus."""
    speaker_metadata: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each speaker, the cells by header of a table that is distributed with the corpus."""

    def __post_init__(self) -> None:
        self.problems = ProblemList(self.problems)

    def add_line_problem(self, path: str, line_number: int, problem: object) -> None:
        """Record a `problem`, a message or an exception, in one line of the list at `path`."""
        self.problems.append(f"{path}, line {line_number}: {problem}")


def group_corpus_rows(
    rows: Iterable[CorpusRow], get_key: Callable[[CorpusRow], str]
) -> dict[str, list[CorpusRow]]:
    """Return the rows of each key, in their original order."""
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return dict(groups)


def abbreviate_names(names: list[str], max_names: int = 3) -> str:
    """Join the first `max_names` names with commas, and count the rest, for a message."""
    listed = ", ".join(names[:max_names])
    return f"{listed} and {len(names) - max_names:,} more" if len(names) > max_names else listed
