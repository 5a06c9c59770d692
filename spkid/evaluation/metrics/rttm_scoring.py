"""The diarization error of RTTM files, channel by channel."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from spkid.errors import SpkidError, format_error_list, raise_if_errors
from spkid.evaluation.metrics.diarization import DiarizationMetrics, evaluate_turns
from spkid.formats.regions import read_uem
from spkid.formats.rttm import ChannelAnnotation, RecordingChannel, TimeSpan, read_annotations

log = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
type ByRecordingAndChannel[T] = dict[str, dict[str, T]]


def evaluate_rttm(
    reference: Paths,
    found: Paths,
    collar: float = 0.25,
    enrolled: Iterable[str] | None = None,
    *,
    skip_overlap: bool = False,
    uem: Paths = (),
) -> DiarizationMetrics:
    """Run `evaluate_turns` on files.

    `reference` and the hypothesis `found` are RTTM files, and `uem` are UEM files. Each may be one path or
    several, and a directory stands for the files below it. NOSCORE regions of the reference are not scored.
    """
    reference_paths = _list_files(reference, ".rttm")
    hypothesis_paths = _list_files(found, ".rttm")
    if len(hypothesis_paths) > 1:
        raise_if_errors(
            "These files are both a reference and a hypothesis:",
            [str(path) for path in hypothesis_paths if path in reference_paths],
        )
    reference_channels = _read_files(reference_paths, read_annotations)
    references = _flatten_channels(reference_channels, reference_channels)
    hypotheses = _flatten_channels(_read_files(hypothesis_paths, read_annotations), reference_channels)

    uem_regions = None
    if uem:
        uem_regions = _flatten_channels(_read_files(_list_files(uem, ".uem"), read_uem), reference_channels)
        _check_uem_coverage(uem_regions, references)
        hypotheses = {
            name: annotation
            for name, annotation in hypotheses.items()
            if name in references or name in uem_regions
        }
    raise_if_errors(
        "The reference lacks these recordings:", [name for name in hypotheses if name not in references]
    )
    if missing_names := [name for name in references if name not in hypotheses]:
        heading = "The hypothesis has no turn in these recordings, so all their speech counts as missed:"
        log.warning("%s", format_error_list(heading, missing_names))
    return evaluate_turns(
        {name: annotation.turns for name, annotation in references.items()},
        {name: annotation.turns for name, annotation in hypotheses.items()},
        collar,
        enrolled,
        skip_overlap=skip_overlap,
        uem=uem_regions,
        unscored={name: annotation.unscored for name, annotation in references.items()},
    )


def _list_files(paths: Paths, extension: str) -> list[Path]:
    """Return the distinct files among `paths`, with each directory replaced by its `extension` files."""
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.is_dir():
            files.append(path)
            continue
        matches = [file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() == extension]
        if not matches:
            raise SpkidError(f"{path} has no {extension} file.")
        files += matches
    return list({file.resolve(): file for file in files}.values())


def _read_files[T](
    paths: Sequence[Path], read_file: Callable[[Path], dict[RecordingChannel, T]]
) -> ByRecordingAndChannel[T]:
    """Merge the content of all the files. No two of them may describe the same channel of a recording."""
    recordings: ByRecordingAndChannel[T] = defaultdict(dict)
    for path in paths:
        content = read_file(path)
        duplicates = sorted({name for name, channel in content if channel in recordings[name]})
        raise_if_errors(f"{path} repeats recordings of an earlier file. Rename them:", duplicates)
        for (name, channel), value in content.items():
            recordings[name][channel] = value
    return dict(recordings)


def _flatten_channels[T](
    recordings: ByRecordingAndChannel[T], references: ByRecordingAndChannel[ChannelAnnotation]
) -> dict[str, T]:
    """Give each channel one name. If both sides have one channel it is the same, whatever its labels."""
    flattened = {}
    for name, channels in recordings.items():
        reference_channels = list(references.get(name, channels))
        for channel, value in channels.items():
            is_only_channel = len(reference_channels) == 1 and (
                len(channels) == 1 or channel == reference_channels[0]
            )
            flattened[name if is_only_channel else f"{name}, channel {channel}"] = value
    return flattened


def _check_uem_coverage(
    uem_regions: dict[str, list[TimeSpan]], references: dict[str, ChannelAnnotation]
) -> None:
    """Raise an error if the UEM has none of the reference's recordings, and warn if it lacks some."""
    missing_names = [name for name in references if name not in uem_regions]
    if not missing_names:
        return
    if len(missing_names) == len(references):
        raise SpkidError(f"The UEM names none of the reference's recordings, such as {missing_names[0]}.")
    heading = "The UEM lacks these recordings, so each is scored from its first reference turn to its last:"
    log.warning("%s", format_error_list(heading, missing_names))
