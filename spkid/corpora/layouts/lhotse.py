"""Lhotse's manifests: recordings with supervisions, or cuts. Each supervision becomes a row.

Each reader takes the `records` of the manifest at `path`, and appends rows and problems to `listing`.
"""

import os
from collections import Counter
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Struct

from spkid.corpora.field_values import DURATION_TOLERANCE_SECONDS, parse_segment_times, parse_sex
from spkid.corpora.layouts.json_records import (
    JsonRecords,
    convert_records,
    parse_speaker,
    read_json_records,
    resolve_audio_path,
)
from spkid.corpora.layouts.kaldi import parse_wav_entry, set_row_audio
from spkid.corpora.rows import CorpusListing, CorpusRow
from spkid.corpora.source import CorpusSource
from spkid.errors import SpkidError


class LhotseAudioSource(Struct):
    """A file or a command that has some of a recording's channels."""

    source: str
    type: str = "file"
    channels: list[int] = msgspec.field(default_factory=lambda: [0])


class LhotseRecording(Struct):
    """A recording, with any `transforms` that Lhotse applies when it loads the audio."""

    id: str
    sources: Annotated[list[LhotseAudioSource], msgspec.Meta(min_length=1)]
    duration: float = -1
    transforms: list[dict[str, Any]] | None = None


class LhotseSupervision(Struct):
    """A labeled segment. `start` is in seconds from the start of its recording, or of its cut."""

    id: str
    start: float
    duration: float
    recording_id: str = ""
    channel: int | list[int] = 0
    speaker: str | int | None = None
    gender: str | None = None
    text: str | None = None


class LhotseCut(Struct):
    """A segment of one recording, with the supervisions that overlap it."""

    id: str
    start: float
    duration: float
    supervisions: list[LhotseSupervision]
    recording: LhotseRecording
    channel: int | list[int] | None = None


class _SupervisedSegment(NamedTuple):
    line_number: int
    supervision: LhotseSupervision
    recording: LhotseRecording


def find_paired_manifest(path: str, kind: str, paired_kind: str) -> str:
    """Return the path of the file whose name has `paired_kind` where that of `path` has `kind`."""
    directory, name = os.path.split(path)
    paired_path = f"{directory}/{name.replace(kind, paired_kind)}"
    if kind not in name or not os.path.isfile(paired_path):
        raise SpkidError(
            f"{path} holds Lhotse's {kind}, which need their {paired_kind} in the same directory. The two "
            f"files' names must differ only in those words, as {kind}.jsonl.gz and {paired_kind}.jsonl.gz do."
        )
    return paired_path


def read_recordings(path: str, records: JsonRecords, source: CorpusSource, listing: CorpusListing) -> None:
    """Read each recording as one utterance without a speaker."""
    segments = []
    for line_number, recording in convert_records(path, records, LhotseRecording, listing):
        supervision = LhotseSupervision(
            recording.id, 0, recording.duration, channel=recording.sources[0].channels
        )
        segments.append(_SupervisedSegment(line_number, supervision, recording))
    _append_rows(path, segments, source, listing)


def read_supervisions(path: str, records: JsonRecords, source: CorpusSource, listing: CorpusListing) -> None:
    """Read supervisions, with their recordings from the paired manifest."""
    recordings_path = find_paired_manifest(path, "supervisions", "recordings")
    recordings = convert_records(
        recordings_path, read_json_records(recordings_path), LhotseRecording, listing
    )
    recording_by_id = {recording.id: recording for _, recording in recordings}
    segments = []
    for line_number, supervision in convert_records(path, records, LhotseSupervision, listing):
        if recording := recording_by_id.get(supervision.recording_id):
            segments.append(_SupervisedSegment(line_number, supervision, recording))
        else:
            listing.add_line_problem(
                path, line_number, f"{supervision.recording_id} is not in {recordings_path}"
            )
    _append_rows(path, segments, source, listing)


def read_cuts(path: str, records: JsonRecords, source: CorpusSource, listing: CorpusListing) -> None:
    """Read the supervisions of each cut. A cut without any is one utterance."""
    cuts = list(convert_records(path, records, LhotseCut, listing))
    id_counts = Counter(supervision.id for _, cut in cuts for supervision in cut.supervisions)
    segments = []
    for line_number, cut in cuts:
        supervisions = cut.supervisions or [
            LhotseSupervision(cut.id, 0, cut.duration, channel=cut.channel or 0)
        ]
        for supervision in supervisions:
            if isinstance(cut.channel, int):  # A MonoCut has one channel, whichever its supervisions list.
                supervision.channel = cut.channel
            if id_counts[supervision.id] > 1:
                supervision.id = f"{cut.id}-{supervision.id}"
            # A supervision's times are relative to its cut, and may extend beyond it.
            start = max(supervision.start, 0)
            end = min(supervision.start + supervision.duration, cut.duration)
            supervision.start = cut.start + start
            supervision.duration = end - start
            segments.append(_SupervisedSegment(line_number, supervision, cut.recording))
    _append_rows(path, segments, source, listing)


def _append_rows(
    path: str, segments: list[_SupervisedSegment], source: CorpusSource, listing: CorpusListing
) -> None:
    augmented_count = 0
    for segment in segments:
        if any(transform.get("name") != "Resample" for transform in segment.recording.transforms or ()):
            augmented_count += 1
            continue
        try:
            listing.rows.append(_create_row(path, segment, source))
        except ValueError as error:
            listing.add_line_problem(path, segment.line_number, error)
    if augmented_count:
        listing.notes.append(
            f"{augmented_count:,} utterances that {path} alters, as in speed or level, are left out."
        )


def _create_row(path: str, segment: _SupervisedSegment, source: CorpusSource) -> CorpusRow:
    line_number, supervision, recording = segment
    row = CorpusRow(
        utterance=supervision.id,
        path="",
        speaker=parse_speaker([supervision.speaker], "speaker", source.needs_speakers),
        sex=parse_sex(supervision.gender or ""),
        text=supervision.text or "",
        list_path=path,
        line_number=line_number,
    )
    if supervision.start or abs(supervision.duration - recording.duration) > DURATION_TOLERANCE_SECONDS:
        row.start, row.end = parse_segment_times(str(supervision.start), duration=str(supervision.duration))
        row.session = recording.id
    _set_audio_source(row, recording, supervision.channel, source.settings.allow_commands)
    return row


def _set_audio_source(
    row: CorpusRow, recording: LhotseRecording, channel: int | list[int], allow_commands: bool
) -> None:
    """Set the row's path and channel.

    Lhotse numbers the channels across a recording's files. A list of all of a file's is its downmix.
    """
    channels = [channel] if isinstance(channel, int) else channel or [0]
    audio = next((audio for audio in recording.sources if channels[0] in audio.channels), None)
    if not audio:
        raise ValueError(f"the recording {recording.id} has no channel {channels[0]}")
    if not set(channels) >= set(audio.channels):
        row.channel = audio.channels.index(channels[0])
    if audio.type == "file":
        row.path = resolve_audio_path(audio.source, row.list_path)
    elif audio.type == "command":
        entry = parse_wav_entry(f"{audio.source} |", os.path.dirname(row.list_path), allow_commands)
        set_row_audio(row, entry, allow_commands)
    else:
        raise ValueError(f"its audio is of the type {audio.type}; save it as files")
