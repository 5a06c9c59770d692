"""A corpus in the form that experiments use."""

from dataclasses import dataclass, field

from spkid.arrays import Arrays
from spkid.formats.trials.pairs import Trials

ROLES = ("background", "adapt", "enrol", "test", "unknown")


@dataclass(frozen=True)
class Corpus:
    """The utterances with their roles, the trial list if there is one, and messages for the user."""

    columns: Arrays
    """One row for each utterance and role, sorted by role, model and utterance. `CorpusRow` describes them.

    A text column cannot hold a file name that is not UTF-8, so such bytes are escaped by `escape_bytes`.
    """
    trials: Trials | None = None
    """Its models are values of the column `model`, and its tests are the utterances of `test` rows."""
    notes: list[str] = field(default_factory=list)
    """How the corpus was read and split. Their text is part of the corpus archive's cache key."""
    warnings: list[str] = field(default_factory=list)
    """The reasons why the metrics may be optimistic or incomplete."""
    left_out: list[str] = field(default_factory=list)
    """Each utterance that `skip_bad` removed, with the reason."""
    ignored_file_notes: list[str] = field(default_factory=list)
    """Counts of the files that are not audio. No archive depends on them."""
    trial_lists: dict[str, Trials] = field(default_factory=dict)
    """If there are several lists: each as it was read, by name. `trials` is their union."""
