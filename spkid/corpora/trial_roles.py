"""Assignment of roles from a trial list."""

from operator import attrgetter

from msgspec.structs import replace

from spkid.audio.directories import strip_audio_extension
from spkid.corpora.field_values import TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow, group_corpus_rows
from spkid.formats.names import escape_bytes, normalize_unicode
from spkid.formats.trials.pairs import Trials

CHANNEL_BY_SIDE_SUFFIX = {"-a": 0, "-b": 1}
"""How a NIST list names the two sides of a telephone call."""
MISSING_BACKGROUND_MESSAGE = (
    "a trial list needs background speakers, so that nothing is trained on its tests; name another corpus in "
    "data.background, or train nothing: vector=neural or external, scorer=cosine, "
    "projection.learn_from=none, norm.method=none and calibration.enabled=false"
)


class _UtteranceIndex:
    """Resolves a name in a trial list to a row, by the utterance's name or by the end of its path."""

    def __init__(self, rows: list[CorpusRow]) -> None:
        self.rows = rows
        self._row_by_name = {row.utterance: row for row in rows}
        self._rows_by_path_suffix: dict[int, dict[str, list[CorpusRow]]] = {}  # By number of components.

    def find_row(self, name: str) -> CorpusRow | None:
        """Return the row that `name` refers to, or None unless there is exactly one."""
        rows = self._find_candidates(name)
        channel = CHANNEL_BY_SIDE_SUFFIX.get(name[-2:])
        if not rows and channel is not None:
            call_rows = self._find_candidates(name[:-2])
            rows = [row for row in call_rows if row.channel == channel]
            rows = rows or [replace(row, channel=channel, name=name) for row in call_rows if row.channel < 0]
        return rows[0] if len(rows) == 1 else None

    def _find_candidates(self, name: str) -> list[CorpusRow]:
        path = strip_audio_extension(name.removeprefix("./"))
        if row := self._row_by_name.get(name) or self._row_by_name.get(path):
            return [row]
        depth = path.count("/") + 1
        if depth not in self._rows_by_path_suffix:
            self._rows_by_path_suffix[depth] = group_corpus_rows(
                self.rows, lambda row: _get_path_suffix(row.path, depth)
            )
        return self._rows_by_path_suffix[depth].get(path, [])


def _get_path_suffix(path: str, depth: int) -> str:
    """Return the last `depth` components of `path`, without its extension, as a trial list writes them."""
    components = normalize_unicode(strip_audio_extension(path)).split("/")
    return escape_bytes("/".join(components[-depth:]))


def assign_roles_from_trials(
    listing: CorpusListing, trials: Trials, path: str, requires_background: bool, can_skip_training: bool
) -> None:
    """Keep only the rows of `trials`, the background and `adapt`. `path` names the trials in messages.

    `requires_background` is whether this corpus must supply background speakers. With `can_skip_training`,
    it is no error if there are none.
    """
    index = _UtteranceIndex(listing.rows)
    test_rows = {test: index.find_row(test) for test in trials.tests.tolist()}
    test_utterances = {row.utterance for row in test_rows.values() if row}
    enrollment_rows = _find_enrollment_rows(trials.models.tolist(), index, test_utterances)
    listing.problems += [
        f"{path}: the model {model} is neither a speaker with audio to enrol on nor exactly one utterance"
        for model, rows in enrollment_rows.items()
        if not rows
    ]
    listing.problems += [
        f"{path}: the test {test} is not the name or path of exactly one utterance"
        for test, row in test_rows.items()
        if not row
    ]

    trial_rows = [
        replace(row, role="enrol", model=model) for model, rows in enrollment_rows.items() for row in rows
    ]
    trial_rows += [
        replace(row, role="test", utterance=test, name=row.name or row.utterance)
        for test, row in test_rows.items()
        if row
    ]
    evaluated_speakers = {row.speaker for row in trial_rows}
    background_rows = _assign_background(listing.rows, evaluated_speakers, requires_background)
    if requires_background and not (background_rows or can_skip_training):
        listing.problems.append(f"{path}: {MISSING_BACKGROUND_MESSAGE}")

    training_rows = background_rows + [row for row in listing.rows if row.role == "adapt"]

    note = (
        f"{path} has {len(trials):,} trials of {len(trials.models):,} models and {len(trials.tests):,} tests."
    )
    used_utterances = test_utterances | {row.utterance for row in trial_rows + training_rows}
    if unused_count := sum(row.utterance not in used_utterances for row in listing.rows):
        note += f" {unused_count:,} utterances are in no trial and not in the background."
    listing.notes.append(note)
    listing.rows = training_rows + trial_rows


def _find_enrollment_rows(
    models: list[str], index: _UtteranceIndex, test_utterances: set[str]
) -> dict[str, list[CorpusRow]]:
    """Return each model's rows. Its name is a value of the column `model`, a speaker or an utterance.

    A speaker's rows are those with the role `enrol` or, failing those, any unassigned and not tested.
    """
    labeled_rows = [row for row in index.rows if row.role == "enrol"]
    unassigned_rows = [
        row for row in index.rows if row.role in ("", TRAIN_ROLE) and row.utterance not in test_utterances
    ]
    rows_by_name = group_corpus_rows(unassigned_rows, attrgetter("speaker"))
    rows_by_name |= group_corpus_rows(labeled_rows, attrgetter("speaker"))
    rows_by_name |= group_corpus_rows(
        labeled_rows or unassigned_rows, lambda row: normalize_unicode((row.extra or {}).get("model", ""))
    )
    rows_by_model = {}
    for model in models:
        if model in rows_by_name:
            rows_by_model[model] = rows_by_name[model]
        else:
            row = index.find_row(model)
            rows_by_model[model] = [row] if row else []
    return rows_by_model


def _assign_background(
    rows: list[CorpusRow], evaluated_speakers: set[str], requires_background: bool
) -> list[CorpusRow]:
    """Return the given background and the training partition or, failing those, the speakers in no trial."""
    background_rows = [
        row
        for row in rows
        if row.role == "background" or (row.role == TRAIN_ROLE and row.speaker not in evaluated_speakers)
    ]
    if requires_background and not background_rows:
        # A speaker who is named after the utterance is unknown, and may be an evaluated speaker.
        background_rows = [
            row
            for row in rows
            if not row.role and row.speaker not in evaluated_speakers and row.speaker != row.utterance
        ]
    for row in background_rows:
        row.role = "background"
    return background_rows
