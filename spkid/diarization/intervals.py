"""Operations on time intervals, held as arrays [intervals, 2] of starts and exclusive ends."""

from collections.abc import Sequence

import numpy as np

from spkid.arrays import Array
from spkid.formats.rttm import TimeSpan, Turn


def find_runs(mask: Array) -> Array:
    """Return the interval of frame indices of each run of true values in `mask`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def merge_close_intervals(intervals: Array, max_gap: float) -> Array:
    """Merge those of the sorted `intervals` that are at most `max_gap` apart."""
    if not len(intervals):
        return intervals
    ends = np.maximum.accumulate(intervals[:, 1])
    is_gap = intervals[1:, 0] - ends[:-1] > max_gap
    return np.column_stack([intervals[np.r_[True, is_gap], 0], ends[np.r_[is_gap, True]]])


def split_at_minima(values: Array, max_length: float) -> Array:
    """Split the indices of `values` recursively, and return sorted intervals of at most about `max_length`.

    Each boundary is at the lowest value that leaves half of `max_length` on both sides.
    """
    min_length = max(int(max_length / 2), 1)
    intervals = []
    pending_intervals = [(0, len(values))]
    while pending_intervals:
        start, end = pending_intervals.pop()
        candidates = values[start + min_length : max(end - min_length, 0)]
        if not len(candidates):
            intervals.append((start, end))
            continue
        # The middle one of equal minima keeps the recursion shallow.
        minima = np.flatnonzero(candidates == candidates.min())
        boundary = start + min_length + minima[len(minima) // 2]
        pending_intervals += [(boundary, end), (start, boundary)]
    return np.array(intervals)


def compute_union(intervals: Sequence[TimeSpan]) -> Array:
    """Return the sorted, disjoint intervals that cover the same time as `intervals`."""
    return merge_close_intervals(np.array(sorted(intervals), float).reshape(-1, 2), 0)


def intersect_intervals(intervals: Array, regions: Array) -> list[TimeSpan]:
    """Return the parts of `intervals` that lie in the sorted, disjoint `regions`."""
    first_indices = regions[:, 1].searchsorted(intervals[:, 0], "right")
    end_indices = regions[:, 0].searchsorted(intervals[:, 1])
    return [
        (max(start, region_start), min(end, region_end))
        for (start, end), first_index, end_index in zip(intervals, first_indices, end_indices)
        for region_start, region_end in regions[first_index:end_index]
    ]


def find_non_overlapped_intervals(turns: Sequence[Turn], speaker: str) -> list[TimeSpan]:
    """Return the sorted, disjoint intervals in which `speaker` is the only one of `turns` who talks."""
    speaker_intervals = compute_union([turn[:2] for turn in turns if turn.speaker == speaker])
    other_intervals = compute_union([turn[:2] for turn in turns if turn.speaker != speaker])
    complement = np.r_[0, other_intervals.ravel(), np.inf].reshape(-1, 2)
    return intersect_intervals(speaker_intervals, complement)


def compute_region_mask(regions: Array, frame_starts: Array, hop_seconds: float) -> Array:
    """Return a mask of the frames that overlap any of the sorted, disjoint `regions`. All are in seconds."""
    started_counts = regions[:, 0].searchsorted(frame_starts + hop_seconds)
    ended_counts = regions[:, 1].searchsorted(frame_starts, "right")
    return started_counts > ended_counts


def find_nearest_indices(sorted_times: Array, query_times: Array) -> Array:
    """Return the index of the nearest of `sorted_times` for each of `query_times`."""
    return np.interp(query_times, sorted_times, np.arange(len(sorted_times))).round().astype(int)
