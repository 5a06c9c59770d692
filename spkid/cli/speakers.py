"""The commands that manage a speaker store: `enrol`, and `speakers list`, `rename` and `remove`."""

from pathlib import Path
from typing import Any

import click

from spkid.cli import options
from spkid.cli.output import print_result


@click.command()
@options.model
@options.store
@click.argument("name")
@options.audio_files
@options.texts
@click.option("--add", is_flag=True, help="Add this audio to NAME's enrollment.")
@click.option("--replace", is_flag=True, help="Erase NAME's enrollment, and start from this audio.")
@click.option("--start", type=float, default=0, metavar="SECONDS", help="Use one recording from this time.")
@click.option("--end", type=float, metavar="SECONDS", help="Use one recording up to this time.")
@click.option(
    "--rttm", type=options.FILE, help="The audio's turns: use only those of --label, without overlap."
)
@click.option("--label", help="The speaker's label in --rttm, such as speaker2.")
@options.channel
@options.cpu_default_device
@options.as_json
def enrol(
    model: str,
    store: Path,
    name: str,
    audio: list[str],
    rttm: Path | None,
    label: str | None,
    channel: str | None,
    as_json: bool,
    **api_options: Any,
) -> None:
    """Enrol a speaker in a store, on audio files or a directory of them.

    \b
    Example:
      spkid enrol model.h5 --speakers team.db Zoé one.wav two.wav
      spkid enrol model.h5 --speakers team.db Omar meeting.wav --rttm meeting.rttm --label speaker2
    """
    from spkid.audio.directories import AUDIO_EXTENSIONS
    from spkid.inference.recognizer import Speakers

    if name.lower().endswith(AUDIO_EXTENSIONS) and Path(name).is_file():
        raise click.UsageError(f"{name} is a recording. Give the speaker's NAME before the audio.")
    if (rttm is None) != (label is None):
        raise click.UsageError("Give --rttm and --label together.")
    if rttm and (api_options["start"] or api_options["end"] is not None):
        raise click.UsageError("Give either --rttm, or --start and --end.")
    enrolled_speakers = Speakers(model, store)
    if rttm is None or label is None:
        speaker = enrolled_speakers.enrol(name, *audio, channel=channel, **api_options)
    else:
        from spkid.cli.rttm_enrollment import cut_labelled_audio
        from spkid.inference.recording_loop import AUDIO_ERRORS

        speech = cut_labelled_audio(audio, rttm, label, channel)
        try:
            speaker = enrolled_speakers.enrol(name, *speech, **api_options)
        except AUDIO_ERRORS as error:
            raise type(error)(f"Cannot enrol the turns of {label} in {rttm}: {error}") from None
    print_result(speaker, f"{speaker.name} is enrolled on {speaker.seconds:.1f} s of audio", as_json)


@click.group()
def speakers() -> None:
    """List, rename or remove the speakers in a store.

    \b
    Example:
      spkid speakers list --speakers team.db
    """


@speakers.command("list")
@options.store
@options.as_json
def list_speakers(store: Path, as_json: bool) -> None:
    """Show who is enrolled."""
    from spkid.evaluation.report.tables import format_text_table
    from spkid.inference.speaker_store import Store

    enrolled = Store(store).speakers()
    rows = [("name", "recordings", "seconds", "updated")]
    rows += [
        (speaker.name, str(speaker.recordings), f"{speaker.seconds:.1f}", speaker.updated)
        for speaker in enrolled
    ]
    print_result(enrolled, format_text_table(rows, right_aligned_columns=(1, 2)), as_json)


@speakers.command("rename")
@options.store
@click.argument("name")
@click.argument("new_name")
@options.as_json
def rename_speaker(store: Path, name: str, new_name: str, as_json: bool) -> None:
    """Change a speaker's name, and keep their enrollment."""
    from spkid.inference.speaker_store import Store

    speaker = Store(store).rename(name, new_name)
    print_result(speaker, f"Renamed {name} to {speaker.name}", as_json)


@speakers.command("remove")
@options.store
@click.argument("names", nargs=-1, required=True)
@options.as_json
def remove_speakers(store: Path, names: tuple[str, ...], as_json: bool) -> None:
    """Erase speakers from the store."""
    from spkid.inference.speaker_store import Store

    Store(store).remove(*names)
    print_result({"removed": names}, f"Erased {', '.join(names)}", as_json)
