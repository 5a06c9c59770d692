"""Files with several audio tracks, whose channels are numbered across the tracks."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from spkid.arrays import Array

MIN_DUPLICATE_CORRELATION = 0.98
MAX_CODEC_DELAY_SECONDS = 0.1


def compute_channel_ranges(track_channel_counts: Sequence[int]) -> list[range]:
    """Return the channel indices of each track."""
    ends = accumulate(track_channel_counts)
    return [range(end - count, end) for count, end in zip(track_channel_counts, ends)]


def describe_tracks(track_channel_counts: Sequence[int]) -> str:
    """Return the end of an error message that lists the channels of each track, if there are several."""
    descriptions = []
    for number, channels in enumerate(compute_channel_ranges(track_channel_counts), 1):
        channel_text = (
            f"channels {channels[0]} to {channels[-1]}" if len(channels) > 1 else f"channel {channels[0]}"
        )
        descriptions.append(f"track {number} is {channel_text}")
    return f" (audio {', '.join(descriptions)})" if descriptions else ""


def remove_duplicate_tracks(frames: Array, track_channel_counts: Sequence[int], rate: int) -> Array:
    """Return `frames` without the tracks that repeat an earlier one.

    Codecs have different delays, so a mix of two encodings of one signal has a comb filter.
    """
    max_lag = round(MAX_CODEC_DELAY_SECONDS * rate)
    distinct_signals: list[Array] = []
    distinct_channels: list[int] = []
    for channels in compute_channel_ranges(track_channel_counts):
        signal = frames[:, channels].mean(axis=1)
        signal -= signal.mean()
        if not any(_is_delayed_copy(signal, other, max_lag) for other in distinct_signals):
            distinct_signals.append(signal)
            distinct_channels += channels
    return frames[:, distinct_channels]


def _is_delayed_copy(signal: Array, other: Array, max_lag: int) -> bool:
    from scipy.fft import irfft, next_fast_len, rfft

    fft_size = next_fast_len(len(signal) + 2 * max_lag, real=True)
    correlation = irfft(rfft(signal, fft_size) * rfft(other, fft_size).conj(), fft_size)
    peak = correlation[np.arange(-max_lag, max_lag + 1)].max()
    return bool(peak > MIN_DUPLICATE_CORRELATION * np.linalg.norm(signal) * np.linalg.norm(other))
