"""Speaker recognition against a store: enrollment, verification and open-set identification."""

import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from spkid.arrays import Array, Arrays
from spkid.audio.clips import MAX_OVERSHOOT_SECONDS, Clip, parse_channel
from spkid.audio.directories import list_audio_files
from spkid.audio.samples import convert_to_frames
from spkid.audio.streams import resolve_audio_path
from spkid.errors import SpkidError, UnknownName
from spkid.inference.enrollment import EnrollmentFeatures, build_speaker_model
from spkid.inference.enrollment_checks import check_added_speaker, check_no_duplicates, check_single_speaker
from spkid.inference.hyperparameters import find_neural_systems
from spkid.inference.model import Model, ModelSource
from spkid.inference.recording import Channel, flatten_audio_inputs
from spkid.inference.saved_embeddings import Embedding, LoadedSpeech
from spkid.inference.speaker_store import (
    Enrolled,
    SpeakerRecord,
    Store,
    normalize_new_speaker_name,
    normalize_speaker_name,
)
from spkid.inference.speech_input import (
    Speech,
    extract_features,
    load_speech,
)
from spkid.inference.thresholds.decision import (
    Decision,
    DecisionRule,
    StoreStatistics,
    decide_trial,
    warn_of_high_offset,
)
from spkid.inference.thresholds.enrollment_quality import complete_measures, measure_enrollment
from spkid.inference.thresholds.rates import Rate
from spkid.inference.thresholds.store_offset import compute_store_offset
from spkid.inference.trial_scoring import (
    TrialScores,
    compute_test_outputs,
    score_recording,
    score_test_outputs,
)
from spkid.parallel import map_in_threads, use_threads


@dataclass(frozen=True)
class Verdict:
    """The result of a verification, which is true if the claim is accepted.

    `extrapolated` means that too few held-out trials support the `threshold` at the false-accept rate `far`,
    which is None if the threshold was given. `llr` is the calibrated log-likelihood ratio.
    """

    name: str
    accepted: bool
    score: float
    threshold: float
    far: float | None
    extrapolated: bool
    llr: float | None = None

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True)
class Match:
    """An enrolled speaker's score for a test recording."""

    name: str
    score: float


@dataclass(frozen=True)
class Identification:
    """The result of an identification, which is true if it has a `name`; that is None for an impostor.

    `ranking` has the best match first. A closed-set identification names that, with no `threshold` or `far`.
    `llr` is the best match's calibrated log-likelihood ratio.
    """

    name: str | None
    ranking: list[Match]
    threshold: float | None
    far: float | None
    extrapolated: bool
    llr: float | None = None

    def __bool__(self) -> bool:
        return self.name is not None


class _StoreCache(NamedTuple):
    """What is derived from one `revision` of a store. `measures` is filled on demand, by name."""

    revision: bytes | None
    statistics: StoreStatistics
    measures: dict[str, Array]


class StoreSnapshot(NamedTuple):
    """What an identification needs of a store: all the `speaker_models`, and the `cache`."""

    speaker_models: list[Arrays]
    cache: _StoreCache


class Speakers:
    """A model and the store of the speakers who are enrolled with it. It is thread-safe.

    `store` is the path of the store, or `":memory:"` for a temporary one.
    """

    def __init__(self, model: ModelSource, store: str | os.PathLike[str]) -> None:
        self.model = Model.from_source(model)
        self.store = Store(store, self.model.key)
        self._cache = _StoreCache(None, StoreStatistics(), {})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the paths and the hyperparameters, so that another process opens the files itself."""
        return _open_speakers, (
            self.model.path,
            self.model.contents.metadata.hyperparameters,
            self.store.path,
        )

    def enrol(
        self,
        name: str,
        *audio: Speech | Iterable[Speech],
        text: str | Sequence[str] = "",
        add: bool = False,
        replace: bool = False,
        channel: Channel = None,
        start: float = 0,
        end: float | None = None,
    ) -> Enrolled:
        """Enrol the speaker `name` on `audio`: recordings, embeddings, directories or collections of them.

        `text` is what all the recordings say, or what each does. An enrolled name needs `add`, which keeps
        their earlier audio, or `replace`. `start` and `end`, in seconds, select a segment of one recording.
        """
        name = normalize_new_speaker_name(name)
        sources = list(expand_audio(audio))
        if not sources or (add and replace):
            raise SpkidError("To enrol, give at least one recording, and either add or replace but not both.")
        if start or end is not None:
            sources = [_select_segment(sources, start, end, channel)]
        items = load_speech(self.model, sources, text, channel, is_enrollment=True)
        new_features = extract_features(self.model, items)

        def build_record(stored_tables: list[Arrays] | None) -> SpeakerRecord:
            if stored_tables and not (add or replace):
                raise SpkidError(f"{name} is already enrolled. Give --add for more audio, or --replace.")
            features = new_features
            if add:
                if not stored_tables:
                    raise UnknownName(
                        f"{name} is not enrolled, so there is nothing to add to. Leave out --add."
                    )
                features = EnrollmentFeatures.from_tables(stored_tables).concatenate_with(new_features)
            check_no_duplicates(name, features, [item.name for item in items])
            check_single_speaker(self.model, items)
            if add:
                check_added_speaker(self.model, name, self.store.read_speaker_model(name), items)
            warn_of_high_offset(self.model, name, measure_enrollment(self.model, features))
            return SpeakerRecord(build_speaker_model(self.model, name, features), features.to_tables())

        return self.store.update_speaker(name, build_record, replace)

    def verify(
        self,
        name: str,
        audio: Speech,
        text: str = "",
        far: Rate | None = None,
        channel: Channel = None,
        threshold: float | None = None,
    ) -> Verdict:
        """Decide whether `audio` is the speaker `name`, at the false-accept rate `far` or at `threshold`."""
        name = normalize_speaker_name(name)
        rule = DecisionRule(far, threshold)
        rule.check_model(self.model)
        speaker_model = self.store.read_speaker_model(name)
        (test,) = load_speech(self.model, [audio], text, channel)
        trial_scores = score_recording(self.model, speaker_model, test, self.store.path)
        decision = self._decide_trial(name, test, trial_scores, rule, self._get_cache())
        return _make_verdict(name, trial_scores, decision)

    def identify(
        self,
        audio: Speech,
        text: str = "",
        far: Rate | None = None,
        top: int = 5,
        channel: Channel = None,
        threshold: float | None = None,
        closed_set: bool = False,
    ) -> Identification:
        """Identify the speaker of `audio`, and rank the `top` best matches.

        `far` is the rate at which an impostor is taken for any speaker in the store. In its place,
        `threshold` is the score that the best match must reach, and `closed_set` always names it.
        """
        rule = DecisionRule(far, threshold, closed_set)
        (test,) = load_speech(self.model, [audio], text, channel)
        return self.identify_speech(test, rule, top)

    def read_snapshot(self) -> StoreSnapshot:
        """Read the store once, for many calls of `identify_speech`."""
        return StoreSnapshot(self.store.read_all_models(), self._get_cache())

    def identify_speech(
        self, test: LoadedSpeech, rule: DecisionRule, top: int = 5, snapshot: StoreSnapshot | None = None
    ) -> Identification:
        """Identify the speaker of a `test` that is known to hold speech, as `identify` does."""
        self._check_identification_rule(rule)
        speaker_models, cache = snapshot or self.read_snapshot()
        trial_scores = score_recording(self.model, speaker_models, test, self.store.path)
        scores = trial_scores.scores
        candidate_rows = np.flatnonzero(~np.isnan(scores))
        top_rows = candidate_rows[np.argsort(-scores[candidate_rows], kind="stable")[: max(top, 1)]]
        ranking = list(map(Match, speaker_models[0]["model"][top_rows].tolist(), scores[top_rows].tolist()))
        best_name = ranking[0].name
        cohort = trial_scores.select_speakers(candidate_rows[candidate_rows != top_rows[0]])
        decision = self._decide_trial(
            best_name, test, trial_scores.select_speakers(top_rows[:1]), rule, cache, cohort
        )
        return Identification(
            best_name if decision.is_accepted else None,
            ranking,
            decision.threshold,
            decision.far,
            decision.extrapolated,
            decision.llr,
        )

    def check_can_identify(self, rule: DecisionRule) -> None:
        """Raise the errors that every recording would get: an empty or damaged store, or a bad `rule`."""
        self.store.read_all_models()
        self._check_identification_rule(rule)

    def get_statistics(self) -> StoreStatistics:
        """Return what the store adds to a threshold."""
        return self._get_cache().statistics

    def _check_identification_rule(self, rule: DecisionRule) -> None:
        if rule.far is not None:  # By default, a model without thresholds names the best match.
            rule.check_model(self.model)

    def _get_cache(self) -> _StoreCache:
        revision = self.store.read_revision()
        cache = self._cache
        if revision != cache.revision:
            statistics = StoreStatistics(
                self.store.read_tuning(), compute_store_offset(self.model, self.store)
            )
            cache = self._cache = _StoreCache(revision, statistics, {})
        return cache

    def _decide_trial(
        self,
        name: str,
        test: LoadedSpeech,
        trial_scores: TrialScores,
        rule: DecisionRule,
        cache: _StoreCache,
        cohort: TrialScores | None = None,
    ) -> Decision:
        measures = np.empty(0)
        if self.model.uses_offsets:
            if name not in cache.measures:
                features = EnrollmentFeatures.from_tables(self.store.read_enrollment_tables(name))
                cache.measures[name] = measure_enrollment(self.model, features)
            measures = complete_measures(self.model, cache.measures[name], test)
        speaker_count = 1 if cohort is None else len(cohort.scores) + 1
        return decide_trial(
            self.model, name, trial_scores, measures, rule, speaker_count, cache.statistics, cohort
        )


def _open_speakers(model_path: Path, hyperparameters: Mapping[str, float], store_path: Path) -> Speakers:
    model = Model(model_path)
    return Speakers(model.with_hyperparameters(hyperparameters) if hyperparameters else model, store_path)


def match(
    model: ModelSource,
    first: Speech,
    second: Speech,
    text: str = "",
    far: Rate | None = None,
    channel: Channel = None,
    threshold: float | None = None,
) -> Verdict:
    """Decide whether two recordings are of one speaker, by verifying `second` against `first`."""
    model = Model.from_source(model)
    rule = DecisionRule(far, threshold)
    rule.check_model(model)
    enrollment, test = load_speech(model, [first, second], text, channel)
    name = enrollment.name
    sides = [partial(extract_features, model, [enrollment]), partial(compute_test_outputs, model, test)]
    # Only a network takes longer than threads do to start.
    with use_threads(None) if find_neural_systems(model.systems) else nullcontext():
        features, test_outputs = map_in_threads(operator.call, cast(list[Any], sides))
    measures = measure_enrollment(model, features)
    if rule.uses_rate:
        warn_of_high_offset(model, name, measures)
    speaker_model = build_speaker_model(model, name, features)
    trial_scores = score_test_outputs(model, speaker_model, test_outputs, test.name, model.path)
    decision = decide_trial(model, name, trial_scores, measures, rule, 1, StoreStatistics())
    return _make_verdict(name, trial_scores, decision)


def _make_verdict(name: str, trial_scores: TrialScores, decision: Decision) -> Verdict:
    score = float(trial_scores.scores[0])
    threshold = cast(float, decision.threshold)  # Only a closed-set identification has none.
    return Verdict(
        name, decision.is_accepted, score, threshold, decision.far, decision.extrapolated, decision.llr
    )


def _select_segment(sources: Sequence[Speech], start: float, end: float | None, channel: Channel) -> Any:
    """Return the segment of the one recording in `sources`, in a form that `load_recordings` takes."""
    source, *other_sources = sources
    if other_sources or isinstance(source, Embedding | np.ndarray):
        raise SpkidError("A start or an end needs exactly one recording. Enrol the others with --add.")
    if not (0 <= start < math.inf and (end is None or start < end < math.inf)):
        raise SpkidError(f"Expected 0 <= start < end in seconds, got start={start:g} and end={end}.")
    if not isinstance(source, tuple):
        return Clip(resolve_audio_path(source), start, -1 if end is None else end, parse_channel(channel))
    frames = convert_to_frames(*source)
    rate = source[1]
    seconds = len(frames) / rate
    end = seconds if end is None else end
    if start >= seconds or end > seconds + MAX_OVERSHOOT_SECONDS:
        raise SpkidError(f"The samples last {seconds:g} s, and have no audio from {start:g} to {end:g} s.")
    return frames[round(start * rate) : round(end * rate)], rate


def expand_audio(items: Iterable[Any]) -> Iterator[Speech]:
    """Yield each recording in `items`, which may hold directories and collections of recordings."""
    for item in flatten_audio_inputs(items):
        yield from list_audio_files(item) if isinstance(item, str | os.PathLike) else [item]
