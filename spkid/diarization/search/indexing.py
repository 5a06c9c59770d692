"""Building a search index, and updating it to the current state of the audio files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from spkid.audio.clips import parse_channel
from spkid.audio.directories import list_audio_files
from spkid.clustering.speaker_count import make_speaker_count_range
from spkid.diarization.pipeline import build_diarizer, diarize_audio
from spkid.diarization.search.index_file import IndexedRecording, IndexFile, IndexTables
from spkid.diarization.search.scoring import check_search_supported, extract_scorer_input
from spkid.diarization.speaker_speech import cut_identification_speech
from spkid.errors import NoSpeech, NotAudio, SpkidError, TooLittleSpeech
from spkid.formats.atomic import get_user_cache_directory
from spkid.formats.digests import (
    UNREADABLE_FILE_DIGEST,
    FileDigestCache,
    compute_file_digest,
    compute_value_digest,
)
from spkid.inference.batch.embedding import Skipped
from spkid.inference.model import Model, ModelSource
from spkid.inference.recording import Channel, flatten_audio_inputs
from spkid.inference.recording_loop import map_recordings
from spkid.parallel import use_threads

AudioPath = str | os.PathLike[str]


@dataclass
class IndexUpdate:
    """What one call of `index` did, by absolute path."""

    added: list[str] = field(default_factory=list)
    """New or changed files, which were diarized."""
    reused: list[str] = field(default_factory=list)
    """Moved or copied files, whose content was already in the index."""
    removed: list[str] = field(default_factory=list)
    """Deleted files, and the former paths of moved ones."""
    unchanged_count: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def index(
    model: ModelSource,
    *audio: AudioPath | Iterable[AudioPath],
    out: str | os.PathLike[str],
    channel: Channel = None,
    jobs: int | None = None,
) -> IndexUpdate:
    """Add the files and directories `audio` to the index `out`, which is created if it does not exist.

    Only new content is diarized, and each recording is saved as it is done. A file that has been deleted from
    one of the directories is removed. Unusable audio is listed in the result's `skipped`.
    """
    model = Model.from_source(model)
    check_search_supported(model)
    channel_index = parse_channel(channel)
    update = IndexUpdate()
    paths, directories = _list_inputs(audio, update.skipped)
    build_diarizer(model)
    index_file = IndexFile(out, model)
    with index_file.open_tables(write=True):
        pass  # Refuse an unsuitable `out` before any audio is read.
    with use_threads(jobs):
        digests = _compute_digests(paths, channel_index, index_file, update.skipped)
        with index_file.open_tables(write=True) as tables:
            new_recordings = _synchronize_files(tables, digests, directories, update)
        results = map_recordings(
            lambda copies: _analyze_recording(model, copies[0], channel), list(new_recordings.values())
        )
        for result, (digest, copies) in zip(results, new_recordings.items()):
            if isinstance(result, SpkidError):
                update.skipped += [Skipped(path, str(result), result.code) for path in copies]
                continue
            with index_file.open_tables(write=True) as tables:
                tables.add_recording(digest, result)
                tables.update_files(dict.fromkeys(copies, digest))
            update.added += copies
    return update


def _list_inputs(audio: Iterable[object], skipped: list[Skipped]) -> tuple[list[str], list[str]]:
    """Return the absolute paths of the files in `audio`, and of those of its directories that have audio."""
    sources = list(flatten_audio_inputs(audio))
    paths = []
    directories = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"An index refers to files: audio must be paths, not {type(source).__name__}.")
        path = os.path.abspath(source)
        try:
            paths += list_audio_files(path)
        except SpkidError as error:
            skipped.append(Skipped(path, str(error), error.code))
            continue
        if os.path.isdir(path):
            directories.append(path)
    if not sources:
        raise SpkidError("Give at least one recording.")
    return paths, directories


def _compute_digests(
    paths: Sequence[str], channel_index: int, index_file: IndexFile, skipped: list[Skipped]
) -> dict[str, int]:
    """Return the digest of each readable file's content and `channel_index`. The others go to `skipped`."""
    cache_name = f"{compute_value_digest(bytes(index_file.path)):016x}"
    cache = FileDigestCache(compute_file_digest, get_user_cache_directory() / "indexed" / cache_name)
    digests = {}
    for path, file_digest in cache.get_digests(paths).items():
        if file_digest in (0, UNREADABLE_FILE_DIGEST):
            cause = "it cannot be read" if file_digest else "it does not exist, or is not a regular file"
            skipped.append(Skipped(path, f"{path}: {cause}", NotAudio.code))
        else:
            digests[path] = compute_value_digest(file_digest, channel_index)
    with suppress(OSError):  # Without the cache, the next run reads each file again.
        cache.save()
    return digests


def _is_deleted(path: str) -> bool:
    """Return whether `path` does not exist, as opposed to being inaccessible."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _may_be_offline(path: str) -> bool:
    """Return whether the missing `path` is below a dangling link or an empty directory (a mount point)."""
    ancestor = next(parent for parent in Path(path).parents if os.path.lexists(parent))
    return not ancestor.exists() or (ancestor.is_dir() and not any(ancestor.iterdir()))


def _synchronize_files(
    tables: IndexTables, digests: Mapping[str, int], directories: Sequence[str], update: IndexUpdate
) -> dict[int, list[str]]:
    """Apply the changes that need no diarization, and return the paths of each new recording by its digest.

    A missing file is removed only if it was in one of `directories` or has moved, as its disk may be offline.
    """
    indexed_digests = tables.read_file_digests()
    known_digests = set(indexed_digests.values())
    reused_digests = {}
    new_recordings = defaultdict(list)
    outdated_paths = []
    for path, digest in digests.items():
        if indexed_digests.get(path) == digest:
            update.unchanged_count += 1
        elif digest in known_digests:
            reused_digests[path] = digest
        else:
            new_recordings[digest].append(path)
            if path in indexed_digests:
                outdated_paths.append(path)
    prefixes = tuple(os.path.join(directory, "") for directory in directories)
    present_digests = set(digests.values())
    update.reused = list(reused_digests)
    update.removed = [
        path
        for path, digest in indexed_digests.items()
        if path not in digests
        and _is_deleted(path)
        and (digest in present_digests or (path.startswith(prefixes) and not _may_be_offline(path)))
    ]
    tables.update_files(reused_digests, [*update.removed, *outdated_paths])
    return new_recordings


def _analyze_recording(model: Model, path: str, channel: Channel) -> IndexedRecording:
    """Diarize the file, and extract the embedding of each speaker who has enough speech."""
    count_range = make_speaker_count_range(None, None, None)
    turns, recordings_by_speaker = diarize_audio(model, path, count_range, None, channel)
    embeddings = {}
    for speaker, recording in recordings_by_speaker.items():
        with suppress(NoSpeech, TooLittleSpeech):
            speech = cut_identification_speech(model, recording, turns, speaker)
            embeddings[speaker] = extract_scorer_input(model, speech)
    return IndexedRecording(turns, embeddings)
