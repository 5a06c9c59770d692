"""Diarization of a call that has one speaker on each channel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spkid.arrays import Array
from spkid.audio.framing import split_into_frames
from spkid.audio.quality import DOMINANCE_DB, POWER_FRAMES_PER_SECOND
from spkid.audio.waveform import Waveform
from spkid.diarization.frame_labels import NO_SPEAKER, FrameLabels
from spkid.diarization.intervals import compute_region_mask, find_nearest_indices


def label_by_channel(
    channel_labels: Sequence[FrameLabels], waveforms: Sequence[Waveform], speech_regions: Array | None
) -> tuple[FrameLabels, int]:
    """Return labels that are channel indices, and the number of clusters on all the channels together.

    `channel_labels` are the results of diarizing each of the two `waveforms` separately. A frame of the
    known `speech_regions` in which no channel is active goes to the loudest channel.
    """
    reference = channel_labels[0]
    frame_starts = reference.start_seconds + reference.hop_seconds * np.arange(len(reference.labels))
    labels = np.column_stack([channel.labels[:, 0] for channel in channel_labels])
    is_speech = labels != NO_SPEAKER
    powers = np.column_stack([_compute_powers(waveform, frame_starts) for waveform in waveforms])
    # Each power is relative to the channel's active speech level, so the gains do not matter.
    powers /= np.average(powers, 0, is_speech)
    levels_db = 10 * np.log10(powers)
    # A microphone also picks up the other speaker, whose own channel then dominates.
    is_active = is_speech & (levels_db > levels_db.max(1, keepdims=True) - DOMINANCE_DB)
    speech_powers = powers * is_speech
    power_margins = speech_powers - speech_powers[:, ::-1]
    cluster_count = 0
    for speakers, mask, margins in zip(labels.T, is_active.T, power_margins.T):
        mask &= ~np.isin(speakers, _find_echo_clusters(speakers, margins))
        cluster_count += len(np.unique(speakers[mask]))
    if speech_regions is not None:
        is_in_region = compute_region_mask(speech_regions, frame_starts, reference.hop_seconds)
        unassigned_frames = np.flatnonzero(is_in_region & ~is_active.any(1))
        is_active[unassigned_frames, levels_db[unassigned_frames].argmax(1)] = True
    channel_indices = np.where(is_active, np.arange(len(waveforms)), NO_SPEAKER)
    return replace(reference, labels=channel_indices), cluster_count


def _compute_powers(waveform: Waveform, times: Array) -> Array:
    """Return the positive signal power at each of `times`, in seconds."""
    hop_samples = waveform.rate // POWER_FRAMES_PER_SECOND
    frame_blocks = split_into_frames(waveform.blocks(waveform.rate), hop_samples, hop_samples)
    powers = np.concatenate([frames.var(1) for frames in frame_blocks])
    centers = hop_samples * (np.arange(len(powers)) + 0.5) / waveform.rate
    return powers[find_nearest_indices(centers, times)] + 1e-12


def _find_echo_clusters(labels: Array, power_margins: Array) -> Array:
    """Return the clusters of a channel, other than its main one, that are an echo of the other channel.

    `power_margins` [frames] are this channel's speech power minus the other's. An echo's sum is negative.
    """
    is_speech = labels != NO_SPEAKER
    cluster_margins = np.bincount(labels[is_speech], power_margins[is_speech])
    is_echo = cluster_margins < 0
    is_echo[cluster_margins.argmax()] = False
    return np.flatnonzero(is_echo)
