"""Splitting of utterances without roles into background, enrollment and test."""

import hashlib
import logging
from collections.abc import Iterable
from operator import attrgetter

from spkid.corpora.field_values import TRAIN_ROLE
from spkid.corpora.rows import CorpusListing, CorpusRow, abbreviate_names, group_corpus_rows
from spkid.corpora.settings import DataSettings

log = logging.getLogger(__name__)

BACKGROUND_KEYS = ("background_share", "large_corpus")
SPLIT_KEYS = ("enrol_share", "tests", "most_speakers", *BACKGROUND_KEYS)
MIN_EVALUATED_SPEAKERS = 2

RowGroups = dict[str, list[CorpusRow]]


def assign_roles(listing: CorpusListing, settings: DataSettings, seed: int) -> None:
    """Give a role to each row that has none, and remove the speakers beyond `settings.most_speakers`."""
    if any(row.role == TRAIN_ROLE for row in listing.rows):
        clear_disjoint_test_roles(listing.rows)
        _resolve_train_roles(listing.rows)
    unassigned_rows = [row for row in listing.rows if not row.role]
    if not unassigned_rows:
        warn_unused_keys(settings, SPLIT_KEYS, "the corpus gives the roles")
    elif any(row.role in ("enrol", "test") for row in listing.rows):
        listing.problems += [
            f"{row.origin}: no role, though other utterances have one" for row in unassigned_rows
        ]
    else:
        _split_rows(listing, unassigned_rows, settings, seed)


def clear_disjoint_test_roles(rows: list[CorpusRow]) -> None:
    """Remove the role `test` if there is no enrollment and no test speaker has another role.

    Such a test partition only says which speakers are evaluated, so its rows remain to be split.
    """
    if any(row.role == "enrol" for row in rows):
        return
    test_rows = [row for row in rows if row.role == "test"]
    test_speakers = {row.speaker for row in test_rows}
    if test_speakers.isdisjoint(row.speaker for row in rows if row.role not in ("test", "adapt")):
        for row in test_rows:
            row.role = ""


def warn_unused_keys(settings: DataSettings, keys: Iterable[str], reason: str) -> None:
    """Log a warning with `reason` for each of the `keys` that differs from its default."""
    for key in keys:
        if getattr(settings, key) != getattr(DataSettings(), key):
            log.warning("Warning: data.%s changes nothing, as %s.", key, reason)


def _resolve_train_roles(rows: list[CorpusRow]) -> None:
    """Replace `TRAIN_ROLE` by `enrol` for tested speakers without enrollment, else by `background`."""
    test_speakers = {row.speaker for row in rows if row.role == "test"}
    unenrolled_speakers = test_speakers - {row.speaker for row in rows if row.role == "enrol"}
    has_evaluation_rows = any(row.role not in (TRAIN_ROLE, "background", "adapt") for row in rows)
    default_role = "background" if has_evaluation_rows else ""  # A training partition alone is split.
    for row in rows:
        if row.role == TRAIN_ROLE:
            row.role = "enrol" if row.speaker in unenrolled_speakers else default_role


def _split_rows(listing: CorpusListing, rows: list[CorpusRow], settings: DataSettings, seed: int) -> None:
    """Assign the roles of `rows`, and describe the split in `listing`."""
    rows_by_speaker = group_corpus_rows(rows, attrgetter("speaker"))
    background_speakers = _select_background_speakers(listing, rows_by_speaker, settings, seed)
    for speaker in background_speakers:
        for row in rows_by_speaker.pop(speaker):
            row.role = "background"
    if settings.most_speakers:
        for speaker in _shuffle_names(rows_by_speaker, seed)[settings.most_speakers :]:
            del rows_by_speaker[speaker]
    cross_session_count = 0
    for speaker_rows in rows_by_speaker.values():
        cross_session_count += _split_speaker(speaker_rows, settings, seed)
    listing.rows[:] = [row for row in listing.rows if row.role]

    enrolled_fraction = sum(row.role == "enrol" for row in rows) / sum(map(len, rows_by_speaker.values()))
    note = (
        f"Split {len(rows_by_speaker):,} speakers into enrolment ({enrolled_fraction:.0%}) and test "
        f"with seed {seed}; for {cross_session_count:,} of them the tests come from other sessions."
    )
    if background_speakers:
        note += f" Another {len(background_speakers):,} speakers are the background."
    listing.notes.append(note)
    untested_speakers = sorted(speaker for speaker, group in rows_by_speaker.items() if len(group) == 1)
    if untested_speakers:
        listing.notes.append(
            f"Speakers with one utterance are enrolled but not tested: {abbreviate_names(untested_speakers)}."
        )
    if not any(row.session for row in rows):
        listing.warnings.append(
            "The corpus names no recording sessions. If a speaker's enrolment and tests share one, "
            "the metrics are optimistic."
        )


def _select_background_speakers(
    listing: CorpusListing, rows_by_speaker: RowGroups, settings: DataSettings, seed: int
) -> list[str]:
    if settings.background or any(row.role == "background" for row in listing.rows):
        warn_unused_keys(settings, BACKGROUND_KEYS, "there is a background already")
        return []
    if len(rows_by_speaker) < settings.large_corpus:
        warn_unused_keys(settings, ["background_share"], "there are fewer speakers than data.large_corpus")
        return []
    # Speakers with one utterance cannot be tested, so they are selected first.
    speakers = sorted(_shuffle_names(rows_by_speaker, seed), key=lambda name: len(rows_by_speaker[name]) > 1)
    count = min(round(settings.background_share * len(speakers)), len(speakers) - MIN_EVALUATED_SPEAKERS)
    return speakers[:count]


def _split_speaker(rows: list[CorpusRow], settings: DataSettings, seed: int) -> bool:
    """Split one speaker's `rows` into enrollment and test, and return whether that is across sessions."""
    speaker = rows[0].speaker
    enrollment_fraction = 1 - settings.tests / len(rows) if settings.tests else settings.enrol_share
    sessions = group_corpus_rows(rows, attrgetter("session"))
    if len(sessions) > 1:
        _split_groups(sessions, enrollment_fraction, seed, speaker)
        return True
    # If every phrase is repeated, each is both enrolled and tested, as text-dependent systems need.
    phrases = list(group_corpus_rows(rows, attrgetter("text")).values())
    strata = phrases if min(map(len, phrases)) > 1 else [rows]
    for stratum in strata:
        _split_groups(group_corpus_rows(stratum, attrgetter("utterance")), enrollment_fraction, seed, speaker)
    return False


def _split_groups(groups: RowGroups, enrollment_fraction: float, seed: int, speaker: str) -> None:
    """Enroll each group that brings the fraction closer: always the first, otherwise never the last."""
    target_count = enrollment_fraction * sum(map(len, groups.values()))
    enrolled_count = 0
    for index, name in enumerate(_shuffle_names(groups, seed, salt=speaker)):
        rows = groups[name]
        is_closer = enrolled_count + len(rows) / 2 <= target_count
        is_enrolled = index == 0 or (index < len(groups) - 1 and is_closer)
        if is_enrolled:
            enrolled_count += len(rows)
        for row in rows:
            row.role = "enrol" if is_enrolled else "test"


def _shuffle_names(names: Iterable[str], seed: int, salt: str = "") -> list[str]:
    """Sort `names` by a hash, so that neither their input order nor an added name reorders the others."""
    return sorted(names, key=lambda name: hashlib.blake2s(f"{seed}/{salt}/{name}".encode()).digest())
