"""Errors and biases of an evaluation protocol that the lists alone reveal. Each function returns messages."""

from collections import defaultdict
from operator import attrgetter

from spkid.corpora.field_values import UNLABELED_SPEAKER
from spkid.corpora.rows import CorpusRow, abbreviate_names
from spkid.formats.trials.pairs import Trials

_get_segment = attrgetter("path", "start", "end", "channel")


def find_duplicate_utterances(rows: list[CorpusRow], has_trial_list: bool) -> list[str]:
    """Report each repeated utterance name. With a trial list, one segment may be both enrolled and tested."""
    first_rows: dict[str, CorpusRow] = {}
    problems = []
    for row in rows:
        first_row = first_rows.setdefault(row.utterance, row)
        if first_row is row:
            continue
        is_enrolled_and_tested = {row.role, first_row.role} == {"enrol", "test"}
        if not (has_trial_list and is_enrolled_and_tested and _get_segment(row) == _get_segment(first_row)):
            problems.append(
                f"{row.origin}: the utterance {row.utterance} is also in {first_row.origin}; "
                "remove or rename one"
            )
    return problems


def find_role_conflicts(rows: list[CorpusRow]) -> list[str]:
    """Report each speaker who is tested but not enrolled, or who is enrolled but has the role `unknown`."""
    enrolled_speakers = {row.speaker for row in rows if row.role == "enrol"}
    problem_by_speaker = {}
    for row in rows:
        if row.role == "test" and row.speaker not in enrolled_speakers:
            conflict = "is tested but not enrolled; add enrol rows, or use the role unknown"
        elif row.role == "unknown" and row.speaker in enrolled_speakers:
            conflict = "is enrolled, so cannot have the role unknown; use test"
        else:
            continue
        if row.speaker not in problem_by_speaker:
            problem_by_speaker[row.speaker] = f"{row.origin}: the speaker {row.speaker} {conflict}"
    return list(problem_by_speaker.values())


def list_shared_name_warnings(rows: list[CorpusRow], added_rows: list[CorpusRow], prefix: str) -> list[str]:
    """Warn if speakers of the added corpus `prefix` have the names of evaluated speakers in `rows`."""
    added_speakers = {row.speaker for row in added_rows} - {UNLABELED_SPEAKER}
    shared_names = sorted(_get_evaluated_speakers(rows) & added_speakers)
    if not shared_names:
        return []
    return [
        f"Speakers in {prefix} have the names of evaluated speakers: {abbreviate_names(shared_names)}. "
        "If they are the same people, the metrics are optimistic."
    ]


def list_protocol_warnings(rows: list[CorpusRow], trials: Trials | None, needs_background: bool) -> list[str]:
    """Warn of a missing or overlapping background, and of target trials within one session."""
    warnings = []
    background_speakers = {row.speaker for row in rows if row.role == "background"}
    if needs_background and trials is None and not background_speakers:
        warnings.append(
            "There is no background, so the system trains on the enrolled speakers. The metrics hold among "
            "them; unseen impostors pass the same threshold far more often."
        )
    if shared_speakers := sorted(background_speakers & _get_evaluated_speakers(rows)):
        warnings.append(
            "Evaluated speakers are also in the background, so the metrics are optimistic: "
            f"{abbreviate_names(shared_speakers)}."
        )
    adaptation_speakers = {row.speaker for row in rows if row.role == "adapt"} - {UNLABELED_SPEAKER}
    if adaptation_speakers and (
        shared_speakers := sorted(adaptation_speakers & _get_evaluated_speakers(rows))
    ):
        warnings.append(
            "Evaluated speakers also have adapt rows, so the metrics may be optimistic: "
            f"{abbreviate_names(shared_speakers)}."
        )
    has_sessions = any(map(attrgetter("session"), rows))
    same_session_count, target_count = _count_same_session_targets(rows, trials) if has_sessions else (0, 0)
    if same_session_count:
        warnings.append(
            f"In {same_session_count:,} of {target_count:,} target trials, enrolment and test share a "
            "recording session, so the metrics are better than a new session would give."
        )
    return warnings


def _get_evaluated_speakers(rows: list[CorpusRow]) -> set[str]:
    return {row.speaker for row in rows if row.role not in ("background", "adapt")}


def _count_same_session_targets(rows: list[CorpusRow], trials: Trials | None) -> tuple[int, int]:
    """Return the number of target trials whose test is from an enrollment session, and of all of them."""
    sessions_by_model = defaultdict(set)
    for row in rows:
        if row.role == "enrol" and row.session:
            sessions_by_model[row.model].add(row.session)
    test_rows = {row.utterance: row for row in rows if row.role == "test"}
    if trials is None:
        target_pairs = [(row.speaker, test) for test, row in test_rows.items()]
    else:
        models = trials.models[trials.model_index[trials.target]]
        tests = trials.tests[trials.test_index[trials.target]]
        target_pairs = list(zip(models.tolist(), tests.tolist()))
    same_session_count = sum(
        test_rows[test].session in sessions_by_model[model] for model, test in target_pairs
    )
    return same_session_count, len(target_pairs)
