"""Splitting of samples into frames."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np

from spkid.arrays import Array


def split_into_frames(
    blocks: Iterable[Array],
    window_samples: int,
    hop_samples: int,
    preemphasis: float = 0,
    extends_dc: bool = False,
) -> Iterator[Array]:
    """Yield pre-emphasized frames [frames, window_samples], as strided views, for a stream of `blocks`.

    The last frame is padded, and a signal shorter than a window gives one frame. Beyond its ends the signal
    is zero or, with `extends_dc`, keeps its level, so that a DC offset causes no click.
    """
    empty_block = np.empty(0, np.float32)
    carried_samples = empty_block
    previous_sample = None
    min_frame_count = 1
    nonempty_blocks = (block for block in blocks if len(block))
    for block, next_block in pairwise(chain(nonempty_blocks, [empty_block])):
        sample_count = len(carried_samples) + len(block)
        if len(next_block):
            frame_count = max((sample_count - window_samples) // hop_samples + 1, 0)
        else:
            frame_count = max(-((window_samples - sample_count) // hop_samples) + 1, min_frame_count)
        last_frame_start = (frame_count - 1) * hop_samples
        samples = np.empty(max(sample_count, last_frame_start + window_samples), np.float32)
        samples[: len(carried_samples)] = carried_samples

        if previous_sample is None:
            previous_sample = block[0] * extends_dc
        emphasized = samples[len(carried_samples) : sample_count]
        np.multiply(block[:-1], -preemphasis, out=emphasized[1:])
        emphasized[0] = -preemphasis * previous_sample
        emphasized += block

        if frame_count:
            if len(samples) > sample_count:
                last_frame = samples[last_frame_start:sample_count]
                samples[sample_count:] = np.add.reduce(last_frame) / len(last_frame) if extends_dc else 0
            min_frame_count = 0
            strides = (samples.itemsize * hop_samples, samples.itemsize)
            yield np.ndarray((frame_count, window_samples), np.float32, samples, strides=strides)
        carried_samples = samples[frame_count * hop_samples : sample_count]
        previous_sample = block[-1]


def split_into_disjoint_frames(samples: Array, frame_samples: int) -> Array:
    """Reshape `samples` to [frames, frame_samples], repeating the last sample to fill the last frame."""
    return np.pad(samples, (0, -len(samples) % frame_samples), "edge").reshape(-1, frame_samples)
