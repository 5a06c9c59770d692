"""The classification of frames as speech or non-speech."""

import csv

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice
from scripts.sounds import KINDS, synthesize_sound
from spkid.audio.clips import Clip, read_clip
from spkid.audio.samples import convert_to_mono
from spkid.audio.speech_classifier import HOP_SECONDS, SAMPLE_RATE, detect_speech, fit_steadiness_limit


def classify_samples(samples, **options):
    return detect_speech([convert_to_mono(samples, RATE, SAMPLE_RATE)], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_detect_speech_rejects_non_speech(kind):
    assert [classify_samples(synthesize_sound(kind, seed)).seconds for seed in (0, 3)] == [0, 0]


def test_detect_speech_accepts_simulated_voices_at_any_gain():
    for speaker in range(30):
        samples = synthesize_voice(speaker, speaker % 3, 0, 3.0)
        speech_seconds = classify_samples(samples).seconds
        assert speech_seconds > 1.2
    assert classify_samples(np.pad(samples / 1000, 80000)).seconds == pytest.approx(speech_seconds, abs=0.3)


def test_detect_speech_after_music_with_any_block_size():
    music_then_speech = np.concatenate([synthesize_sound("chords", 0, 10), synthesize_voice(1, 0, 0, 10)])
    samples = convert_to_mono(music_then_speech, RATE, SAMPLE_RATE)
    is_speech = detect_speech([samples]).is_speech
    assert not is_speech[: round(8 / HOP_SECONDS)].any()
    assert is_speech[round(12 / HOP_SECONDS) :].mean() > 0.5
    np.testing.assert_array_equal(detect_speech(np.array_split(samples, 70)).is_speech, is_speech)


@pytest.mark.parametrize("manifest", ["libri.csv", "digits.csv"])
def test_detect_speech_accepts_real_speech(real_data, manifest):
    with open(real_data / manifest) as file:
        paths = [real_data / row["path"] for row in csv.DictReader(file)]
    is_accepted = []
    for path in paths[:: len(paths) // 100]:
        activity = detect_speech([read_clip(Clip(str(path)), SAMPLE_RATE)])
        is_accepted.append(activity.is_speech.sum() > 0.9 * activity.is_active.sum())
    assert np.mean(is_accepted) >= 0.97


@pytest.mark.parametrize("kind", ["chirps", "keypad", "violin"])
def test_detect_speech_rejects_noisy_non_speech(kind):
    for seed in range(6):
        samples = synthesize_sound(kind, seed, 2.0)
        noise = 0.2 * samples.std() * np.random.default_rng(seed).standard_normal(len(samples))
        assert classify_samples(samples + noise).seconds == 0


def test_fit_steadiness_limit_rejects_speech_like_music():
    limit = fit_steadiness_limit(
        classify_samples(synthesize_voice(speaker, 0, 0, 3.0)) for speaker in range(20)
    )
    music = synthesize_sound("plucked", 319, 4.0)
    assert classify_samples(music).seconds > 0
    assert classify_samples(music, max_steadiness=limit).seconds == 0
