"""Searching an index for the recordings in which a speaker talks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, cast

import numpy as np

from spkid.arrays import Array
from spkid.audio.streams import STANDARD_INPUT
from spkid.diarization.search.index_file import IndexFile, IndexTables
from spkid.diarization.search.scoring import score_indexed_speakers
from spkid.errors import SpkidError, UnknownName
from spkid.formats.names import normalize_unicode
from spkid.formats.rttm import Turn
from spkid.inference.enrollment import (
    EnrollmentFeatures,
    SpeakerModels,
    build_speaker_model,
    concatenate_tables,
)
from spkid.inference.enrollment_checks import check_single_speaker
from spkid.inference.model import Model, ModelSource
from spkid.inference.model_file import resolve_model_path
from spkid.inference.recognizer import Speakers, expand_audio
from spkid.inference.recording import Channel
from spkid.inference.speech_input import Speech, extract_features, load_speech
from spkid.inference.thresholds.decision import (
    DecisionRule,
    StoreStatistics,
    decide_trial,
    warn_of_high_offset,
)
from spkid.inference.thresholds.enrollment_quality import measure_enrollment
from spkid.inference.thresholds.rates import Rate
from spkid.inference.trial_scoring import TrialScores
from spkid.parallel import use_threads

MIN_RESULT_COUNT = 20
"""Without `top`, rejected recordings fill a query's results up to this count."""
QUERY_BATCH_SIZE = 64
"""The number of queries that share one pass over the index. Their scores are held in memory."""


@dataclass(frozen=True)
class SearchResult:
    """A recording's best `score` for a `query`, and the `threshold` that decides whether it is `accepted`.

    `turns` are those of its accepted speakers, or else of its best one.
    """

    query: str
    path: str
    turns: list[Turn]
    score: float
    accepted: bool
    threshold: float


class _Query(NamedTuple):
    """A query as the enrollment side of a trial."""

    name: str
    speaker_model: SpeakerModels
    measures: Array
    statistics: StoreStatistics


class _IndexScores(NamedTuple):
    """One query's scores against all the indexed speakers, with each one's recording digest and label."""

    digests: list[int]
    labels: list[str]
    trial_scores: TrialScores


class _RecordingMatch(NamedTuple):
    """The trial of a recording's best speaker, and the labels of the speakers whose turns are reported."""

    score: float
    is_accepted: bool
    threshold: float
    labels: set[str]


def search(
    index: str | os.PathLike[str],
    *queries: Speech | Iterable[Speech],
    speakers: Speakers | str | os.PathLike[str] | None = None,
    model: ModelSource | None = None,
    far: Rate | None = None,
    threshold: float | None = None,
    top: int | None = None,
    channel: Channel = None,
) -> list[SearchResult]:
    """Return the recordings of `index` that match each of `queries`, all in descending order of score.

    A query is a name in the store `speakers`, or one speaker's audio: a recording, an embedding, a directory
    or a collection. It gets its `top` best recordings; by default all the accepted, and at least 20. `far` is
    the rate at which another speaker is accepted, as in `verify`. `model` is needed if its file has moved.
    """
    rule = DecisionRule(far, threshold)
    if not queries:
        raise SpkidError("Give at least one query.")
    if top is not None and top < 1:
        raise SpkidError(f"Expected `top` of at least 1, got {top}.")
    if model is None:
        model = speakers.model if isinstance(speakers, Speakers) else _load_index_model(index)
    model = Model.from_source(model)
    index_file = IndexFile(index, model)
    rule.check_model(model)
    if speakers is not None:
        speakers = Speakers(model, speakers.store.path if isinstance(speakers, Speakers) else speakers)
    results = []
    with use_threads(1):  # The matrix products are too small for BLAS threads.
        loaded_queries = [_load_query(model, query, speakers, channel, rule) for query in queries]
        for batch in batched(loaded_queries, QUERY_BATCH_SIZE, strict=False):
            with index_file.open_tables() as tables:
                for query, scores in zip(batch, _score_index(model, tables, batch)):
                    results += _run_query(model, tables, query, scores, rule, top)
    return sorted(results, key=lambda result: -result.score)


def _load_index_model(index: str | os.PathLike[str]) -> Model:
    with IndexFile(index).open_tables() as tables:
        model_path = os.fsdecode(tables.read_header().model_path)
    if not resolve_model_path(model_path).exists():
        raise SpkidError(f"{index} was made with {model_path}, which no longer exists. Give it with --model.")
    return Model(model_path)


def _load_query(
    model: Model,
    query: Speech | Iterable[Speech],
    speakers: Speakers | None,
    channel: Channel,
    rule: DecisionRule,
) -> _Query:
    """Load an enrolled speaker if `query` is their name, and otherwise enroll its audio in memory."""
    if isinstance(query, str):
        name = normalize_unicode(query).strip()
        is_path = query == STANDARD_INPUT or os.path.lexists(query)
        if speakers and (not is_path or speakers.store.has_speaker(name)):
            return _load_enrolled_query(speakers, name, rule)
        if not is_path:
            raise UnknownName(f"{query} does not exist. If it is an enrolled name, give --speakers.")
    sources = list(expand_audio([query]))
    if not sources:
        raise SpkidError("A query needs at least one recording.")
    items = load_speech(model, sources, channel=channel, is_enrollment=True)
    name = os.fspath(query) if isinstance(query, str | os.PathLike) else items[0].name
    check_single_speaker(model, items)
    features = extract_features(model, items)
    measures = measure_enrollment(model, features)
    warn_of_high_offset(model, name, measures)
    return _Query(name, build_speaker_model(model, name, features), measures, StoreStatistics())


def _load_enrolled_query(speakers: Speakers, name: str, rule: DecisionRule) -> _Query:
    speaker_model = speakers.store.read_speaker_model(name)
    features = EnrollmentFeatures.from_tables(speakers.store.read_enrollment_tables(name))
    # `verify` measures the test's channel in place of an unknown one, but an index has no audio.
    if rule.uses_rate and speakers.model.uses_offsets and "channel" not in features.recordings:
        raise SpkidError(
            f"{speakers.store.path} has no measures of the channel of {name}, which a search's threshold "
            "needs. Enrol them again from audio with --replace, or give --threshold."
        )
    return _Query(
        name, speaker_model, measure_enrollment(speakers.model, features), speakers.get_statistics()
    )


def _run_query(
    model: Model,
    tables: IndexTables,
    query: _Query,
    scores: _IndexScores,
    rule: DecisionRule,
    top: int | None,
) -> list[SearchResult]:
    """Return the results of one query, in descending order of score."""
    matches: dict[int, _RecordingMatch] = {}
    for digest, match in _iterate_ranked_speakers(model, query, scores, rule):
        if not match.is_accepted and len(matches) >= (top or MIN_RESULT_COUNT):
            break
        best_match = matches.setdefault(digest, match)
        if match.is_accepted:
            best_match.labels.update(match.labels)
    results = []
    for digest, match in list(matches.items())[:top]:
        paths, turns = tables.read_recording(digest)
        turns = [turn for turn in turns if turn.speaker in match.labels]
        results += [
            SearchResult(query.name, path, turns, match.score, match.is_accepted, match.threshold)
            for path in paths
        ]
    return results[:top]


def _score_index(model: Model, tables: IndexTables, queries: Sequence[_Query]) -> Iterator[_IndexScores]:
    """Read the index once, and yield the scores of each of `queries`, or nothing if it has no speakers."""
    speaker_models = concatenate_tables([query.speaker_model for query in queries])
    digests: list[int] = []
    labels: list[str] = []
    batch_scores = []
    for batch in tables.iterate_speakers():
        digests += batch.digests
        labels += batch.labels
        batch_scores.append(score_indexed_speakers(model, speaker_models, batch.embeddings))
    for query_scores in zip(*batch_scores):
        yield _IndexScores(digests, labels, _concatenate_scores(query_scores))


def _iterate_ranked_speakers(
    model: Model, query: _Query, scores: _IndexScores, rule: DecisionRule
) -> Iterator[tuple[int, _RecordingMatch]]:
    """Yield each indexed speaker's recording digest and decision, the best first."""
    digests, labels, trial_scores = scores
    for row in np.argsort(-trial_scores.scores, kind="stable"):
        trial = trial_scores.select_speakers(np.array([row]))
        decision = decide_trial(model, query.name, trial, query.measures, rule, 1, query.statistics)
        threshold = cast(float, decision.threshold)  # Only a closed-set identification has none.
        yield (
            digests[row],
            _RecordingMatch(float(trial.scores[0]), decision.is_accepted, threshold, {labels[row]}),
        )


def _concatenate_scores(batches: Sequence[TrialScores]) -> TrialScores:
    llrs = [batch.llrs for batch in batches if batch.llrs is not None]
    return TrialScores(
        np.concatenate([batch.scores for batch in batches]), np.concatenate(llrs) if llrs else None
    )
