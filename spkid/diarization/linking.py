"""Speaker linking: one label for each person across diarized recordings.

Each speaker is enrolled, and scored against all the others. Average linkage then merges two clusters while
their mean score reaches the threshold.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Batch
from spkid.diarization.frame_labels import compute_speaker_durations
from spkid.diarization.speaker_speech import cut_identification_speech, open_conversation
from spkid.engine.progress import track_progress
from spkid.errors import NoSpeech, SpkidError, TooLittleSpeech, UnsuitedAudio
from spkid.formats.rttm import Turn
from spkid.inference.enrollment import (
    SpeakerModels,
    build_speaker_model,
    concatenate_tables,
    extract_enrollment_features,
)
from spkid.inference.model import Model, ModelSource
from spkid.inference.recording import Audio, Channel
from spkid.inference.system_steps import FrontEndCache
from spkid.inference.thresholds.decision import DecisionRule, StoreStatistics, decide_trial
from spkid.inference.thresholds.enrollment_quality import measure_enrollment
from spkid.inference.thresholds.rates import Rate
from spkid.inference.trial_scoring import (
    TrialScores,
    compute_test_outputs,
    score_test_outputs,
    select_scorer_inputs,
)
from spkid.parallel import map_in_threads, use_threads

log = logging.getLogger(__name__)

MAX_LINKED_RECORDINGS = 2000
"""The time and the memory grow with the square of the speaker count."""


class _LocalSpeaker(NamedTuple):
    """A speaker of one recording, as both sides of a trial."""

    recording_index: int
    label: str
    description: str
    speaker_model: SpeakerModels
    measures: Array
    test_outputs: list[Batch]


def link_speakers(
    model: ModelSource,
    recordings: Iterable[tuple[Audio, Sequence[Turn]]],
    far: Rate | None = None,
    channel: Channel = None,
    *,
    threshold: float | None = None,
    jobs: int | None = None,
) -> list[list[Turn]]:
    """Return the turns of each pair (audio, turns) in `recordings`, with one label for each person.

    The labels are `speaker1` and so on, in order of appearance. Two speakers of one recording stay distinct.
    `far` is the rate at which a speaker matches any other person; `threshold` is a score in its place. By
    default, log-likelihood ratios get the Bayes threshold, and other scores the model's rate.
    """
    model = Model.from_source(model)
    rule = DecisionRule(far, threshold)
    recordings = list(recordings)
    check_linking_supported(model, rule, len(recordings))

    def analyze_recording(index: int) -> list[_LocalSpeaker]:
        return _analyze_speakers(model, index, *recordings[index], channel)

    with use_threads(jobs):
        results = map_in_threads(analyze_recording, range(len(recordings)))
        speakers = [
            speaker for result in track_progress(results, len(recordings), "Linking") for speaker in result
        ]
        cluster_labels = _cluster_speakers(model, rule, speakers)
    clusters = {speaker[:2]: cluster for speaker, cluster in zip(speakers, cluster_labels.tolist())}
    names: dict[object, str] = {}
    linked_turns: list[list[Turn]] = []
    for index, (_, turns) in enumerate(recordings):
        linked_turns.append([])
        for start, end, label in sorted(turns):
            person = clusters.get((index, label), (index, label))
            linked_turns[-1].append(Turn(start, end, names.setdefault(person, f"speaker{len(names) + 1}")))
    return linked_turns


def check_linking_supported(model: Model, rule: DecisionRule, recording_count: int) -> None:
    """Raise the errors that do not depend on the audio."""
    rule.check_model(model)
    if model.uses_text:
        raise SpkidError(f"Cannot link speakers with {model.path.name}: it is text-dependent.")
    if recording_count > MAX_LINKED_RECORDINGS:
        raise SpkidError(
            f"At most {MAX_LINKED_RECORDINGS:,} recordings can be linked, got {recording_count:,}. "
            "For more, use `spkid index` and `spkid search`."
        )


def compute_bayes_threshold(model: Model, llrs: Array) -> float:
    """Return the log prior odds against one person that make the log-likelihood ratios `llrs` most likely.

    The odds follow the number of people, however often they recur. The result is at least the threshold of a
    verification, and otherwise allows for one pair of a person among `llrs` [pairs].
    """
    from scipy.optimize import minimize_scalar

    def compute_loss(log_odds: float) -> float:
        return float(np.logaddexp(-log_odds, 0) - np.logaddexp(llrs - log_odds, 0).mean(dtype=np.float64))

    log_odds = minimize_scalar(compute_loss, bounds=(0, math.log(len(llrs)))).x
    return max(float(log_odds), model.threshold().score)


def cluster_by_margin(margins: Array, recording_indices: Array) -> Array:
    """Return the labels [N] of average linkage on the symmetric `margins` [N, N], down to a mean of 0.

    Rows with equal `recording_indices` [N], or with a margin of -inf, never share a cluster.
    """
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    is_allowed = np.not_equal.outer(recording_indices, recording_indices) & np.isfinite(margins)
    is_allowed = squareform(is_allowed, checks=False)
    pair_margins = squareform(margins, checks=False).astype(np.float64)
    max_margin = pair_margins.max(where=is_allowed, initial=0)
    # One forbidden pair must outweigh all the other pairs between two clusters.
    pair_margins[~is_allowed] = -(max_margin + 1) * len(pair_margins)
    return fcluster(linkage(max_margin - pair_margins, "average"), max_margin, "distance")


def _analyze_speakers(
    model: Model, recording_index: int, audio: Audio, turns: Sequence[Turn], channel: Channel
) -> list[_LocalSpeaker]:
    """Return the speakers of `turns` who have enough speech to be scored."""
    recording = open_conversation(audio, turns, channel)
    speakers = []
    for label in compute_speaker_durations(sorted(turns)):
        first_start = min(turn.start for turn in turns if turn.speaker == label)
        description = f"the speaker at {first_start:.1f} s of {recording.name}"
        cache: FrontEndCache = {}
        try:
            speech = cut_identification_speech(model, recording, turns, label)
            features = extract_enrollment_features(model, [speech], cache)
        except NoSpeech, TooLittleSpeech:
            log.warning("Warning: %s is not linked: too little speech without overlap.", description)
            continue
        speakers.append(
            _LocalSpeaker(
                recording_index,
                label,
                description,
                build_speaker_model(model, description, features),
                measure_enrollment(model, features),
                select_scorer_inputs(model, compute_test_outputs(model, speech, cache)),
            )
        )
    return speakers


def _cluster_speakers(model: Model, rule: DecisionRule, speakers: Sequence[_LocalSpeaker]) -> Array:
    """Return a cluster label for each of `speakers`."""
    recording_indices = np.array([speaker.recording_index for speaker in speakers])
    if len(np.unique(recording_indices)) < 2:
        return np.arange(len(speakers))
    speaker_models = concatenate_tables([speaker.speaker_model for speaker in speakers])

    def score_speaker(test: _LocalSpeaker) -> TrialScores:
        return score_test_outputs(model, speaker_models, test.test_outputs, test.description, model.path)

    scores_by_test = list(map_in_threads(score_speaker, speakers))
    margins = np.stack([trial_scores.scores for trial_scores in scores_by_test])
    if rule == DecisionRule() and model.outputs_scorer_llrs:
        llrs = margins[np.less.outer(recording_indices, recording_indices)]
        rule = DecisionRule(threshold=compute_bayes_threshold(model, llrs))
    for column, speaker in enumerate(speakers):
        candidate_rows = np.flatnonzero(recording_indices != speaker.recording_index)
        best_row = candidate_rows[margins[candidate_rows, column].argmax()]
        best_trial = scores_by_test[best_row].select_speakers(np.array([column]))
        try:
            decision = decide_trial(
                model,
                speaker.description,
                best_trial,
                speaker.measures,
                rule,
                len(candidate_rows),
                StoreStatistics(),
            )
            margins[:, column] -= decision.threshold
        except UnsuitedAudio as error:
            log.warning("Warning: a speaker is not linked. %s", error)
            margins[:, column] = -np.inf
    return cluster_by_margin((margins + margins.T) / 2, recording_indices)
