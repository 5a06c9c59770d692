"""Identifying the speaker of each of many files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from spkid.errors import SpkidError
from spkid.inference.audio_checks import load_recordings
from spkid.inference.batch.embedding import Skipped
from spkid.inference.recognizer import Identification, Speakers, StoreSnapshot
from spkid.inference.recording import Channel
from spkid.inference.recording_loop import map_recordings
from spkid.inference.thresholds.decision import DecisionRule
from spkid.models.neural.extractor import Neural


@dataclass(frozen=True)
class IdentifiedFile:
    """The path of a recording, and its identification."""

    audio: str
    identification: Identification


@dataclass
class _FileIdentifier:
    """Identifies recordings against one snapshot of the store, which each process reads for itself."""

    speakers: Speakers
    rule: DecisionRule
    top: int
    channel: Channel

    @cached_property
    def _snapshot(self) -> StoreSnapshot:
        return self.speakers.read_snapshot()

    def identify_file(self, path_and_text: tuple[str, str]) -> Identification:
        path, text = path_and_text
        (recording,) = load_recordings(self.speakers.model, [path], text, self.channel)
        return self.speakers.identify_speech(recording, self.rule, self.top, self._snapshot)


def _is_readable_by_workers(path: str) -> bool:
    """Return False for a pipe or a file descriptor, which only this process can read."""
    return path != "-" and not os.path.abspath(path).startswith(("/dev/", "/proc/"))


def identify_files(
    speakers: Speakers,
    paths: Sequence[str],
    texts: Sequence[str],
    rule: DecisionRule,
    top: int,
    channel: Channel,
) -> list[IdentifiedFile | Skipped]:
    """Return the result of `Speakers.identify`, or its error, for each of `paths` with its text."""
    # A neural network releases the GIL, and is too large to load in every process.
    has_network = any(Neural in system for system in speakers.model.systems)
    results = map_recordings(
        _FileIdentifier(speakers, rule, top, channel).identify_file,
        list(zip(paths, texts)),
        use_processes=not has_network and all(map(_is_readable_by_workers, paths)),
    )
    return [
        Skipped(path, str(result), result.code)
        if isinstance(result, SpkidError)
        else IdentifiedFile(path, result)
        for result, path in zip(results, paths)
    ]
