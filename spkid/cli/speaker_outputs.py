"""The outputs of `diarize` that describe each speaker: talk time, embeddings and audio."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spkid.cli.overwrite import OverwritePolicy
from spkid.cli.path_templates import SPEAKER_PLACEHOLDER, check_recording_template, expand_template
from spkid.errors import SpkidError
from spkid.formats.names import escape_bytes

if TYPE_CHECKING:
    from spkid.arrays import Arrays
    from spkid.diarization.speaker_data import TalkTime
    from spkid.formats.rttm import Turn
    from spkid.inference.model import Model


@dataclass(frozen=True)
class RecordingSpeakers:
    """One recording's speakers. `turns` include any overlap, and `audio_path` can be read again."""

    audio_path: str
    channel: str | None
    turns: list[Turn]
    talk_times: dict[str, TalkTime]
    embeddings: Arrays


@dataclass(frozen=True)
class SpeakerOutputs:
    """The values of `--talk-time`, `--embeddings` and `--speaker-audio`, and the model of the embeddings."""

    model: Model
    talk_time_path: Path | None
    embeddings_path: Path | None
    audio_template: Path | None

    def check_options(self, recording_count: int) -> None:
        """Raise `SpkidError` if an option's value, or the model, does not suit its output."""
        if self.talk_time_path and self.talk_time_path.suffix not in (".csv", ".tsv"):
            raise SpkidError(f"--talk-time must end in .csv or .tsv, got {self.talk_time_path}.")
        if self.embeddings_path:
            self.model.get_embedding_system()
        if template := self.audio_template:
            if template.suffix.lower() != ".wav" or SPEAKER_PLACEHOLDER not in str(template):
                raise SpkidError(
                    f"--speaker-audio must contain {SPEAKER_PLACEHOLDER} and end in .wav, got {template}."
                )
            check_recording_template("--speaker-audio", template, recording_count)

    def list_common_paths(self) -> list[Path]:
        """Return the files that hold all the recordings."""
        return [*filter(None, [self.talk_time_path]), *self._embedding_paths]

    def get_audio_path(self, recording_id: str, speaker: str) -> Path | None:
        """Return the file for the speaker's audio, if that is requested."""
        return self.audio_template and expand_template(self.audio_template, recording_id, speaker)

    def analyze_speakers(
        self, audio_path: str, channel: str | None, turns: list[Turn], output_turns: list[Turn]
    ) -> RecordingSpeakers:
        """Measure talk time on `output_turns`, and extract any embeddings by `turns`, which keep overlap."""
        from spkid.diarization.speaker_data import TalkTime, embed_speakers, measure_talk_time

        # A speaker who only overlaps others has no turn after `--no-overlap`.
        talk_times = {turn.speaker: TalkTime(0, 0, 0) for turn in turns} | measure_talk_time(output_turns)
        embeddings = embed_speakers(self.model, audio_path, turns, channel) if self.embeddings_path else {}
        return RecordingSpeakers(audio_path, channel, turns, talk_times, embeddings)

    def write_files(self, speakers_by_id: dict[str, RecordingSpeakers], policy: OverwritePolicy) -> None:
        """Write the requested files."""
        from spkid.formats.embeddings import write_vectors
        from spkid.formats.table import write_table

        rows: list[tuple[Any, ...]] = [("recording", "speaker", "seconds", "share", "turn_count")]
        embeddings = {}
        for recording_id, speakers in speakers_by_id.items():
            for speaker, talk_time in speakers.talk_times.items():
                rows.append((recording_id, speaker, *talk_time))
                if speaker in speakers.embeddings:
                    embeddings[f"{escape_bytes(recording_id)}/{speaker}"] = speakers.embeddings[speaker]
            if self.audio_template:
                _write_audio_files(self.audio_template, recording_id, speakers, policy)
        if self.talk_time_path:
            with policy.record_output(self.talk_time_path):
                write_table(self.talk_time_path, rows)
        if self.embeddings_path:
            with ExitStack() as stack:
                for path in self._embedding_paths:
                    stack.enter_context(policy.record_output(path))
                write_vectors(self.embeddings_path, embeddings)

    def format_json(self, recording_id: str, speakers: RecordingSpeakers) -> dict[str, dict[str, Any]]:
        """Return each speaker's talk time and, if requested, their `embedding` and `audio` file."""
        fields_by_speaker = {speaker: time._asdict() for speaker, time in speakers.talk_times.items()}
        for speaker, fields in fields_by_speaker.items():
            if self.embeddings_path:
                embedding = speakers.embeddings.get(speaker)
                fields["embedding"] = None if embedding is None else embedding.tolist()
            if path := self.get_audio_path(recording_id, speaker):
                fields["audio"] = str(path)
        return fields_by_speaker

    @property
    def _embedding_paths(self) -> list[Path]:
        from spkid.formats.embeddings import list_embedding_output_files

        return list_embedding_output_files(self.embeddings_path) if self.embeddings_path else []


def _write_audio_files(
    template: Path, recording_id: str, speakers: RecordingSpeakers, policy: OverwritePolicy
) -> None:
    from spkid.diarization.speaker_data import open_shared_recording, write_speaker_from_recording

    recording = open_shared_recording(speakers.audio_path, speakers.channel)
    for speaker in speakers.talk_times:
        path = expand_template(template, recording_id, speaker)
        with policy.record_output(path):
            write_speaker_from_recording(path, recording, speakers.turns, speaker)
