"""The formats that libsndfile decodes. Unlike PyAV, it releases the GIL for the whole of each read."""

import os
from collections.abc import Iterator

import soundfile

from spkid.arrays import Array
from spkid.audio.decoders.headers import parse_mp3_header
from spkid.audio.decoders.source import AudioFile, AudioSource, AudioSourceError, TruncatedFileError

SIGNATURES = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"NIST", b".snd")
ID3V1_BYTES = 128
UNKNOWN_FRAME_COUNT = 2**62
"""libsndfile reports at least this for a file that does not state its length."""


class SequentialSoundFile(soundfile.SoundFile):
    """A `SoundFile` that does not seek after each read, which would restart its decoder."""

    def seekable(self) -> bool:
        """Return False, which only disables soundfile's implicit seeks."""
        return False


def try_open(file: AudioFile, needs_seek: bool) -> SequentialSoundFile | None:
    """Open `file` with libsndfile, or return None if FFmpeg must decode it.

    That includes files whose length libsndfile would get wrong, and MP3 with `needs_seek`, as libsndfile
    seeks through it frame by frame.
    """
    mp3_offset = None if needs_seek else _find_exact_mp3_stream(file)
    is_mp3 = mp3_offset is not None
    if not is_mp3 and file.head[:4] not in SIGNATURES:
        return None
    os.lseek(
        file.descriptor, mp3_offset or 0, os.SEEK_SET
    )  # The MP3 decoder would print warnings about tags.
    try:
        sound_file = SequentialSoundFile(os.dup(file.descriptor))  # A descriptor hides the file's extension.
    except soundfile.LibsndfileError:
        return None
    has_length = sound_file.frames < UNKNOWN_FRAME_COUNT
    if (
        has_length
        and sound_file.subtype.startswith("MPEG") == is_mp3
        and soundfile.SoundFile.seekable(sound_file)
    ):
        return sound_file
    sound_file.close()
    return None


def _find_exact_mp3_stream(file: AudioFile) -> int | None:
    """Return the offset of an MP3 stream whose Xing header matches the size of the file, or else None."""
    header = parse_mp3_header(file)
    if header is None or not header.is_xing:
        return None
    trailing_bytes = file.size - header.stream_offset - header.stream_size
    return header.stream_offset if trailing_bytes in (0, ID3V1_BYTES) else None


def create_source(sound_file: SequentialSoundFile) -> AudioSource:
    """Return the source of a file from `try_open`."""

    def count_frames() -> int:
        if sound_file.format == "FLAC":
            try:
                sound_file.seek(max(0, sound_file.frames - 1))
            except soundfile.LibsndfileError:
                raise TruncatedFileError from None
        return sound_file.frames

    def read_chunks(first_frame: int, chunk_frames: int) -> Iterator[Array]:
        try:
            if first_frame != sound_file.tell():
                sound_file.seek(first_frame)
            for start in range(first_frame, sound_file.frames, chunk_frames):
                chunk = sound_file.read(
                    min(chunk_frames, sound_file.frames - start), "float32", always_2d=True
                )
                if not len(chunk):
                    return
                yield chunk
        except soundfile.LibsndfileError:
            raise AudioSourceError(
                "the file is damaged part-way; copy it again, or convert it with ffmpeg"
            ) from None

    is_floating_point = sound_file.subtype in ("FLOAT", "DOUBLE")
    return AudioSource(
        sound_file.samplerate, sound_file.channels, count_frames, read_chunks, is_floating_point
    )
