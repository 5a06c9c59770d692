"""An audit of a corpus's speaker labels against its embeddings.

Cosines differ between models and channels, so each threshold is on a scale that the corpus gives: 0 is the
typical cosine between two speakers, and 1 that within a speaker. The majority of the labels must be right.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, encode_labels, group_rows, make_text_column
from spkid.audio.clips import Clip
from spkid.clustering.agglomerative import (
    compute_between_cosine,
    compute_cluster_similarities,
)
from spkid.clustering.llr_linkage import cluster_recordings, merge_clusters
from spkid.clustering.plda import SphericalPlda
from spkid.clustering.speaker_count import SpeakerCountRange
from spkid.corpora.field_values import UNLABELED_SPEAKER
from spkid.errors import SpkidError
from spkid.inference.batch.embedding import BatchEmbeddingExtractor, Skipped
from spkid.inference.model import ModelSource
from spkid.inference.recording import Channel
from spkid.parallel import use_threads

EFFECTIVE_DIMENSION = 30
MERGE_DRIFT = 0.1
SPLIT_DRIFT = 0.25
"""The PLDA's drift variance relative to the speaker's, for joining two names and for splitting one. Each is
conservative, so that neither similar speakers nor one speaker's sessions are reported."""
MIN_LOG_ODDS = 4
"""The evidence that a finding about names needs."""
MISLABEL_MARGIN = 0.1
"""A recording is suspect if it is this much more similar to another speaker than to its own."""
OUTLIER_THRESHOLD = 0.3
"""A recording below it against its own speaker is suspect, even if no other speaker is similar."""
RELABEL_THRESHOLD = 0.45
"""A suspect recording above it against another speaker is attributed to that speaker."""
MIN_CLUSTER_SIZE = 2
MIN_CLUSTER_FRACTION = 0.15
"""Of a name's recordings, for a cluster to count as a speaker."""


@dataclass(frozen=True)
class Suspect:
    """A recording that is probably not of `speaker`. `likelier` is empty if no other speaker matches."""

    utterance: str
    clip: Clip
    speaker: str
    likelier: str


@dataclass(frozen=True)
class Audit:
    """The findings among a number of `recordings`."""

    recordings: int
    mislabelled: list[Suspect]
    """In descending order of confidence."""
    one_voice: list[list[str]]
    """The sets of names that are one speaker."""
    two_voices: dict[str, list[list[str]]]
    """For a name that covers several speakers, the utterances of each."""
    skipped: list[Skipped]


class _CosineScale(NamedTuple):
    """The typical cosine between two speakers, and how far above it the cosine within a speaker is."""

    origin: float
    unit: float

    def to_cosine(self, value: float) -> float:
        return self.origin + value * self.unit

    def to_plda(self, relative_drift: float) -> SphericalPlda:
        """Return the model that has these typical cosines, and this ratio of drift to speaker variance."""
        return SphericalPlda.from_cosines(self.origin, self.to_cosine(1), relative_drift, EFFECTIVE_DIMENSION)


def _estimate_cosine_scale(embeddings: Array, labels: Array) -> _CosineScale:
    sizes = np.bincount(labels)
    if len(sizes) < 2 or sizes.max() < 2:
        raise SpkidError("A label audit needs two speakers, and one with two usable recordings.")
    between = compute_between_cosine(embeddings, labels)
    within = float(np.nanmedian(compute_cluster_similarities(embeddings, labels)[0]))
    # Among few speakers, two names of one speaker raise the mean between speakers.
    origin = min(between, within / 3)
    return _CosineScale(origin, max(within - origin, 1e-6))


def _merge_labels(embeddings: Array, labels: Array, plda: SphericalPlda) -> Array:
    """Return each label's speaker [labels]."""
    statistics = plda.compute_statistics(embeddings, np.ones(len(labels))).pool(labels)
    return merge_clusters(plda, statistics, SpeakerCountRange(), lambda *_: -MIN_LOG_ODDS)


def _find_large_clusters(embeddings: Array, plda: SphericalPlda) -> list[Array]:
    """Return the rows of each cluster that counts as a speaker, largest first."""
    if not len(embeddings):
        return []
    clusters = group_rows(cluster_recordings(plda, embeddings, SpeakerCountRange(), -MIN_LOG_ODDS))
    min_size = max(MIN_CLUSTER_SIZE, MIN_CLUSTER_FRACTION * len(embeddings))
    return [rows for rows in sorted(clusters, key=len, reverse=True) if len(rows) >= min_size]


def audit(
    model: ModelSource, corpus: str | os.PathLike[str], channel: Channel = None, jobs: int | None = None
) -> Audit:
    """Find the mislabelled recordings of `corpus`, the names of one speaker, and the names of several."""
    extractor = BatchEmbeddingExtractor.from_inputs(model, [corpus], channel, needs_speakers=True)
    extractor.utterances = [
        utterance for utterance in extractor.utterances if utterance.speaker != UNLABELED_SPEAKER
    ]
    if len({utterance.speaker for utterance in extractor.utterances}) < 2:
        raise SpkidError(f"A label audit needs two speakers, and {corpus} has fewer.")
    with use_threads(jobs):
        utterances, embeddings = extractor.extract_normalized_matrix()
        names, labels = encode_labels(make_text_column(utterance.speaker for utterance in utterances))
        scale = _estimate_cosine_scale(embeddings, labels)
        speaker_by_label = _merge_labels(embeddings, labels, scale.to_plda(MERGE_DRIFT))
        within, nearest_speakers, between = compute_cluster_similarities(embeddings, speaker_by_label[labels])
    label_sizes = np.bincount(labels)
    names_by_speaker = [
        names[speaker_labels[np.argsort(-label_sizes[speaker_labels], kind="stable")]].tolist()
        for speaker_labels in group_rows(speaker_by_label)
    ]
    is_outlier = within < scale.to_cosine(OUTLIER_THRESHOLD)
    is_suspect = is_outlier | (between - within > MISLABEL_MARGIN * scale.unit)
    is_relabelled = is_suspect & (between > scale.to_cosine(RELABEL_THRESHOLD))

    split_names = {}
    for name, label_rows in zip(names.tolist(), group_rows(labels)):
        rows = label_rows[~is_relabelled[label_rows]]
        clusters = _find_large_clusters(embeddings[rows], scale.to_plda(SPLIT_DRIFT))
        if len(clusters) > 1:
            split_names[name] = [[utterances[row].name for row in rows[cluster]] for cluster in clusters]

    suspects = []
    for row in sorted(np.flatnonzero(is_suspect).tolist(), key=lambda row: within[row] - between[row]):
        utterance = utterances[row]
        likelier_name = names_by_speaker[nearest_speakers[row]][0] if is_relabelled[row] else ""
        suspects.append(Suspect(utterance.name, utterance.clip, utterance.speaker, likelier_name))
    merged_names = [speaker_names for speaker_names in names_by_speaker if len(speaker_names) > 1]
    return Audit(len(utterances), suspects, merged_names, split_names, extractor.skipped)
