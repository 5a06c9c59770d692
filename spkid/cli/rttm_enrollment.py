"""The audio that `enrol --rttm --label` selects."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from spkid.arrays import Array
from spkid.audio.clips import parse_channel
from spkid.cli.diarization_output import make_recording_ids
from spkid.diarization.speaker_speech import cut_speaker_audio
from spkid.errors import SpkidError, raise_if_errors, suggest_closest_match
from spkid.formats.names import escape_bytes, normalize_unicode
from spkid.formats.rttm import Turn, read_annotations


def cut_labelled_audio(
    paths: Sequence[str], rttm_path: Path, label: str, channel: str | None
) -> list[tuple[Array, int]]:
    """Return the speech of `label` without overlap, from each of `paths` in which the RTTM has that label."""
    label = normalize_unicode(label)
    channels_by_id: dict[str, dict[str, list[Turn]]] = {}
    for (recording_id, channel_label), annotation in read_annotations(rttm_path).items():
        channels_by_id.setdefault(recording_id, {})[channel_label] = annotation.turns
    recording_ids = [
        _find_recording_id(path, escape_bytes(default_id), channels_by_id)
        for path, default_id in zip(paths, make_recording_ids(list(paths)))
    ]
    raise_if_errors(
        f"{rttm_path} lacks these recordings:", [name for name in recording_ids if name not in channels_by_id]
    )
    turn_lists = [_select_channel_turns(channels_by_id[name], label, channel) for name in recording_ids]
    labels = sorted({turn.speaker for turns in turn_lists for turn in turns})
    if label not in labels:
        advice = suggest_closest_match(label, labels) if labels else "it has no turns"
        raise SpkidError(f"{rttm_path} has no label {label!r} for this audio; {advice}")
    return [
        cut_speaker_audio(path, turns, label, channel)
        for path, turns in zip(paths, turn_lists)
        if _has_label(turns, label)
    ]


def _has_label(turns: Sequence[Turn], label: str) -> bool:
    return any(turn.speaker == label for turn in turns)


def _find_recording_id(path: str, default_id: str, rttm_ids: Collection[str]) -> str:
    """Return the longest of `rttm_ids` that `path` ends in, with or without its extension, or `default_id`.

    An id has directories or an extension if the recording was diarized beside another of the same name.
    """
    full_path = escape_bytes(normalize_unicode(os.path.abspath(path)))
    variants = full_path, os.path.splitext(full_path)[0]
    matches = [
        name
        for name in rttm_ids
        if len(name) > len(default_id) and any(variant.endswith(f"/{name}") for variant in variants)
    ]
    return max(matches, key=len, default=default_id)


def _select_channel_turns(
    turns_by_channel: Mapping[str, list[Turn]], label: str, channel: str | None
) -> list[Turn]:
    """Return the turns on `channel`, or on all channels if it is None or the RTTM has only one."""
    channel_index = parse_channel(channel)
    if channel_index >= 0 and len(turns_by_channel) > 1:
        return turns_by_channel.get(str(channel_index + 1), [])
    if sum(_has_label(turns, label) for turns in turns_by_channel.values()) > 1:
        raise SpkidError(f"The label {label!r} is on several channels of a recording. Give --channel.")
    return [turn for turns in turns_by_channel.values() for turn in turns]
