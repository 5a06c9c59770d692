"""Listing the audio files in a directory."""

import logging
import os
import re
from collections import Counter

from spkid.errors import SpkidError

log = logging.getLogger(__name__)

AUDIO_EXTENSIONS = (
    *(".wav", ".wave", ".flac", ".sph", ".nist", ".wv1", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64"),
    *(".rf64", ".wv2", ".wv", ".shn", ".ape", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".mp3", ".mp2"),
    *(".aac", ".ac3", ".webm", ".weba", ".mka", ".mp4", ".amr", ".awb", ".3gp", ".3gpp", ".3g2", ".wma"),
    *(".mov", ".mkv", ".m4v", ".avi", ".ogv", ".wmv", ".gsm", ".m2ts", ".m2t", ".mts", ".ts"),
)
"""The lossless formats come first."""
TYPESCRIPT_EXTENSIONS = (".ts", ".mts")
MPEG_TS_PATTERN = re.compile(rb"\x47(?:(?:.{187}\x47){3}|(?:.{191}\x47){3}|(?:.{203}\x47){3})", re.S)
"""The sync bytes of four consecutive MPEG-TS packets, for each of the three packet sizes."""
SNIFF_BYTES = 4096
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
MAX_LISTED_EXTENSIONS = 8


def strip_audio_extension(path: str) -> str:
    """Return `path` without its extension if that is one of the `AUDIO_EXTENSIONS`."""
    return path[: path.rfind(".")] if path.lower().endswith(AUDIO_EXTENSIONS) else path


def list_audio_files(path: str | os.PathLike[str]) -> list[str]:
    """Return the audio files under `path` if it is a directory, or else `path` itself."""
    path = os.fspath(path)
    if not os.path.isdir(path):
        return [path]
    audio_files, other_files = scan_audio_directory(path)
    if not audio_files:
        raise SpkidError(f"There are no audio files in {path}.")
    if other_files:
        log.info("%s", describe_skipped_files(path, other_files))
    return [os.path.join(path, file) for file in audio_files]


def scan_audio_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the audio files and the other files at any depth, as sorted paths relative to `directory`."""
    audio_files: list[str] = []
    other_files: list[str] = []
    for file in sorted(_walk_directory(directory)):
        if _is_audio_file(directory, file):
            audio_files.append(file)
        else:
            other_files.append(file)
    return audio_files, other_files


def describe_skipped_files(directory: str, files: list[str]) -> str:
    """Return a sentence that counts the non-audio `files` by extension."""
    extensions = Counter(os.path.splitext(file)[1].lower() or "with no extension" for file in files)
    counts = [f"{count:,} {extension}" for extension, count in extensions.most_common(MAX_LISTED_EXTENSIONS)]
    if len(extensions) > MAX_LISTED_EXTENSIONS:
        counts.append("and more")
    return f"Skipped {len(files):,} file(s) in {directory} without an audio extension: {', '.join(counts)}."


def _walk_directory(directory: str, prefix: str = "", ancestors: tuple[str, ...] = ()) -> list[str]:
    """Return the files at any depth, except in hidden, system and experiment directories."""
    real_path = os.path.realpath(directory)
    is_symlink_cycle = real_path in ancestors
    is_experiment = ancestors and os.path.isdir(f"{directory}/.spkid")
    if is_symlink_cycle or is_experiment:
        return []
    files = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORIES:
                    continue
                if entry.is_dir():
                    files += _walk_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
                else:
                    files.append(prefix + entry.name)
    except OSError as error:
        raise SpkidError(f"Cannot read the directory {directory}: {error.strerror}.") from None
    return files


def _is_audio_file(directory: str, name: str) -> bool:
    """Decide by the extension, or by the content where TypeScript and MPEG-TS share the extension."""
    if not name.lower().endswith(TYPESCRIPT_EXTENSIONS):
        return name.lower().endswith(AUDIO_EXTENSIONS)
    path = os.path.join(directory, name)
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(SNIFF_BYTES)
    except OSError:  # The decoder reports the cause.
        return True
    return b"\0" in head and bool(MPEG_TS_PATTERN.search(head))  # The sync byte is also the letter G.
