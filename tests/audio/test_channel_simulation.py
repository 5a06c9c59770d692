"""Simulated rooms, microphones, noises and codecs."""

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice
from spkid.audio.channel_simulation import (
    CODECS,
    apply_clipping,
    apply_filter,
    apply_lossy_compression,
    apply_telephone_codec,
    generate_hall_response,
    generate_mains_hum,
    generate_microphone_gains,
    generate_noise,
    generate_room_response,
    mix_at_snr,
)

SPEECH = synthesize_voice(0, 0, 0)


def compute_crest_factor(samples):
    return abs(samples).max() / samples.std()


def test_apply_filter_matches_convolution():
    response = generate_room_response(np.random.default_rng(0), RATE)
    expected = np.convolve(SPEECH, response)[: len(SPEECH)]
    np.testing.assert_allclose(apply_filter(SPEECH, response, None), expected, atol=1e-4)


def test_mix_at_snr_reaches_requested_ratio():
    noise = generate_noise(np.random.default_rng(0), RATE, len(SPEECH))
    added_noise = mix_at_snr(SPEECH, noise, 12) - SPEECH
    assert 20 * np.log10(np.linalg.norm(SPEECH) / np.linalg.norm(added_noise)) == pytest.approx(12, abs=0.01)


def test_band_limit_attenuates_both_edges():
    wideband = generate_microphone_gains(np.random.default_rng(1), RATE, 257, is_band_limited=False)
    narrowband = generate_microphone_gains(np.random.default_rng(1), RATE, 257, is_band_limited=True)
    relative_gains = narrowband / wideband
    assert relative_gains[[0, -1]].max() < 0.5
    assert relative_gains[48] > 0.95


@pytest.mark.parametrize("codec", CODECS)
def test_telephone_codec_output_correlates_with_input(codec):
    assert 0.7 < np.corrcoef(apply_telephone_codec(SPEECH, RATE, codec), SPEECH)[0, 1] < 0.99999


def test_hall_response_decays_faster_at_high_frequencies():
    tail = generate_hall_response(np.random.default_rng(1), RATE)[1:]
    early, late = (abs(np.fft.rfft(half[:3200])) for half in np.array_split(tail, 2))
    assert late[:150].sum() / early[:150].sum() > late[-400:].sum() / early[-400:].sum()


def test_mains_hum_contains_only_harmonics():
    powers = abs(np.fft.rfft(generate_mains_hum(np.random.default_rng(0), RATE, RATE))) ** 2
    assert max(powers[::50].sum(), powers[::60].sum()) > 0.999 * powers.sum()


def test_clipping_reduces_crest_factor():
    rng = np.random.default_rng(0)
    samples = rng.laplace(size=RATE).astype(np.float32) / 20
    assert compute_crest_factor(apply_clipping(samples, rng)) < compute_crest_factor(samples) / 2


def test_lossy_compression_preserves_length():
    rng = np.random.default_rng(0)
    samples = rng.laplace(size=RATE).astype(np.float32) / 20
    for _ in range(4):
        decoded = apply_lossy_compression(samples, RATE, rng)
        assert len(decoded) == len(samples)
        assert decoded.std() > 0.001
        assert not np.allclose(decoded, samples)
