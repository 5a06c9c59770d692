"""The outputs of `diarize` and `track`: recording ids, RTTM, captions, a timeline and the printed turns."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli.options import STANDARD_STREAM
from spkid.cli.output import print_result
from spkid.cli.overwrite import OverwritePolicy
from spkid.cli.path_templates import NAME_PLACEHOLDER, check_recording_template, expand_template
from spkid.cli.speaker_outputs import RecordingSpeakers, SpeakerOutputs
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.names import escape_bytes, normalize_unicode

if TYPE_CHECKING:
    from spkid.formats.rttm import Turn
    from spkid.formats.transcripts import Transcript

log = logging.getLogger(__name__)

FIRST_SPEAKER = "speaker1"
"""The only speaker whose files are known before diarization."""


def make_recording_ids(paths: list[str]) -> list[str]:
    """Return each recording's id: the first of its stem, its relative path without the extension, and its
    relative path that no other recording has. Paths are relative to the colliding files' common directory."""
    ids = ["stdin" if path == STANDARD_STREAM else normalize_unicode(Path(path).stem) for path in paths]
    for keep_extension in False, True:
        counts = Counter(ids)
        colliding_paths = {
            index: Path(os.path.abspath(path))
            for index, path in enumerate(paths)
            if counts[ids[index]] > 1 and path != STANDARD_STREAM
        }
        if not colliding_paths:
            return ids
        if not keep_extension:
            root = os.path.commonpath([path.parent for path in colliding_paths.values()])
        for index, path in colliding_paths.items():
            relative_path = os.path.relpath(path if keep_extension else path.parent / path.stem, root)
            ids[index] = normalize_unicode(relative_path)
    counts = Counter(ids)
    raise_if_errors(
        "These recordings would have the same id. Rename them, or run them separately:",
        [path for path, recording_id in zip(paths, ids) if counts[recording_id] > 1],
    )
    return ids


@dataclass(frozen=True)
class RecordingResult:
    """One recording's turns, and its labelled transcript and its speakers' data if those are requested."""

    turns: list[Turn]
    transcript: Transcript | None
    speakers: RecordingSpeakers | None

    def format_lines(self) -> list[str]:
        """Return a line for each cue of the transcript, or else for each turn."""
        from spkid.formats.captions import format_single_line
        from spkid.formats.transcripts import make_transcript_cues

        rows = self.turns if self.transcript is None else make_transcript_cues(self.transcript)
        return [f"{start:10.2f}{end:10.2f}  {format_single_line(text)}" for start, end, text in rows]


@dataclass(frozen=True)
class DiarizationOutputs:
    """The values of `--rttm`, `--captions`, `--timeline` and `--json`, and what they may overwrite."""

    rttm: str | None
    caption_templates: tuple[Path, ...]
    timeline_path: Path | None
    as_json: bool
    policy: OverwritePolicy
    has_transcript: bool
    speaker_outputs: SpeakerOutputs | None

    def __post_init__(self) -> None:
        if self.rttm == STANDARD_STREAM and self.as_json:
            raise SpkidError("--rttm - and --json both write to the standard output. Give --rttm a file.")

    @property
    def _rttm_path(self) -> Path | None:
        return Path(self.rttm) if self.rttm and self.rttm != STANDARD_STREAM else None

    def _get_caption_paths(self, recording_id: str) -> list[Path]:
        return [expand_template(template, recording_id) for template in self.caption_templates]

    def check_paths(self, recording_ids: list[str]) -> None:
        """Raise `SpkidError` if an output for these recordings could not be written."""
        from spkid.formats.captions import CAPTION_FORMATTERS
        from spkid.formats.transcripts import JSON_EXTENSION, TRANSCRIPT_OUTPUT_EXTENSIONS

        extensions = TRANSCRIPT_OUTPUT_EXTENSIONS if self.has_transcript else CAPTION_FORMATTERS
        for template in self.caption_templates:
            if template.suffix.lower() not in extensions:
                raise SpkidError(
                    f"{template}: a file of captions ends in one of {', '.join(CAPTION_FORMATTERS)}, "
                    f"or with --transcript in {JSON_EXTENSION}."
                )
            check_recording_template("--captions", template, len(recording_ids))
        if self.speaker_outputs:
            self.speaker_outputs.check_options(len(recording_ids))
        self._check_destinations(dict.fromkeys(recording_ids, (FIRST_SPEAKER,)))
        if self.timeline_path:
            from spkid.evaluation.report.timeline import MAX_TIMELINE_RECORDINGS

            self.policy.check_image_output(self.timeline_path)
            if len(recording_ids) > MAX_TIMELINE_RECORDINGS:
                raise SpkidError(
                    f"A timeline shows at most {MAX_TIMELINE_RECORDINGS} recordings, "
                    f"not {len(recording_ids):,}."
                )

    def _check_destinations(self, speakers_by_id: Mapping[str, Iterable[str]]) -> None:
        """Raise `SpkidError` unless the files for these speakers are distinct, and may be replaced."""
        paths = [self._rttm_path, self.timeline_path]
        if self.speaker_outputs:
            paths += self.speaker_outputs.list_common_paths()
        if any(NAME_PLACEHOLDER in str(path) for path in paths):
            raise SpkidError(
                f"Only --captions and --speaker-audio write to {NAME_PLACEHOLDER}: "
                "the other files hold all the recordings."
            )
        for recording_id, speakers in speakers_by_id.items():
            paths += self._get_caption_paths(recording_id)
            if self.speaker_outputs:
                paths += [self.speaker_outputs.get_audio_path(recording_id, speaker) for speaker in speakers]
        requested_paths = list(filter(None, paths))
        if len({path.resolve() for path in requested_paths}) < len(requested_paths):
            raise SpkidError("Two of the outputs have one name. Give each its own.")
        for path in requested_paths:
            self.policy.check_output(path)

    def write_files(self, results_by_id: dict[str, RecordingResult], rttm_channel: int) -> None:
        """Write the requested files. `rttm_channel` counts from 1."""
        from spkid.formats.captions import write_captions
        from spkid.formats.rttm import write_rttm
        from spkid.formats.transcripts import write_transcript

        turns_by_id = {recording_id: result.turns for recording_id, result in results_by_id.items()}
        if self.speaker_outputs:
            speakers_by_id = {
                name: result.speakers for name, result in results_by_id.items() if result.speakers
            }
            self._check_destinations({name: speakers.talk_times for name, speakers in speakers_by_id.items()})
            self.speaker_outputs.write_files(speakers_by_id, self.policy)
        if self._rttm_path:
            with self.policy.record_output(self._rttm_path):
                write_rttm(self._rttm_path, turns_by_id, rttm_channel)
        for recording_id, result in results_by_id.items():
            for path in self._get_caption_paths(recording_id):
                with self.policy.record_output(path):
                    if result.transcript is None:
                        write_captions(path, result.turns)
                    else:
                        write_transcript(path, result.transcript)
        if self.timeline_path:
            from spkid.evaluation.report.timeline import write_timeline

            turns_by_title = {
                escape_bytes(recording_id): turns for recording_id, turns in turns_by_id.items()
            }
            with self.policy.record_output(self.timeline_path):
                write_timeline(self.timeline_path, turns_by_title)

    def print_results(self, results_by_id: dict[str, RecordingResult], rttm_channel: int) -> None:
        """Print each speaker's duration, and the turns or transcript unless RTTM or captions are written."""
        from spkid.diarization.frame_labels import compute_speaker_durations
        from spkid.formats.rttm import encode_rttm

        turns_by_id = {recording_id: result.turns for recording_id, result in results_by_id.items()}
        lines = []
        for recording_id, turns in turns_by_id.items():
            durations = [
                f"{speaker} {seconds:.1f} s" for speaker, seconds in compute_speaker_durations(turns).items()
            ]
            lines.append(f"{recording_id}: {', '.join(durations) or 'no speech'}")
            if not (self.rttm or self.caption_templates):
                lines += results_by_id[recording_id].format_lines()
        if self.rttm == STANDARD_STREAM:
            click.echo(encode_rttm(turns_by_id, rttm_channel), nl=False)
            log.info("%s", "\n".join(lines))
            return
        json_by_id = {name: self._format_json(name, result) for name, result in results_by_id.items()}
        print_result(json_by_id, "\n".join(lines), self.as_json)

    def _format_json(self, recording_id: str, result: RecordingResult) -> Any:
        """Return the list of turns or, if more is requested, an object that has it as `turns`."""
        turns = [turn._asdict() for turn in result.turns]
        fields: dict[str, Any] = {}
        if result.transcript is not None:
            fields["transcript"] = result.transcript
        if self.speaker_outputs and result.speakers:
            fields["speakers"] = self.speaker_outputs.format_json(recording_id, result.speakers)
        return {"turns": turns, **fields} if fields else turns
