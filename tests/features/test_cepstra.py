"""MFCC and LFCC extraction."""

import numpy as np
import pytest
import python_speech_features
from hypothesis import given
from hypothesis import strategies as st

from scripts.simulate import synthesize_voice
from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
from spkid.features.settings import FeatureSettings


def extract_cepstra(blocks, **options):
    settings = FeatureSettings(**options)
    return compute_cepstra([blocks], settings, build_cepstral_tables(settings))[0]


@pytest.mark.parametrize(
    ("rate", "fft_size", "sample_count"),
    [(16000, 512, 40000), (16000, 512, 560), (16000, 512, 100), (8000, 256, 9001), (44100, 2048, 30000)],
)
def test_mfcc_matches_python_speech_features(rate, fft_size, sample_count):
    samples = synthesize_voice(1, 0, 0, 3)[5000 : 5000 + sample_count]
    expected = python_speech_features.mfcc(
        samples.astype(float),
        rate,
        numcep=20,
        nfilt=26,
        nfft=fft_size,
        lowfreq=20,
        highfreq=3900,
        winfunc=np.hamming,
    )
    actual = extract_cepstra(
        [samples], rate=rate, cepstra=20, filters=26, high=3900, remove_dc=False, floor=None
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_lfcc_matches_formula():
    samples = synthesize_voice(1, 0, 0)
    frame = (samples[1:] - 0.97 * samples[:-1])[7999:8399].astype(float)
    powers = abs(np.fft.rfft(frame * np.hamming(400), 512)) ** 2 / 512
    edges = np.linspace(20, 7600, 42)
    frequencies = np.arange(257) * 16000 / 512
    filters = np.array([np.interp(frequencies, edges[index : index + 3], [0, 1, 0]) for index in range(40)])
    dct = np.sqrt(2 / 40) * np.cos(np.pi * np.outer(np.arange(1, 30), np.arange(40) + 0.5) / 40)
    expected = [np.log(powers.sum()), *dct @ np.log(filters @ powers)]
    actual = extract_cepstra([samples], kind="lfcc", remove_dc=False, floor=None, lifter=0)[50]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(st.lists(st.integers(0, 8000), max_size=6))
def test_cepstra_independent_of_block_boundaries(boundaries):
    samples = synthesize_voice(2, 0, 0, 0.5)
    actual = extract_cepstra(np.split(samples, sorted(boundaries)))
    np.testing.assert_allclose(actual, extract_cepstra([samples]), atol=1e-3)


@given(st.lists(st.integers(400, 50000), min_size=1, max_size=5))
def test_cepstra_independent_of_batching(lengths):
    samples = synthesize_voice(2, 0, 0, 4)
    recordings = [[samples[-length:] + dc_offset] for dc_offset, length in enumerate(lengths)]
    cepstra, offsets = compute_cepstra(
        recordings, FeatureSettings(), build_cepstral_tables(FeatureSettings())
    )
    for blocks, actual in zip(recordings, offsets.split(cepstra), strict=True):
        # The tolerance is for float32 with a DC offset of up to 4.
        np.testing.assert_allclose(actual, extract_cepstra(blocks), atol=3e-2)


def test_narrowband_filter_bank_without_empty_filters():
    assert (build_cepstral_tables(FeatureSettings(rate=8000, floor=None)).filters.sum(0) > 0).all()
