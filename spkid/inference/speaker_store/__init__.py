"""The store of enrolled speakers: one SQLite file that only its owner can read."""

from spkid.inference.speaker_store.store import (
    MIN_TUNING_TRIALS,
    Enrolled,
    SpeakerRecord,
    Store,
    Tuning,
    TuningScores,
    normalize_new_speaker_name,
    normalize_speaker_name,
)

__all__ = [
    "MIN_TUNING_TRIALS",
    "Enrolled",
    "SpeakerRecord",
    "Store",
    "Tuning",
    "TuningScores",
    "normalize_new_speaker_name",
    "normalize_speaker_name",
]
