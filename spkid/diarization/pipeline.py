"""The diarization pipeline: segmentation, embedding extraction, clustering and resegmentation."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.audio.clips import MAX_OVERSHOOT_SECONDS
from spkid.audio.streams import resolve_audio_path
from spkid.audio.waveform import Waveform
from spkid.clustering.speaker_count import SpeakerCountRange, make_speaker_count_range
from spkid.diarization.channels import label_by_channel
from spkid.diarization.clustering import cluster_segments
from spkid.diarization.embedding import Segmentation, extract_supervectors, extract_system_embeddings
from spkid.diarization.frame_labels import NO_SPEAKER, FrameLabels, compute_speaker_durations
from spkid.diarization.intervals import compute_union
from spkid.diarization.neural_segmentation import segment_with_network
from spkid.diarization.resegmentation import expand_segment_labels, resegment_by_track, resegment_with_gmm
from spkid.diarization.vad_segmentation import segment_with_vad
from spkid.errors import SpkidError
from spkid.features.extractor import Features
from spkid.formats.rttm import TimeSpan, Turn
from spkid.inference.hyperparameters import Hyperparameters, find_neural_systems
from spkid.inference.model import Model
from spkid.inference.recording import Audio, Channel, Recording, load_speaker_channels
from spkid.inference.scorer_capabilities import HasFixedEmbeddingSpace
from spkid.models.gmm.ubm import Ubm
from spkid.models.neural.segmentation import load_segmentation_network
from spkid.parallel import use_threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diarizer[S: Segmentation]:
    """The replaceable stages of diarization, which share a segmentation of type `S`."""

    segmenter: Callable[[Waveform, Array | None], S | None]
    """(waveform, known speech regions) -> segmentation, or None without speech."""
    embedding_extractor: Callable[[Recording, S], Array]
    """(recording, segmentation) -> embeddings [segments, dimension]."""
    resegmenter: Callable[[S, Array, SpeakerCountRange, Hyperparameters], FrameLabels]
    """(segmentation, segment labels, speaker count, hyperparameters) -> frame labels."""
    hyperparameters: Hyperparameters
    """Those of the stages after the embedding extractor."""
    adapts_plda: bool = True
    """Whether the scale of the embeddings is unknown, and so estimated from each recording."""

    def label_frames(
        self, recording: Recording, count_range: SpeakerCountRange, speech_regions: Array | None = None
    ) -> FrameLabels | None:
        """Run the stages on `recording`, or return None if it has no speech.

        `speech_regions` [regions, 2], in seconds, replace the segmenter's VAD.
        """
        segmentation = self.segmenter(recording.waveform, speech_regions)
        if segmentation is None:
            return None
        embeddings = self.embedding_extractor(recording, segmentation)
        return self.assign_speakers(segmentation, embeddings, count_range)

    def assign_speakers(
        self, segmentation: S, embeddings: Array, count_range: SpeakerCountRange
    ) -> FrameLabels:
        """Cluster the `embeddings` of the segments, and resegment."""
        labels = cluster_segments(
            segmentation, embeddings, count_range, self.hyperparameters, self.adapts_plda
        )
        return self.resegmenter(segmentation, labels, count_range, self.hyperparameters)


class Diarization(NamedTuple):
    """The result of diarizing one recording."""

    turns: list[Turn]
    recordings_by_speaker: dict[str, Recording]
    """The speaker's channel if they have one to themselves, or else the whole recording."""


def build_diarizer(model: Model) -> Diarizer[Any]:
    """Choose the stages by what the systems of `model` have: a neural network, a UBM or another embedding.

    This downloads the segmentation network if the stages need it.
    """
    systems = [system for system in model.systems if not system.scorer.uses_text]
    embedding_systems = [system for system in systems if system.scorer.uses_embeddings]
    segment_seconds = model.hyperparameters.segment_seconds
    if neural_systems := find_neural_systems(systems):
        load_segmentation_network()
        system = max(neural_systems, key=lambda system: isinstance(system.scorer, HasFixedEmbeddingSpace))
        return Diarizer(
            segmenter=partial(segment_with_network, segment_seconds=segment_seconds),
            embedding_extractor=partial(extract_system_embeddings, system=system),
            resegmenter=resegment_by_track,
            hyperparameters=model.hyperparameters,
            adapts_plda=not isinstance(system.scorer, HasFixedEmbeddingSpace),
        )
    if ubm_systems := [system for system in systems if Ubm in system]:
        ubm = ubm_systems[0].get_method(Ubm).gmm
        return Diarizer(
            segmenter=partial(
                segment_with_vad,
                segment_seconds=segment_seconds,
                front_end=ubm_systems[0].get_method(Features),
            ),
            embedding_extractor=partial(extract_supervectors, ubm=ubm),
            resegmenter=partial(resegment_with_gmm, ubm=ubm),
            hyperparameters=model.hyperparameters,
        )
    if embedding_systems:
        return Diarizer(
            segmenter=partial(segment_with_vad, segment_seconds=segment_seconds),
            embedding_extractor=partial(extract_system_embeddings, system=embedding_systems[0]),
            resegmenter=expand_segment_labels,
            hyperparameters=model.hyperparameters,
        )
    raise SpkidError(
        f"Cannot diarize with {model.path}: it needs a text-independent model with a UBM or with embeddings."
    )


def diarize(
    model: Model | str | os.PathLike[str],
    audio: Audio,
    num_speakers: int | None = None,
    channel: Channel = None,
    *,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: Sequence[TimeSpan] | None = None,
    jobs: int | None = None,
) -> list[Turn]:
    """Return the turns of `speaker1`, `speaker2` and so on, sorted by start time.

    `num_speakers` is the exact speaker count; `min_speakers` and `max_speakers` bound an unknown one.
    `speech` has the start and the end of each speech region in seconds, if those are known. `jobs` is the
    number of threads, by default one for each CPU.
    """
    count_range = make_speaker_count_range(num_speakers, min_speakers, max_speakers)
    with use_threads(jobs):
        return diarize_audio(Model.from_source(model), audio, count_range, speech, channel).turns


def diarize_audio(
    model: Model,
    audio: Audio,
    count_range: SpeakerCountRange,
    speech: Sequence[TimeSpan] | None = None,
    channel: Channel = None,
) -> Diarization:
    """Diarize `audio`: by channel if each channel has one speaker, or else on the mix of the channels."""
    audio = audio if isinstance(audio, tuple) else resolve_audio_path(audio)
    recording = Recording.from_audio(audio, channel=channel, one_voice=False)
    speech_regions = None if speech is None else _make_speech_regions(speech, recording)
    diarizer = build_diarizer(model)
    channels = load_speaker_channels(audio) if channel is None else []
    frame_labels, is_by_channel = _label_recording(diarizer, recording, channels, count_range, speech_regions)
    duration_seconds = recording.audio_info.seconds
    max_pause_seconds = diarizer.hyperparameters.max_pause_seconds
    turns = (
        sorted(frame_labels.to_turns(duration_seconds, speech_regions, max_pause_seconds))
        if frame_labels
        else []
    )
    if not turns:
        log.warning("%s: no speech was found.", recording.name)
        return Diarization([], {})

    # Speakers are numbered by channel, or else in order of first appearance.
    labels = list(compute_speaker_durations(turns))
    if is_by_channel:
        labels.sort()
    if len(labels) < count_range.min_speakers:
        log.warning(
            "%s: expected at least %d speakers, but its speech is only enough for %d.",
            recording.name,
            count_range.min_speakers,
            len(labels),
        )
    names = {label: f"speaker{number}" for number, label in enumerate(labels, 1)}
    return Diarization(
        turns=[turn._replace(speaker=names[turn.speaker]) for turn in turns],
        recordings_by_speaker={
            name: channels[int(label)] if is_by_channel else recording for label, name in names.items()
        },
    )


def _make_speech_regions(speech: Sequence[TimeSpan], recording: Recording) -> Array:
    """Validate the user's `speech` intervals, and return their union."""
    duration_seconds = recording.audio_info.seconds
    for start, end in speech:
        if not 0 <= start <= end:
            raise SpkidError(f"A speech region needs 0 <= start <= end in seconds, not {start:g} to {end:g}.")
        if start > duration_seconds + MAX_OVERSHOOT_SECONDS:
            raise SpkidError(
                f"{recording.name} lasts {duration_seconds:g} s, but a speech region starts at {start:g}. "
                "Give the regions in seconds."
            )
    return compute_union(speech)


def _label_recording(
    diarizer: Diarizer[Any],
    mix: Recording,
    channels: Sequence[Recording],
    count_range: SpeakerCountRange,
    speech_regions: Array | None,
) -> tuple[FrameLabels | None, bool]:
    """Return the frame labels, and whether they are indices of `channels`, which each have one speaker."""
    channel_labels, cluster_count = _diarize_channels(diarizer, channels, count_range, speech_regions)
    if channel_labels and cluster_count <= len(channels):
        return channel_labels, True
    mix_labels = diarizer.label_frames(mix, count_range, speech_regions)
    # Less than two whole segments is too little evidence to give up the channels.
    min_seconds = 2 * diarizer.hyperparameters.segment_seconds
    if not channel_labels or not mix_labels or mix_labels.count_speakers(min_seconds) > len(channels):
        return mix_labels, False
    # The mix has no third speaker, so a channel's extra cluster is its speaker again, or a distant voice.
    labels = np.where(mix_labels.labels[:, :1] == NO_SPEAKER, NO_SPEAKER, channel_labels.labels)
    return replace(channel_labels, labels=labels), True


def _diarize_channels(
    diarizer: Diarizer[Any],
    channels: Sequence[Recording],
    count_range: SpeakerCountRange,
    speech_regions: Array | None,
) -> tuple[FrameLabels | None, int]:
    """Return the result of `label_by_channel`, or no labels unless each of `channels` can be one speaker."""
    if not count_range.min_speakers <= len(channels) <= count_range.max_speakers:
        return None, 0
    channel_count_range = SpeakerCountRange(1, count_range.max_speakers - len(channels) + 1)
    channel_labels = []
    for channel in channels:
        frame_labels = diarizer.label_frames(channel, channel_count_range)
        if not frame_labels or not frame_labels.count_speakers():
            return None, 0
        channel_labels.append(frame_labels)
    return label_by_channel(channel_labels, [channel.waveform for channel in channels], speech_regions)
