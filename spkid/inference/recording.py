"""`Recording`: audio from a file or from an array, in the form that a system takes."""

import os
from collections.abc import Buffer, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from spkid.arrays import Array, make_text_column, ragged
from spkid.audio.clips import MIN_CLIP_SECONDS, Clip, parse_channel
from spkid.audio.directories import list_audio_files
from spkid.audio.probe import (
    AudioInfo,
    find_clip_voice_channels,
    probe_clip,
    probe_samples,
    select_analysis_segments,
)
from spkid.audio.quality import (
    QUALITY_SAMPLE_RATE,
    QualityMeasures,
    compute_channel_powers,
    compute_quality_measures,
    find_voice_channels,
)
from spkid.audio.samples import convert_to_frames, downmix_channels
from spkid.audio.streams import EncodedAudio, resolve_audio_path
from spkid.audio.waveform import Waveform
from spkid.core.data import Data
from spkid.errors import NotAudio, SpkidError, UnsuitedAudio

Audio = EncodedAudio | tuple[Array, int]
"""A path, bytes, a file object, or samples and their rate, as `soundfile.read` returns them."""
Channel = str | int | None
"""A channel's index or name, or None for the mix of all channels."""
EXCERPT_SECONDS = 30


@dataclass(frozen=True)
class Recording:
    """One channel of probed audio. `name` identifies it in messages, and `text` is what it claims to say."""

    name: str
    waveform: Waveform
    audio_info: AudioInfo
    text: str = ""
    speech_start_seconds: float = 0

    @classmethod
    def from_audio(
        cls, audio: Audio | Clip, text: str = "", channel: Channel = None, one_voice: bool = True
    ) -> Recording:
        """Open and validate `audio`. With `one_voice`, refuse to mix channels that carry different voices."""
        channel_index = parse_channel(channel)
        if not isinstance(audio, tuple):
            path = resolve_audio_path(audio)
            if os.path.isdir(path):
                file_count = len(list_audio_files(path))
                raise NotAudio(f"{path}: it is a directory of {file_count:,} recordings. Name one.")
            audio = Clip(path, channel=channel_index)
        if isinstance(audio, Clip):
            audio_info = probe_clip(audio, one_voice)
            return cls(str(audio), Waveform(audio, audio_info.rate, audio_info.seconds), audio_info, text)
        if len(audio) != 2:
            raise TypeError(f"Expected a pair (samples, rate), got a tuple of length {len(audio)}.")
        rate = audio[1]
        samples = _select_channel(convert_to_frames(*audio), rate, channel_index, one_voice)
        return cls("the samples", Waveform.from_samples(samples, rate), probe_samples(samples, rate), text)

    def cut_excerpt(self) -> Waveform:
        """Return at most `EXCERPT_SECONDS` from the start of the speech, which suffice to measure quality."""
        start = max(min(self.speech_start_seconds, self.waveform.seconds - EXCERPT_SECONDS), 0)
        return self.waveform.part(start, start + EXCERPT_SECONDS)

    def measure_quality(self) -> QualityMeasures:
        """Return the quality measures of the excerpt."""
        return compute_quality_measures(self.cut_excerpt().samples(QUALITY_SAMPLE_RATE))

    def measure_channel(self) -> tuple[float, float, float]:
        """Return the SNR, the crest factor and the decay of the excerpt, in dB."""
        quality = self.measure_quality()
        return quality.snr_db, quality.crest_factor_db, quality.decay_db

    def cut_segment(self, start: float, end: float) -> Recording:
        """Return the segment from `start` to `end` seconds."""
        seconds = self.audio_info.seconds
        if not 0 <= start <= min(end, seconds) - MIN_CLIP_SECONDS:
            raise SpkidError(
                f"{self.name} lasts {seconds:g} s, and has no audio from {start:g} to {end:g} s."
            )
        waveform = self.waveform.part(start, end)
        return replace(self, waveform=waveform, audio_info=self.audio_info._replace(seconds=waveform.seconds))

    def to_data(self) -> Data:
        """Return a table of one row, with the columns that a corpus gives a system."""
        return make_recording_table([self])


def make_recording_table(recordings: Sequence[Recording]) -> Data:
    """Return a table of `recordings`, with the columns that a corpus gives a system."""
    return Data.from_columns(
        {
            "utterance": make_text_column(recording.name for recording in recordings),
            "speaker": make_text_column([""] * len(recordings)),
            "model": make_text_column([""] * len(recordings)),
            "text": make_text_column(recording.text for recording in recordings),
            "original": ragged(recording.waveform for recording in recordings),
            "seconds": np.array([recording.audio_info.seconds for recording in recordings]),
            "opening": np.array([recording.audio_info.prefix_digest for recording in recordings]),
            "sound": np.arange(len(recordings)),
        }
    )


def _find_array_voice_channels(frames: Array, rate: int) -> list[int]:
    """Return the channels of `frames` [samples, channels] that carry different voices, if any do."""
    if frames.shape[1] == 1:
        return []
    segments = [
        frames[start : start + length] for start, length in select_analysis_segments(len(frames), rate)
    ]
    return find_voice_channels(
        np.concatenate([compute_channel_powers(segment, rate) for segment in segments])
    )


def _select_channel(frames: Array, rate: int, channel_index: int, one_voice: bool) -> Array:
    """Return one channel of `frames` [samples, channels], or their mix if `channel_index` is negative."""
    if channel_index >= frames.shape[1]:
        raise UnsuitedAudio(
            f"The samples have no channel {channel_index}: they have {frames.shape[1]}, counted from 0."
        )
    if channel_index >= 0:
        return np.ascontiguousarray(frames[:, channel_index])
    if one_voice and _find_array_voice_channels(frames, rate):
        raise UnsuitedAudio(
            "The channels of these samples carry different voices. Choose one with `channel`."
        )
    return downmix_channels(frames)


def load_speaker_channels(audio: str | tuple[Array, int]) -> list[Recording]:
    """Return a recording for each channel with its own voice if there are exactly two, and otherwise none."""
    if isinstance(audio, tuple):
        channels = _find_array_voice_channels(convert_to_frames(*audio), audio[1])
    else:
        channels = find_clip_voice_channels(Clip(audio))
    if len(channels) != 2:
        return []
    return [Recording.from_audio(audio, channel=channel) for channel in channels]


def _is_samples_and_rate(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Number)


def flatten_audio_inputs(inputs: Iterable[Any]) -> Iterator[Audio]:
    """Yield each path, file, buffer or pair (samples, rate) in `inputs`, which may nest other iterables."""
    for item in inputs:
        is_single_input = isinstance(item, str | Buffer | np.ndarray) or hasattr(item, "read")
        if _is_samples_and_rate(item):
            yield tuple(item)
        elif isinstance(item, Iterable) and not is_single_input:
            yield from flatten_audio_inputs(item)
        else:
            yield item
