"""PLP cepstra, against their definition and against Kaldi."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter

from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
from spkid.features.settings import FeatureSettings
from spkid.formats.kaldi.ark import read_matrix
from tests.spoken import RATE, synthesize_phone

PHONES = [synthesize_phone(phone, 1, np.random.default_rng(0)) for phone in "abcdef"]
SAMPLES = np.concatenate(PHONES).astype(np.float32)


def extract_plp(samples, **options):
    settings = FeatureSettings(kind="plp", rate=RATE, filters=23, cepstra=18, floor=None, **options)
    return compute_cepstra([[samples]], settings, build_cepstral_tables(settings))[0]


def test_plp_matches_all_pole_model_cepstrum():
    powers = abs(np.fft.rfft(SAMPLES[:200] * np.hamming(200), 256)) ** 2
    edge_mels = np.linspace(*1127 * np.log(1 + np.array([20, RATE / 2]) / 700), 25)
    bin_mels = 1127 * np.log(1 + np.fft.rfftfreq(256, 1 / RATE) / 700)
    loudness = []
    for band in range(23):
        hz = 700 * (np.exp(edge_mels[band + 1] / 1127) - 1)
        weight = hz**4 * (hz**2 + 1200**2) / (hz**2 + 400**2) ** 2 / (hz**2 + 3100**2)
        triangle = np.interp(bin_mels, edge_mels[band : band + 3], [0, 1, 0])
        loudness.append((weight * powers @ triangle) ** (1 / 3))
    autocorrelation = np.fft.irfft([loudness[0], *loudness, loudness[-1]])
    lpc = [1, *-solve_toeplitz(autocorrelation[:17], autocorrelation[1:18])]
    expected = np.fft.irfft(-2 * np.log(abs(np.fft.rfft(lpc, 4096))))[1:18]
    actual = extract_plp(SAMPLES, preemphasis=0, remove_dc=False, lifter=0)
    np.testing.assert_allclose(actual[0, 1:], expected, atol=1e-5)


def test_plp_finite_for_silence_and_pure_tone():
    tone = np.sin(np.arange(2000, dtype=np.float32))
    assert np.isfinite(extract_plp(np.concatenate([0 * tone, tone]))).all()


@pytest.mark.skipif(not shutil.which("compute-plp-feats"), reason="Kaldi is not on PATH")
def test_plp_matches_kaldi(tmp_path):
    # Kaldi would pre-emphasize each frame separately, which loses the frame's first sample.
    soundfile.write(tmp_path / "a.wav", lfilter([1, -0.97], 1, SAMPLES), RATE, "PCM_16")
    samples = lfilter([1], [1, -0.97], soundfile.read(tmp_path / "a.wav")[0]).astype(np.float32)
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    options = f"--sample-frequency={RATE} --dither=0 --window-type=hamming --num-ceps=18 --lpc-order=17"
    options += " --raw-energy=false --preemphasis-coefficient=0 scp:wav.scp ark,scp:a.ark,a.scp"
    subprocess.run(["compute-plp-feats", *options.split()], cwd=tmp_path, check=True)
    scp_entry = (tmp_path / "a.scp").read_text().split()[1]
    # The first frame differs, as spkid extends the signal's DC level before its start.
    expected = read_matrix(f"{tmp_path}/{scp_entry}")[1:]
    actual = extract_plp(samples)[1:][: len(expected)]
    np.testing.assert_allclose(actual[:, 1:], expected[:, 1:], atol=1e-3)
    # Kaldi's samples are 16-bit integers, and its energy covers both halves of the spectrum.
    np.testing.assert_allclose(actual[:, 0] + np.log(2**31), expected[:, 0], atol=0.01)
