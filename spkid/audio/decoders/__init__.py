"""Decoding of audio files. `open_source` selects the fastest decoder that reads the whole file."""

from collections.abc import Iterator
from contextlib import contextmanager

from spkid.audio.decoders import headers, sndfile, wav
from spkid.audio.decoders.source import AudioFile, AudioSource, AudioSourceError


@contextmanager
def open_source(path: str, needs_seek: bool) -> Iterator[AudioSource]:
    """Open `path` as 16-bit WAV, or else with libsndfile, or else with FFmpeg (PyAV).

    `needs_seek` says that reading will start after the beginning of the file.
    """
    with AudioFile.from_path(path) as file:
        if not file.head:
            raise AudioSourceError("the file is empty")
        wav_header = headers.parse_wav_header(file)
        headers.check_truncation(file, wav_header)
        if wav_header and wav_header.is_pcm16:
            yield wav.create_source(file, wav_header)
        elif file.head.startswith(b"OggS") and not _is_plain_ogg(path):
            from spkid.audio.decoders.ogg import open_ogg

            with open_ogg(path) as source:
                yield source
        elif not (wav_header and wav_header.is_streamed) and (
            sound_file := sndfile.try_open(file, needs_seek)
        ):
            with sound_file:
                yield sndfile.create_source(sound_file)
        else:
            from spkid.audio.decoders.ffmpeg import open_ffmpeg

            with open_ffmpeg(path, file.head) as source:
                yield source


def _is_plain_ogg(path: str) -> bool:
    from spkid.audio.decoders.ogg import is_plain_ogg

    return is_plain_ogg(path)
