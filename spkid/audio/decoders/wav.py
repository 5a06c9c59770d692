"""16-bit PCM WAV, the format of most corpora. Reading it directly is about five times faster than through
libsndfile."""

from collections.abc import Iterator

import numpy as np

from spkid.arrays import Array
from spkid.audio.decoders.headers import WavHeader
from spkid.audio.decoders.source import AudioFile, AudioSource, TruncatedFileError

PCM16_SCALE = np.float32(2.0**-15)


def create_source(file: AudioFile, header: WavHeader) -> AudioSource:
    """Return the source of a `file` whose `header` is 16-bit PCM."""
    frame_bytes = 2 * header.channel_count
    frame_count = header.data_size // frame_bytes

    def read_chunks(first_frame: int, chunk_frames: int) -> Iterator[Array]:
        for start in range(first_frame, frame_count, chunk_frames):
            byte_count = frame_bytes * min(chunk_frames, frame_count - start)
            content = file.read_bytes(header.data_offset + frame_bytes * start, byte_count)
            if len(content) < byte_count:
                raise TruncatedFileError
            yield (np.frombuffer(content, "<i2") * PCM16_SCALE).reshape(-1, header.channel_count)

    return AudioSource(header.rate, header.channel_count, lambda: frame_count, read_chunks)
