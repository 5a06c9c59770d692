"""Tuning: the calibration of a store's decisions, fitted to the user's own labelled recordings."""

import math
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Self, TypedDict

import numpy as np

from spkid.arrays import Array, Arrays, Batch, concatenate_batches, encode_labels, group_rows
from spkid.audio.clips import make_clips
from spkid.core.data import Data
from spkid.corpora import DataSettings, load_corpus
from spkid.errors import SpkidError, format_error_list
from spkid.evaluation.metrics.bootstrap import resample_speakers
from spkid.formats.digests import match_recordings
from spkid.inference.audio_checks import load_recordings
from spkid.inference.enrollment import (
    EnrollmentFeatures,
    SpeakerModels,
    build_speaker_model,
    concatenate_tables,
    describe_recordings,
    extract_enrollment_features,
)
from spkid.inference.model import Model
from spkid.inference.recognizer import Speakers
from spkid.inference.recording import Channel
from spkid.inference.recording_loop import map_recordings
from spkid.inference.speaker_store import MIN_TUNING_TRIALS, Tuning, TuningScores
from spkid.inference.thresholds.base_threshold import MIN_FALSE_ACCEPTS, compute_llr_threshold
from spkid.inference.thresholds.calibration import LlrMap
from spkid.inference.thresholds.decision import (
    StoreStatistics,
    TrialOffsets,
    compute_decision_threshold,
    compute_raw_decision_scores,
)
from spkid.inference.thresholds.enrollment_quality import complete_measures, measure_enrollment
from spkid.inference.thresholds.rates import Rate
from spkid.inference.trial_scoring import score_recording
from spkid.parallel import use_threads
from spkid.ragged_offsets import RaggedOffsets

MAX_RECORDINGS = 2000
MAX_SPEAKERS = 50
MIN_SPEAKERS = 3
MAX_SAVED_SCORES = 20_000
BOOTSTRAP_DRAWS = 1000
OFFSET_DECIMALS = 2
SAME_SPEAKER_MARGIN = 3
"""Two names are one person if their normalized score is this far above that of the median pair of names.
Two similar voices on a poor channel reach 2.6."""
FALSE_DUPLICATE_RATE = 0.1
"""For log-likelihood ratios: the rate at which any pair of different people is taken for one."""


class ErrorRate(TypedDict):
    """A `rate` and its 95% confidence `interval`, in percent, over a number of `trials`."""

    rate: float
    interval: list[float]
    trials: int


class OperatingPoint(TypedDict):
    """The error rates at one threshold. A rate is None if it has no trials."""

    threshold: float
    """The median over the trials: a log-likelihood ratio if the model has them, or else a score."""
    false_accepts: ErrorRate | None
    false_rejects: ErrorRate | None
    extrapolated: bool


class TuningResult(TypedDict):
    """What `spkid tune --json` prints."""

    far: float
    recordings: int
    """The number of usable recordings."""
    refused: list[str]
    """The error of each unusable recording."""
    one_person: list[list[str]]
    """The pairs of names that seem to be one person, whose trials are left out."""
    before: OperatingPoint
    after: OperatingPoint
    change: str
    """What changed, or why nothing did."""


class _TuningSpeaker(NamedTuple):
    model: SpeakerModels
    recording_digests: Arrays
    measures: Array

    @classmethod
    def from_features(cls, model: Model, speaker_model: SpeakerModels, features: EnrollmentFeatures) -> Self:
        digests = {name: features.recordings[name] for name in ("opening", "wave_digest")}
        return cls(speaker_model, digests, measure_enrollment(model, features))


class _TuningTrials(NamedTuple):
    """Columns [trials]: the raw decision score, the enrollment's measures, and the two speakers' names."""

    scores: Array
    measures: Array
    model_names: Array
    test_names: Array

    @property
    def is_target(self) -> Array:
        return self.model_names == self.test_names

    def select_rows(self, rows: Array) -> _TuningTrials:
        return _TuningTrials(*(column[rows] for column in self))


def tune(
    speakers: Speakers,
    corpus: str | os.PathLike[str],
    far: Rate | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> TuningResult:
    """Save a calibration on `corpus` in the store, and return the error rates at `far` before and after.

    Each recording is scored against the store's speakers, and the corpus's other speakers as if enrolled.
    """
    model = speakers.model
    store = speakers.store
    model.check_open_set(far)
    enrolled = {
        name: _TuningSpeaker.from_features(
            model, speaker_model, EnrollmentFeatures.from_tables(store.read_enrollment_tables(name))
        )
        for name, speaker_model in store.read_latest_models(MAX_SPEAKERS).items()
    }
    if not enrolled:
        raise SpkidError(f"No speaker is enrolled in {store.path}. `spkid enrol` creates a store.")
    utterances = _load_utterances(corpus, channel)
    enrolled |= _enrol_corpus_speakers(model, utterances, set(enrolled))
    with use_threads(jobs):
        recording_trials, errors = _score_utterances(speakers, enrolled, utterances)
    _check_trial_count(recording_trials, errors, corpus)
    trials = _TuningTrials(*map(np.concatenate, zip(*recording_trials)))
    trials, duplicate_names = _remove_duplicate_speakers(trials, model.has_llr_scorer)
    stored_names = {speaker.name for speaker in store.speakers()}
    tuning = _fit_tuning(model, trials, stored_names)
    statistics = speakers.get_statistics()
    before = _measure_operating_point(model, far, trials, statistics)
    after = _measure_operating_point(model, far, trials, replace(statistics, tuning=tuning))
    result = TuningResult(
        far=model.resolve_far(far),
        recordings=len(recording_trials),
        refused=errors,
        one_person=duplicate_names,
        before=before,
        after=after,
        change=_describe_change(before, after, tuning, model.resolve_far(far)),
    )
    store.write_tuning(tuning)
    return result


def _load_utterances(corpus: str | os.PathLike[str], channel: Channel) -> Batch:
    """Return at most `MAX_RECORDINGS` rows of `corpus`, sampled evenly over its speakers."""
    settings = DataSettings(corpus=os.fspath(corpus), channel="" if channel is None else str(channel))
    columns = load_corpus(settings, 0, needs_background=False).columns
    return Data.from_columns(columns).spread(MAX_RECORDINGS, 0).read()


def _get_texts(model: Model, utterances: Batch) -> list[str]:
    return utterances["text"].tolist() if model.uses_text else [""] * len(utterances["speaker"])


def _enrol_corpus_speakers(
    model: Model, utterances: Batch, stored_names: set[str]
) -> dict[str, _TuningSpeaker]:
    """Build models of the corpus's speakers who are not in `stored_names`, up to `MAX_SPEAKERS` in all."""
    clips = make_clips(utterances)
    texts = _get_texts(model, utterances)
    enrolled: dict[str, _TuningSpeaker] = {}
    for speaker_rows in group_rows(utterances["speaker"]):
        name = str(utterances["speaker"][speaker_rows[0]])
        rows = speaker_rows[utterances["role"][speaker_rows] == "enrol"]
        if name in stored_names or not len(rows) or len(stored_names) + len(enrolled) >= MAX_SPEAKERS:
            continue
        with suppress(SpkidError):  # The speaker's recordings still serve as impostor tests.
            recordings = load_recordings(
                model, [clips[row] for row in rows], [texts[row] for row in rows], is_enrollment=True
            )
            features = extract_enrollment_features(model, recordings)
            enrolled[name] = _TuningSpeaker.from_features(
                model, build_speaker_model(model, name, features), features
            )
    return enrolled


def _score_utterances(
    speakers: Speakers, enrolled: dict[str, _TuningSpeaker], utterances: Batch
) -> tuple[list[_TuningTrials], list[str]]:
    """Return the trials of each usable utterance, and the error of each other one.

    An utterance has no trial against a model that was enrolled on it.
    """
    model = speakers.model
    clips = make_clips(utterances)
    texts = _get_texts(model, utterances)
    speaker_models = concatenate_tables([speaker.model for speaker in enrolled.values()])
    measures = np.stack([speaker.measures for speaker in enrolled.values()])
    digest_tables = [speaker.recording_digests for speaker in enrolled.values()]
    enrollment_digests = concatenate_batches(digest_tables)
    enrollment_starts = RaggedOffsets.from_arrays([table["opening"] for table in digest_tables]).starts

    def score_utterance(row: int) -> _TuningTrials:
        (recording,) = load_recordings(model, [clips[row]], texts[row])
        scores = compute_raw_decision_scores(
            model, score_recording(model, speaker_models, recording, speakers.store.path)
        )
        is_copy = match_recordings(enrollment_digests, describe_recordings([recording]))
        is_enrollment = np.logical_or.reduceat(is_copy, enrollment_starts)
        trials = _TuningTrials(
            scores,
            complete_measures(model, measures, recording),
            speaker_models[0]["model"],
            utterances["speaker"][[row]].repeat(len(scores)),
        )
        return trials.select_rows(~np.isnan(scores) & ~is_enrollment)

    results = list(map_recordings(score_utterance, range(len(clips))))
    errors = [str(result) for result in results if isinstance(result, SpkidError)]
    return [result for result in results if not isinstance(result, SpkidError)], errors


def _check_trial_count(
    recording_trials: list[_TuningTrials], errors: list[str], corpus: str | os.PathLike[str]
) -> None:
    impostor_count = sum(int((~trials.is_target).sum()) for trials in recording_trials)
    speaker_count = len({trials.test_names[0] for trials in recording_trials if len(trials.scores)})
    if impostor_count < MIN_TUNING_TRIALS or speaker_count < MIN_SPEAKERS:
        heading = (
            f"Tuning needs at least {MIN_TUNING_TRIALS} impostor trials, from at least {MIN_SPEAKERS} "
            f"speakers. The {len(recording_trials):,} usable recordings of {corpus} give {impostor_count}, "
            f"from {speaker_count}."
        )
        raise SpkidError(format_error_list(heading, errors))


def _remove_duplicate_speakers(trials: _TuningTrials, is_llr: bool) -> tuple[_TuningTrials, list[list[str]]]:
    """Return `trials` without those between two names of one person, and those pairs of names.

    As impostor trials with target scores, they would raise the threshold until it rejects that person.
    """
    impostor_rows = np.flatnonzero(~trials.is_target)
    test_codes = encode_labels(trials.test_names[impostor_rows])[1]
    model_codes = encode_labels(trials.model_names[impostor_rows])[1]
    pair_rows = [impostor_rows[rows] for rows in group_rows(test_codes * MAX_SPEAKERS + model_codes)]
    pair_scores = np.array([np.median(trials.scores[rows]) for rows in pair_rows])
    llr_margin = compute_llr_threshold(FALSE_DUPLICATE_RATE, len(pair_rows)).score
    max_score = max(np.median(pair_scores), 0) + (llr_margin if is_llr else SAME_SPEAKER_MARGIN)
    is_kept = np.ones(len(trials.scores), bool)
    name_pairs = set()
    for rows, score in zip(pair_rows, pair_scores):
        if score > max_score:
            is_kept[rows] = False
            name_pairs.add(tuple(sorted([str(trials.test_names[rows[0]]), str(trials.model_names[rows[0]])])))
    return trials.select_rows(is_kept), list(map(list, sorted(name_pairs)))


def _fit_tuning(model: Model, trials: _TuningTrials, stored_names: set[str]) -> Tuning:
    """Return the calibration for which the enrollments of `trials` are in-domain."""
    calibration = model.calibration.recenter(trials.measures) if model.uses_offsets else None
    if calibration:
        trials = trials._replace(scores=trials.scores - calibration.compute_offsets(trials.measures))
    llr_map = LlrMap.from_trials(trials.scores, trials.is_target) if trials.is_target.any() else None
    return Tuning(_group_impostor_scores(trials, stored_names), calibration, llr_map)


def _describe_change(before: OperatingPoint, after: OperatingPoint, tuning: Tuning, rate: float) -> str:
    """Say how the threshold changed, or why it did not, and whether the ratios were calibrated."""
    if not math.isclose(before["threshold"], after["threshold"], abs_tol=1e-6):
        threshold_change = f"The threshold went from {before['threshold']:.3f} to {after['threshold']:.3f}."
    else:
        impostor_count = sum(len(group.scores) for group in tuning.groups)
        min_count = math.ceil(MIN_FALSE_ACCEPTS / rate)
        reason = (
            f"these {impostor_count:,} impostor trials do not need a higher one, and a lower one needs "
            f"{min_count:,}. Add recordings or speakers"
            if impostor_count < min_count
            else "these trials give the same one"
        )
        threshold_change = f"The threshold stays at {after['threshold']:.3f}: {reason}."
    llr_change = "are calibrated to these trials" if tuning.llr_map else "need target trials to be calibrated"
    return f"{threshold_change} The log-likelihood ratios {llr_change}."


def _group_impostor_scores(trials: _TuningTrials, stored_names: set[str]) -> list[TuningScores]:
    """Group at most `MAX_SAVED_SCORES` impostor scores, evenly spaced by rank, by their stored speakers."""
    impostors = trials.select_rows(~trials.is_target)
    order = np.argsort(-impostors.scores)
    scores_by_names = defaultdict(list)
    for row in order[:: math.ceil(len(order) / MAX_SAVED_SCORES)]:
        names = stored_names & {impostors.model_names[row], impostors.test_names[row]}
        scores_by_names[frozenset(names)].append(float(impostors.scores[row]))
    return [TuningScores(sorted(names), scores) for names, scores in scores_by_names.items()]


def _measure_operating_point(
    model: Model, far: Rate | None, trials: _TuningTrials, statistics: StoreStatistics
) -> OperatingPoint:
    trial_offsets = np.column_stack(statistics.compute_offsets(model, trials.measures)).round(OFFSET_DECIMALS)
    offset_rows, offset_indices = np.unique(trial_offsets, axis=0, return_inverse=True)
    results = [
        compute_decision_threshold(model, far, 1, statistics, TrialOffsets(*row)) for row in offset_rows
    ]
    thresholds = np.array([threshold.score + offset for threshold, offset in results])[offset_indices]
    is_accepted = trials.scores >= thresholds
    median = np.median(thresholds)
    is_target = trials.is_target
    return OperatingPoint(
        threshold=float(median if model.has_llr_scorer else model.score_scale.denormalize_scores(median)),
        false_accepts=_estimate_error_rate(is_accepted[~is_target], trials.test_names[~is_target]),
        false_rejects=_estimate_error_rate(~is_accepted[is_target], trials.test_names[is_target]),
        extrapolated=any(threshold.extrapolated for threshold, _ in results),
    )


def _estimate_error_rate(is_error: Array, test_names: Array) -> ErrorRate | None:
    """Return the mean of `is_error` [trials], with an interval from a bootstrap over the test speakers."""
    if not len(is_error):
        return None
    speaker_rows = group_rows(test_names)
    error_counts = np.array([is_error[rows].sum() for rows in speaker_rows])
    trial_counts = np.array([len(rows) for rows in speaker_rows])
    weights = resample_speakers(len(speaker_rows), BOOTSTRAP_DRAWS, seed=0)
    lower, upper = np.quantile((weights @ error_counts) / (weights @ trial_counts), [0.025, 0.975])
    # The rule of three: a bootstrap cannot show errors that were not observed.
    upper = max(upper, min(is_error.mean() + 3 / len(is_error), 1))
    return ErrorRate(
        rate=100 * float(is_error.mean()),
        interval=[100 * float(lower), 100 * float(upper)],
        trials=len(is_error),
    )
