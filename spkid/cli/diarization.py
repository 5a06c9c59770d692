"""The commands that find who spoke when: `diarize` and `track`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spkid.cli import options
from spkid.cli.diarization_output import DiarizationOutputs, RecordingResult, make_recording_ids
from spkid.cli.hyperparameters import hyperparameter_option
from spkid.cli.overwrite import OverwritePolicy
from spkid.cli.path_templates import (
    NAME_PLACEHOLDER,
    SPEAKER_PLACEHOLDER,
    check_recording_template,
    expand_template,
)
from spkid.cli.speaker_outputs import SpeakerOutputs
from spkid.errors import SpkidError, raise_combined_error, raise_if_errors
from spkid.formats.names import escape_bytes

if TYPE_CHECKING:
    from spkid.formats.rttm import Turn
    from spkid.inference.model import ModelSource

SPEAKER_COUNT = click.IntRange(1, 100)
diarization_options = options.combine_options(
    click.option(
        "--num-speakers", type=SPEAKER_COUNT, metavar="N", help="The number in each recording, if known."
    ),
    click.option("--min-speakers", type=SPEAKER_COUNT, metavar="N", help="The minimum in each recording."),
    click.option("--max-speakers", type=SPEAKER_COUNT, metavar="N", help="The maximum in each recording."),
    click.option(
        "--speech", type=options.FILE, help="The known speech (oracle VAD): RTTM, UEM, or `start end` lines."
    ),
    click.option(
        "--transcript",
        type=options.FILE,
        help="Put the speakers on this transcript: Whisper's or WhisperX's .json, .srt or .vtt.",
    ),
    click.option(
        "--rttm",
        type=click.Path(dir_okay=False, allow_dash=True),
        help="Write the turns to this RTTM file; - is the standard output.",
    ),
    click.option(
        "--captions",
        type=options.FILE,
        multiple=True,
        help="Write them, or the transcript, as subtitles (.srt, .vtt), Audacity labels (.txt) or the "
        f"transcript's .json. {NAME_PLACEHOLDER} is the recording's id, also in --transcript.",
    ),
    click.option("--timeline", type=options.FILE, help="Draw them in this PNG, PDF or SVG file."),
    options.overwrite,
    options.channel,
    options.jobs,
    options.device,
    options.as_json,
)


def _remove_repeated_paths(paths: list[str]) -> list[str]:
    return list(
        {path if path == options.STANDARD_STREAM else os.path.abspath(path): path for path in paths}.values()
    )


def _get_transcript_paths(template: Path | None, recording_ids: list[str]) -> dict[str, Path]:
    """Return the path that the `--transcript` value `template` gives for each recording."""
    if template is None:
        return {}
    check_recording_template("--transcript", template, len(recording_ids))
    return {recording_id: expand_template(template, recording_id) for recording_id in recording_ids}


def _map_indices[R](
    function: Callable[[int], R], indices: Sequence[int]
) -> tuple[dict[int, R], list[SpkidError]]:
    """Return the result of `function` for each recording index that succeeds, and the others' errors."""
    from spkid.inference.recording_loop import map_recordings

    outcomes = dict(zip(indices, list(map_recordings(function, indices))))
    results = {index: outcome for index, outcome in outcomes.items() if not isinstance(outcome, SpkidError)}
    return results, [outcome for outcome in outcomes.values() if isinstance(outcome, SpkidError)]


def _diarize_files(
    find_turns: Callable[..., list[Turn]],
    model_paths: list[Path],
    *,
    audio: list[str],
    num_speakers: int | None,
    min_speakers: int | None,
    max_speakers: int | None,
    speech: Path | None,
    transcript: Path | None,
    rttm: str | None,
    captions: tuple[Path, ...],
    timeline: Path | None,
    overwrite: bool,
    channel: str | None,
    jobs: int | None,
    as_json: bool,
    no_overlap: bool = False,
    speaker_outputs: SpeakerOutputs | None = None,
    link_turns: Callable[[list[tuple[str, list[Turn]]]], list[list[Turn]]] | None = None,
) -> None:
    """Call `find_turns(path, speaker_count_range, speech_segments, channel)` on each file, and report.

    `model_paths` are the model's and the store's files, which no output may replace. `link_turns`
    relabels the turns of all the pairs (path, turns). The other parameters are the command's options.
    """
    from spkid.audio.clips import parse_channel
    from spkid.audio.streams import resolve_audio_path
    from spkid.clustering.speaker_count import make_speaker_count_range
    from spkid.diarization.speaker_data import remove_overlap
    from spkid.diarization.transcripts import label_transcript
    from spkid.formats.regions import read_speech_segments
    from spkid.formats.transcripts import read_transcript
    from spkid.parallel import limit_blas_threads, use_threads

    count_range = make_speaker_count_range(num_speakers, min_speakers, max_speakers)
    paths = _remove_repeated_paths(audio)
    recording_ids = make_recording_ids(paths)
    transcript_paths = _get_transcript_paths(transcript, recording_ids)
    policy = OverwritePolicy([*model_paths, *paths, speech, *transcript_paths.values()], overwrite)
    outputs = DiarizationOutputs(rttm, captions, timeline, as_json, policy, bool(transcript), speaker_outputs)
    channel_index = parse_channel(channel)
    outputs.check_paths(recording_ids)
    escaped_ids = list(map(escape_bytes, recording_ids))
    speech_by_id = read_speech_segments(speech, escaped_ids, channel_index) if speech else {}
    transcripts = [read_transcript(path) for path in transcript_paths.values()]

    def diarize_file(index: int) -> tuple[str, list[Turn]]:
        path = resolve_audio_path(paths[index])  # A pipe can be read only once.
        return path, find_turns(path, count_range, speech_by_id.get(escaped_ids[index]), channel)

    def build_result(index: int) -> RecordingResult:
        path, turns = diarized[index]
        output_turns = remove_overlap(turns) if no_overlap else turns
        return RecordingResult(
            output_turns,
            label_transcript(transcripts[index], output_turns) if transcripts else None,
            speaker_outputs.analyze_speakers(path, channel, turns, output_turns) if speaker_outputs else None,
        )

    with use_threads(jobs), limit_blas_threads(1):  # The matrix products are too small for them.
        diarized, errors = _map_indices(diarize_file, range(len(paths)))
        if link_turns:
            for index, turns in zip(list(diarized), link_turns(list(diarized.values()))):
                diarized[index] = diarized[index][0], turns
        results, output_errors = _map_indices(build_result, list(diarized))
    errors += output_errors
    results_by_id = {recording_ids[index]: result for index, result in results.items()}
    if not results_by_id:
        raise_combined_error("This audio cannot be used:", errors)
    rttm_channel = max(channel_index, 0) + 1
    outputs.write_files(results_by_id, rttm_channel)
    outputs.print_results(results_by_id, rttm_channel)
    raise_if_errors("This audio got no turns:", sorted(map(str, errors)), max_items=len(paths))


@click.command()
@options.model
@options.audio_files
@click.option("--link", is_flag=True, help="Give each person one label across all the recordings.")
@options.far
@options.threshold
@click.option(
    "--no-overlap", is_flag=True, help="Give overlapped speech only to the speaker who started first."
)
@click.option("--talk-time", type=options.FILE, help="Write each speaker's talk time to this .csv or .tsv.")
@click.option("--embeddings", type=options.FILE, help="Write each speaker's embedding: .npz, .ark or .h5.")
@click.option(
    "--speaker-audio",
    type=options.FILE,
    help=f"Write each speaker's audio to a .wav file, such as {NAME_PLACEHOLDER}/{SPEAKER_PLACEHOLDER}.wav.",
)
@diarization_options
@hyperparameter_option
def diarize(
    model: ModelSource,
    link: bool,
    far: str | None,
    threshold: float | None,
    talk_time: Path | None,
    embeddings: Path | None,
    speaker_audio: Path | None,
    **option_values: Any,
) -> None:
    """Find who spoke when, among speakers who are not enrolled.

    \b
    Example:
      spkid diarize pretrained meeting.wav --rttm meeting.rttm --captions meeting.srt
    """
    from spkid.diarization.pipeline import build_diarizer, diarize_audio
    from spkid.inference.model import Model

    if not link and (far is not None or threshold is not None):
        raise click.UsageError("--far and --threshold need --link.")
    loaded_model = Model.from_source(model)
    build_diarizer(loaded_model)  # Refuse an unsuitable model before any audio is read.
    if link:
        from spkid.diarization.linking import check_linking_supported, link_speakers
        from spkid.inference.thresholds.decision import DecisionRule

        check_linking_supported(loaded_model, DecisionRule(far, threshold), len(option_values["audio"]))
        option_values["link_turns"] = partial(
            link_speakers, loaded_model, far=far, channel=option_values["channel"], threshold=threshold
        )
    if talk_time or embeddings or speaker_audio:
        option_values["speaker_outputs"] = SpeakerOutputs(loaded_model, talk_time, embeddings, speaker_audio)
    _diarize_files(lambda *args: diarize_audio(loaded_model, *args)[0], [loaded_model.path], **option_values)


@click.command()
@options.model
@options.store
@options.audio_files
@options.far
@options.threshold
@click.option(
    "--separate-unknown", is_flag=True, help="Label the other speakers unknown1, unknown2 and so on."
)
@diarization_options
@hyperparameter_option
def track(
    model: ModelSource,
    store: Path,
    far: str | None,
    threshold: float | None,
    separate_unknown: bool,
    **option_values: Any,
) -> None:
    """Mark where the enrolled speakers talk; the others are "unknown".

    \b
    Example:
      spkid track pretrained --speakers team.db meeting.wav --rttm meeting.rttm
    """
    from spkid.diarization.tracking import check_tracking_supported, track_speakers
    from spkid.inference.recognizer import Speakers
    from spkid.inference.thresholds.decision import DecisionRule

    speakers = Speakers(model, store)
    rule = DecisionRule(far, threshold)
    check_tracking_supported(speakers, rule)
    find_turns = partial(track_speakers, speakers, rule, separate_unknown=separate_unknown)
    _diarize_files(find_turns, [speakers.model.path, store], **option_values)
