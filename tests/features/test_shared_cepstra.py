"""Cepstra from a shared FFT, against each front end alone."""

import numpy as np
import pytest
from msgspec.structs import replace

from scripts.simulate import RATE, synthesize_voice
from spkid.arrays import ragged
from spkid.audio.waveform import Waveform
from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
from spkid.features.settings import FeatureSettings
from spkid.features.shared_cepstra import group_front_ends

LFCC = FeatureSettings(kind="lfcc", rate=RATE)
CHANGES = {
    "kind": "mfcc",
    "rate": 8000,
    "window": 0.02,
    "hop": 0.015,
    "preemphasis": 0.5,
    "remove_dc": False,
    "filters": 35,
    "low": 300,
    "high": 3000,
    "knee": 1000,
    "floor": 20,
    "cepstra": 13,
    "lifter": 0,
    "energy": "none",
    "deltas": 2,
    "delta_width": 3,
    "vad": None,
    "vad_margin": 1,
    "normalise": "none",
    "keep_mean": 0.5,
    "sliding": 1,
}


@pytest.mark.parametrize("key", sorted(set(FeatureSettings.__struct_fields__) - {"prosody"}))
def test_compute_cepstra_matches_separate_front_ends(key):
    """A new setting fails here until it has a value in `CHANGES`, which shows whether it can be shared."""
    changed = replace(LFCC, **{key: CHANGES[key]})
    front_ends = [LFCC, replace(LFCC, filters=31, cepstra=20), changed, replace(changed, deltas=0)]
    waveforms = ragged(Waveform.from_samples(synthesize_voice(1, 0, take, 0.5), RATE) for take in range(3))
    group_by_front_end = group_front_ends(front_ends)
    caches = {group: {} for group in group_by_front_end.values()}

    for settings, rows in zip(front_ends, [[1], [0, 1], [2, 1, 0], [0]]):
        group = group_by_front_end[settings]
        actual = group.compute_cepstra(settings, waveforms[rows], caches[group])

        recordings = [waveform.blocks(settings.sample_rate) for waveform in waveforms[rows]]
        expected, offsets = compute_cepstra(recordings, settings, build_cepstral_tables(settings))
        assert list(map(len, actual)) == offsets.lengths.tolist()
        np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-3)


@pytest.mark.parametrize("change", [{}, {"kind": "plp"}, {"prosody": "appended"}, {"hop": 0.02}])
def test_group_front_ends_omits_those_with_nothing_to_share(change):
    assert not group_front_ends([LFCC, replace(LFCC, **change)])


def test_compute_cepstra_rounds_as_separate_front_ends():
    front_ends = [LFCC, replace(LFCC, kind="mfcc", cepstra=24)]
    waveforms = ragged(Waveform.from_samples(synthesize_voice(1, 0, take, 3), RATE) for take in range(3))
    group = group_front_ends(front_ends)[LFCC]
    for settings in front_ends:
        recordings = [waveform.blocks(RATE) for waveform in waveforms]
        expected, _ = compute_cepstra(recordings, settings, build_cepstral_tables(settings))
        np.testing.assert_array_equal(
            np.concatenate(group.compute_cepstra(settings, waveforms, {})), expected
        )
