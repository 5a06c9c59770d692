"""Cepstra for several front ends, from one FFT of each frame."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec
import numpy as np

from spkid.arrays import Array, make_batch_slices, ragged
from spkid.audio.waveform import Waveform
from spkid.features.cepstra import FRAME_BATCH_SIZE, CepstralTables, build_cepstral_tables, compute_cepstra
from spkid.features.settings import FeatureSettings

SPECTRUM_KEYS = ("sample_rate", "window", "hop", "preemphasis", "remove_dc", "floor")
"""The settings that `compute_cepstra` applies to all filters alike."""
TABLE_KEYS = ("kind", "filters", "low", "high", "knee", "cepstra", "lifter")
"""With the spectrum's, the settings that determine the `CepstralTables`."""

type SettingValues = tuple[object, ...]
type CepstraCache = dict[tuple[Waveform, SettingValues], Array]
"""Cepstra by their waveform and their values of `TABLE_KEYS`."""


class SharedCepstra:
    """MFCC and LFCC `front_ends` that have the same `SPECTRUM_KEYS`."""

    def __init__(self, front_ends: Sequence[FeatureSettings]) -> None:
        self._front_end_by_key = {_get_values(settings, TABLE_KEYS): settings for settings in front_ends}
        filter_count = sum(settings.filters for settings in self._front_end_by_key.values())
        self._settings = msgspec.structs.replace(front_ends[0], filters=filter_count)

    @cached_property
    def _tables(self) -> dict[SettingValues, CepstralTables]:
        return {key: build_cepstral_tables(settings) for key, settings in self._front_end_by_key.items()}

    @cached_property
    def _joint_tables(self) -> CepstralTables:
        """Tables that give the log energies of each front end's filters in turn, and then of the frame."""
        bands = []
        first_filter = 0
        for tables in self._tables.values():
            bands.append(tables.bands + [first_filter, first_filter, 0, 0])
            first_filter += tables.filters.shape[1]
        filters = np.hstack([tables.filters for tables in self._tables.values()])
        return CepstralTables(filters, np.vstack(bands), np.eye(first_filter + 1, dtype=np.float32))

    def compute_cepstra(self, settings: FeatureSettings, waveforms: Array, cache: CepstraCache) -> Array:
        """Return the ragged cepstra [frames, cepstra] of `waveforms` for one of the front ends.

        `cache` gets those of all the front ends, for any waveform that it lacks.
        """
        key = _get_values(settings, TABLE_KEYS)
        if new_waveforms := [waveform for waveform in waveforms if (waveform, key) not in cache]:
            cache |= self._compute_all_cepstra(new_waveforms)
        return ragged(cache[waveform, key] for waveform in waveforms)

    def _compute_all_cepstra(self, waveforms: list[Waveform]) -> CepstraCache:
        recordings = (waveform.blocks(self._settings.sample_rate) for waveform in waveforms)
        log_energies, offsets = compute_cepstra(recordings, self._settings, self._joint_tables)
        # The products are those of a front end alone, as a UBM's training would amplify any other rounding.
        batches = [log_energies[rows] for rows in make_batch_slices(len(log_energies), FRAME_BATCH_SIZE)]
        cache: CepstraCache = {}
        first_filter = 0
        for key, tables in self._tables.items():
            filters = slice(first_filter, first_filter + tables.filters.shape[1])
            cepstra = np.vstack(
                [np.hstack([batch[:, filters], batch[:, -1:]]) @ tables.transform for batch in batches]
            )
            cache |= {(waveform, key): rows for waveform, rows in zip(waveforms, offsets.split(cepstra))}
            first_filter = filters.stop
        return cache


def group_front_ends(front_ends: Iterable[FeatureSettings]) -> dict[FeatureSettings, SharedCepstra]:
    """Return the group of each of `front_ends` that has its spectrum in common with a different one."""
    groups: dict[SettingValues, list[FeatureSettings]] = {}
    for settings in dict.fromkeys(front_ends):
        if settings.kind in ("mfcc", "lfcc") and settings.prosody == "none":
            groups.setdefault(_get_values(settings, SPECTRUM_KEYS), []).append(settings)
    group_by_front_end: dict[FeatureSettings, SharedCepstra] = {}
    for members in groups.values():
        if len(members) > 1:
            group_by_front_end |= dict.fromkeys(members, SharedCepstra(members))
    return group_by_front_end


def _get_values(settings: FeatureSettings, keys: Sequence[str]) -> SettingValues:
    return tuple(getattr(settings, key) for key in keys)
