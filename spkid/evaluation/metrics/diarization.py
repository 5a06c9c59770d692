"""The diarization error rate and its components, as NIST defines them and pyannote.metrics computes them.

A recording is cut at the boundaries of all its turns, collars and scoring regions. Within each resulting
segment, the set of active speakers is constant.
"""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError
from spkid.formats.names import normalize_unicode
from spkid.formats.rttm import UNKNOWN_SPEAKER, TimeSpan, Turn

SparseArray = Any
"""A SciPy sparse array. SciPy is imported only when it is needed."""

MAX_SIMULTANEOUS_TURNS = 100
TIME_TOLERANCE_SECONDS = 1e-6


class DiarizationErrorTotals(NamedTuple):
    """The quantities that are summed over recordings before any rate is computed."""

    speech_seconds: float = 0
    missed_seconds: float = 0
    false_alarm_seconds: float = 0
    confusion_seconds: float = 0
    reference_speaker_count: float = 0
    jaccard_error_sum: float = 0
    """The sum of the reference speakers' Jaccard errors, each from 0 to 1."""


class DiarizationErrorRates(TypedDict):
    """Error rates in percent, or None without reference speech. `speech` is its duration in seconds."""

    error: float | None
    missed: float | None
    false_alarm: float | None
    confusion: float | None
    jaccard: float | None
    speech: float


class RecordingDiarizationMetrics(DiarizationErrorRates):
    """The error rates of one recording, with its speaker counts in the reference and in the hypothesis."""

    speakers: int
    speakers_found: int


class DiarizationMetrics(DiarizationErrorRates):
    """The error rates over all recordings. `right_counts` of them have the correct number of speakers."""

    measure: Literal["diarization", "identification"]
    collar: float
    right_counts: int
    recordings: dict[str, RecordingDiarizationMetrics]


def evaluate_turns(
    reference: Mapping[str, Sequence[Turn]],
    found: Mapping[str, Sequence[Turn]],
    collar: float = 0.25,
    enrolled: Iterable[str] | None = None,
    *,
    skip_overlap: bool = False,
    uem: Mapping[str, Sequence[TimeSpan]] | None = None,
    unscored: Mapping[str, Sequence[TimeSpan]] | None = None,
) -> DiarizationMetrics:
    """Compute the errors in percent of the reference speech, over all the recordings and for each.

    Args:
        reference: The reference turns of each recording.
        found: The hypothesis turns of each recording.
        collar: The seconds on each side of a reference boundary that are not scored.
        enrolled: The enrolled speakers' names. With them, the result is the identification error: names
            must match, and the correct name of any other speaker is `unknown`.
        skip_overlap: Whether to exclude the time in which reference turns overlap.
        uem: The regions of each recording that are scored. A recording that it lacks is scored from its
            first reference turn to its last, as in md-eval.
        unscored: The regions of each recording that are not scored.
    """
    enrolled_names = None if enrolled is None else set(map(normalize_unicode, enrolled))
    references = _normalize_names(reference)
    hypotheses = _normalize_names(found)
    uem_regions = {normalize_unicode(name): regions for name, regions in (uem or {}).items()}
    unscored_regions = {normalize_unicode(name): regions for name, regions in (unscored or {}).items()}

    recording_totals = []
    recordings: dict[str, RecordingDiarizationMetrics] = {}
    for name in sorted({*references, *hypotheses}):
        reference_turns = references.get(name, [])
        hypothesis_turns = hypotheses.get(name, [])
        totals = compute_error_totals(
            reference_turns if enrolled_names is None else _relabel_unknown(reference_turns, enrolled_names),
            hypothesis_turns if enrolled_names is None else _merge_unknown(hypothesis_turns, enrolled_names),
            collar,
            match_by_name=enrolled_names is not None,
            skip_overlap=skip_overlap,
            uem=None if uem is None else uem_regions.get(name, _compute_extent(reference_turns)),
            unscored=unscored_regions.get(name, ()),
        )
        recording_totals.append(totals)
        recordings[name] = {
            **_compute_error_rates(totals),
            "speakers": len({turn.speaker for turn in reference_turns}),
            "speakers_found": len({turn.speaker for turn in hypothesis_turns}),
        }
    overall_totals = DiarizationErrorTotals(*map(sum, zip(*recording_totals)))
    return {
        **_compute_error_rates(overall_totals),
        "measure": "diarization" if enrolled_names is None else "identification",
        "collar": collar,
        "right_counts": sum(row["speakers"] == row["speakers_found"] for row in recordings.values()),
        "recordings": recordings,
    }


def compute_error_totals(
    reference: Sequence[Turn],
    hypothesis: Sequence[Turn],
    collar: float,
    match_by_name: bool,
    skip_overlap: bool = False,
    uem: Sequence[TimeSpan] | None = None,
    unscored: Sequence[TimeSpan] = (),
) -> DiarizationErrorTotals:
    """Compute the errors of one recording. `evaluate_turns` describes the parameters.

    Unless `match_by_name`, each metric uses the speaker mapping that minimizes it. The Jaccard error's
    mapping is that of dscore, and can differ from the diarization error's.
    """
    collars = [(time - collar, time + collar) for turn in reference for time in turn[:2]]
    spans = (*reference, *hypothesis, *collars, *(uem or ()), *unscored)
    boundaries = np.unique([0, *(time for span in spans for time in span[:2])])

    region_seconds = np.diff(boundaries) * (_count_covering_spans(boundaries, unscored) == 0)
    if uem is not None:
        region_seconds *= _count_covering_spans(boundaries, uem) > 0
    scored_seconds = region_seconds * (_count_covering_spans(boundaries, collars) == 0)
    if skip_overlap:
        scored_seconds *= _count_covering_spans(boundaries, (turn[:2] for turn in reference)) < 2

    reference_names, reference_activity = _compute_speaker_activity(boundaries, reference)
    hypothesis_names, hypothesis_activity = _compute_speaker_activity(boundaries, hypothesis)
    jaccard_indices = _compute_jaccard_indices(reference_activity, hypothesis_activity, scored_seconds)
    if match_by_name:
        mapping = _map_speakers_by_name(reference_names, hypothesis_names)
        jaccard_mapping = mapping
    else:
        # md-eval maps the speakers before it removes the collars, and pyannote.metrics after.
        mapping_seconds = scored_seconds if uem is None else region_seconds
        shared_seconds = (reference_activity * mapping_seconds) @ hypothesis_activity.T
        mapping = _find_optimal_mapping(shared_seconds.tocoo())
        jaccard_mapping = _find_optimal_mapping(jaccard_indices)

    correct_activity = reference_activity[mapping[0]] * hypothesis_activity[mapping[1]]
    correct_seconds = (correct_activity @ scored_seconds).sum()
    reference_counts = reference_activity.sum(0)
    hypothesis_counts = hypothesis_activity.sum(0)
    detected_seconds = scored_seconds @ np.minimum(hypothesis_counts, reference_counts)
    speaker_count = int((reference_activity @ scored_seconds > TIME_TOLERANCE_SECONDS).sum())
    return DiarizationErrorTotals(
        speech_seconds=float(scored_seconds @ reference_counts),
        missed_seconds=float(scored_seconds @ np.maximum(reference_counts - hypothesis_counts, 0)),
        false_alarm_seconds=float(scored_seconds @ np.maximum(hypothesis_counts - reference_counts, 0)),
        confusion_seconds=max(float(detected_seconds - correct_seconds), 0),
        reference_speaker_count=speaker_count,
        jaccard_error_sum=float(speaker_count - jaccard_indices.tocsr()[*jaccard_mapping].sum()),
    )


def _normalize_names(recordings: Mapping[str, Sequence[Turn]]) -> dict[str, list[Turn]]:
    return {
        normalize_unicode(name): [
            Turn(start, end, normalize_unicode(speaker)) for start, end, speaker in turns
        ]
        for name, turns in recordings.items()
    }


def _relabel_unknown(turns: Sequence[Turn], enrolled_names: set[str]) -> list[Turn]:
    return [
        turn if turn.speaker in enrolled_names else turn._replace(speaker=UNKNOWN_SPEAKER) for turn in turns
    ]


def _merge_unknown(turns: Sequence[Turn], enrolled_names: set[str]) -> list[Turn]:
    """Relabel `unknown1`, `unknown2` and so on as `unknown`, unless they are enrolled names."""
    other_labels = {turn.speaker for turn in turns if turn.speaker.rstrip(string.digits) != UNKNOWN_SPEAKER}
    return _relabel_unknown(turns, enrolled_names | other_labels)


def _compute_extent(turns: Sequence[Turn]) -> list[TimeSpan]:
    """Return the one region from the first turn's start to the last turn's end, or none without turns."""
    return [(min(turn.start for turn in turns), max(turn.end for turn in turns))] if turns else []


def _compute_error_rates(totals: DiarizationErrorTotals) -> DiarizationErrorRates:
    def compute_percent(part: float, whole: float) -> float | None:
        return 100 * part / whole if whole else None

    error_seconds = sum([totals.missed_seconds, totals.false_alarm_seconds, totals.confusion_seconds])
    return DiarizationErrorRates(
        error=compute_percent(error_seconds, totals.speech_seconds),
        missed=compute_percent(totals.missed_seconds, totals.speech_seconds),
        false_alarm=compute_percent(totals.false_alarm_seconds, totals.speech_seconds),
        confusion=compute_percent(totals.confusion_seconds, totals.speech_seconds),
        jaccard=compute_percent(totals.jaccard_error_sum, totals.reference_speaker_count),
        speech=totals.speech_seconds,
    )


def _count_covering_spans(boundaries: Array, spans: Iterable[TimeSpan]) -> Array:
    """Return, for each segment between the `boundaries`, how many of the `spans` contain it."""
    starts, ends = np.searchsorted(boundaries, np.array(list(spans)).reshape(-1, 2).T)
    changes = np.bincount(starts, minlength=len(boundaries)) - np.bincount(ends, minlength=len(boundaries))
    return changes.cumsum()[:-1]


def _compute_speaker_activity(boundaries: Array, turns: Sequence[Turn]) -> tuple[list[str], SparseArray]:
    """Return the speakers' names, and a sparse [speakers, segments] that is 1 where a speaker is active."""
    from scipy.sparse import csr_array

    max_turn_count = _count_covering_spans(boundaries, (turn[:2] for turn in turns)).max(initial=0)
    if max_turn_count > MAX_SIMULTANEOUS_TURNS:
        raise SpkidError(
            f"A recording has {max_turn_count:,} simultaneous turns, and the limit is "
            f"{MAX_SIMULTANEOUS_TURNS}."
        )
    spans_by_speaker: dict[str, list[TimeSpan]] = {}
    for turn in turns:
        spans_by_speaker.setdefault(turn.speaker, []).append(turn[:2])
    active_segments = []
    for spans in spans_by_speaker.values():
        ranges = [np.arange(start, end) for start, end in np.searchsorted(boundaries, spans)]
        active_segments.append(np.unique(np.concatenate(ranges)))
    columns = np.concatenate([np.empty(0, int), *active_segments])
    row_offsets = np.cumsum([0, *map(len, active_segments)])
    shape = (len(spans_by_speaker), len(boundaries) - 1)
    return list(spans_by_speaker), csr_array((np.ones(len(columns)), columns, row_offsets), shape)


def _compute_jaccard_indices(reference: SparseArray, hypothesis: SparseArray, seconds: Array) -> SparseArray:
    """Return the sparse [reference speakers, hypothesis speakers] intersection over union of speech time.

    `reference` and `hypothesis` are sparse [speakers, segments]; `seconds` is each segment's scored duration.
    """
    indices = ((reference * seconds) @ hypothesis.T).tocoo()
    reference_seconds = (reference @ seconds)[indices.row]
    union_seconds = reference_seconds + (hypothesis @ seconds)[indices.col] - indices.data
    is_scored = reference_seconds > TIME_TOLERANCE_SECONDS
    indices.data = is_scored * indices.data / np.maximum(union_seconds, TIME_TOLERANCE_SECONDS)
    return indices


def _map_speakers_by_name(reference_names: list[str], hypothesis_names: list[str]) -> Array:
    """Return [2, pairs]: the indices in both lists of each name that they share."""
    column_by_name = {name: column for column, name in enumerate(hypothesis_names)}
    pairs = [
        (row, column_by_name[name]) for row, name in enumerate(reference_names) if name in column_by_name
    ]
    return np.array(pairs, int).reshape(-1, 2).T


def _find_optimal_mapping(similarities: SparseArray) -> Array:
    """Return [2, pairs]: rows and columns of `similarities`, paired one to one for the highest sum."""
    from scipy.sparse import eye_array, hstack
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    if not similarities.nnz:
        return np.empty((2, 0), int)
    # Each row gets a dummy column that means unmatched. No weight may be 0, so 1 is added to all.
    shifted = similarities.copy()
    shifted.data += 1
    weights = hstack([shifted, eye_array(similarities.shape[0])], format="csr")
    weights.indices = weights.indices.astype(np.int32)
    weights.indptr = weights.indptr.astype(np.int32)
    pairs = np.array(min_weight_full_bipartite_matching(weights, maximize=True))
    return pairs[:, pairs[1] < similarities.shape[1]]
