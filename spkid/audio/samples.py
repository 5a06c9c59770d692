"""Validation, downmixing, resampling and chunking of samples in memory.

A *frame* here is one sample of each channel, as in libsndfile.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from spkid.arrays import Array
from spkid.audio.decoders.source import AudioSourceError
from spkid.errors import UnsuitedAudio

MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 384_000
MAX_CHANNEL_COUNT = 64
MAX_AMPLITUDE = 1e12
"""Its power still fits float32."""
MAX_INVERTED_CORRELATION = -0.5


@contextmanager
def report_sample_errors() -> Iterator[None]:
    """Convert an `AudioSourceError` about an array of samples to its public type."""
    try:
        yield
    except AudioSourceError as error:
        raise error.public_type(f"Cannot use these samples: {error}.") from None


def convert_to_mono(samples: Array, from_rate: int, to_rate: int) -> Array:
    """Downmix and resample `samples`, with the result that `read_clip` gives for a file of them."""
    mono_samples = downmix_channels(convert_to_frames(samples, from_rate))
    if from_rate == to_rate:
        return mono_samples
    return concatenate_chunks(list(resample_chunks([mono_samples], from_rate, to_rate)))


def convert_to_frames(samples: Array, rate: int) -> Array:
    """Return float32 [frames, channels], from mono `samples` or ones with channels on either axis."""
    samples = np.asarray(samples)
    with report_sample_errors():
        if samples.ndim not in (1, 2) or samples.dtype.kind not in "iuf" or not samples.size:
            raise AudioSourceError(
                f"expected numbers as frames or frames x channels, not {samples.dtype} {samples.shape}"
            )
        frames = samples.reshape(len(samples), -1)
        if len(frames) <= MAX_CHANNEL_COUNT < frames.shape[1]:
            frames = frames.T
        check_format_limits(rate, frames.shape[1])
        frames = frames.astype(np.float32, order="C")
        if samples.dtype.kind != "f":
            offset = 1 if samples.dtype.kind == "u" else 0
            frames = frames / 2.0 ** (_infer_bit_depth(samples) - 1) - offset
        check_finite(frames)
    return frames


def _infer_bit_depth(samples: Array) -> int:
    """Return the PCM bit depth. A wide signed type often holds less: NumPy makes int64 from any list."""
    type_depth = 8 * samples.itemsize
    if samples.dtype.kind == "u" or type_depth <= 16:
        return type_depth
    peak = max(-int(samples.min()), int(samples.max()))
    return next(depth for depth in (16, 32, 64) if peak <= 2 ** (depth - 1))


def check_format_limits(rate: int, channel_count: int) -> None:
    """Raise `AudioSourceError` for an unsupported sample rate or channel count."""
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise AudioSourceError(
            f"the rate of {rate:,} Hz is outside the limits of {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz",
            UnsuitedAudio,
        )
    if not 1 <= channel_count <= MAX_CHANNEL_COUNT:
        raise AudioSourceError(
            f"there are {channel_count:,} channels, and the limit is {MAX_CHANNEL_COUNT}", UnsuitedAudio
        )


def check_finite(samples: Array) -> None:
    """Raise `AudioSourceError` if a sample is NaN or reaches `MAX_AMPLITUDE`."""
    if not abs(samples).max() < MAX_AMPLITUDE:
        raise AudioSourceError(f"some samples are NaN, infinite or over {MAX_AMPLITUDE:g}")


def downmix_channels(frames: Array) -> Array:
    """Return the mean of `frames` [frames, channels]. Inverted channels are flipped so they do not cancel."""
    if frames.shape[1] == 1:
        return frames[:, 0]
    channels = np.ascontiguousarray(frames.T)
    centered = channels - channels.mean(axis=1, keepdims=True)
    energies = np.einsum("ct,ct->c", centered, centered).astype(float)
    loudest = energies.argmax()
    is_inverted = centered @ centered[loudest] < MAX_INVERTED_CORRELATION * np.sqrt(
        energies * energies[loudest]
    )
    signs = np.where(is_inverted == is_inverted[0], 1, -1).astype(np.float32)
    return signs @ channels / len(channels)


def resample_chunks(
    chunks: Iterable[Array], from_rate: int, to_rate: int, channel_count: int | None = None
) -> Iterator[Array]:
    """Resample chunks [frames, channel_count], or one-dimensional chunks if `channel_count` is None."""
    import soxr

    stream = soxr.ResampleStream(from_rate, to_rate, channel_count or 1, "float32")
    for chunk in chunks:
        yield stream.resample_chunk(chunk)
    yield stream.resample_chunk(np.zeros((0, channel_count) if channel_count else 0, np.float32), last=True)


def regroup_chunks(chunks: Iterable[Array], chunk_length: int, min_last_length: int = 0) -> Iterator[Array]:
    """Yield the same samples in chunks of `chunk_length`, so that no result depends on a decoder's chunks.

    A remainder below `min_last_length` is appended to the last chunk.
    """
    pending_chunks: list[Array] = []
    pending_length = 0
    for chunk in chunks:
        pending_chunks.append(chunk)
        pending_length += len(chunk)
        while pending_length >= chunk_length + min_last_length:
            samples = concatenate_chunks(pending_chunks)
            pending_length -= chunk_length
            pending_chunks = [samples[chunk_length:]] if pending_length else []
            yield samples[:chunk_length]
    if pending_length:
        yield concatenate_chunks(pending_chunks)


def concatenate_chunks(chunks: list[Array]) -> Array:
    """Concatenate `chunks`, without a copy if there is only one."""
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
