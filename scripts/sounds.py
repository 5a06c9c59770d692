"""Seeded sounds that are not speech."""

import numpy as np
from scipy.signal import butter, fftconvolve, sosfilt

RATE = 16000
SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12, 14, 16])


def _generate_coloured_noise(rng, time, slope=None):
    spectrum = np.fft.rfft(rng.standard_normal(len(time)))
    slope = rng.uniform(0, 1) if slope is None else slope
    noise = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(len(time), 1 / RATE), 20) ** slope, len(time))
    return noise / noise.std()


def _synthesize_harmonics(frequencies_hz, gains):
    phase = 2 * np.pi * np.cumsum(frequencies_hz) / RATE
    return sum(gain * np.sin(n * phase) * (n * frequencies_hz < RATE / 2) for n, gain in enumerate(gains, 1))


def _draw_harmonic_gains(rng):
    return rng.uniform(0.3, 1, 20) / np.arange(1, 21) ** rng.uniform(0.7, 2)


def _draw_syllable_envelope(rng, time):
    return np.abs(np.sin(np.pi * rng.uniform(2, 6) * time)) ** rng.uniform(1, 3)


def _synthesize_notes(rng, time, voices=1, decay=0.0, vibrato=0.0):
    sound = np.zeros(len(time))
    beat = rng.uniform(0.14, 0.4)
    timbre = _draw_harmonic_gains(rng)
    key = rng.uniform(100, 300)
    start = 0
    while start < len(time):
        length = int(RATE * beat * rng.choice([1, 1, 2]))
        note_time = time[: min(length * (2 if decay else 1), len(time) - start)]
        shape = (
            np.minimum(note_time / 0.015, 1)
            * np.minimum(note_time[::-1] / 0.04, 1)
            * np.exp(-decay * note_time)
        )
        for step in rng.choice(SCALE, voices, replace=False):
            frequencies_hz = key * 2 ** (step / 12) * (1 + vibrato * np.sin(2 * np.pi * 5.5 * note_time))
            gains = [gain * np.exp(-0.3 * decay * n * note_time) for n, gain in enumerate(timbre)]
            sound[start : start + len(note_time)] += shape * _synthesize_harmonics(frequencies_hz, gains)
        start += length
    return sound / sound.std()


def _synthesize_drums(rng, time):
    beat = rng.uniform(0.2, 0.35)
    note_time = time % beat
    beat_index = (time // beat).astype(int)
    kick = (
        3
        * np.sin(2 * np.pi * (55 * note_time - 4 * np.exp(-25 * note_time)))
        * np.exp(-12 * note_time)
        * (beat_index % 2 == 0)
    )
    sound = kick + _generate_coloured_noise(rng, time, 0.1) * np.exp(-25 * note_time) * np.where(
        beat_index % 2, 1, 0.3
    )
    return sound / sound.std()


def _add_reverberation(rng, sound):
    response = rng.standard_normal(RATE // 2) * np.exp(-np.arange(RATE // 2) / RATE * 14) * 0.03
    response[0] = 1
    return fftconvolve(sound, response)[: len(sound)]


def _synthesize_dtmf(rng, time):
    keys = (time / 0.2).astype(int)
    rows, columns = (rng.choice(f, keys[-1] + 1)[keys] for f in ([697, 770, 852, 941], [1209, 1336, 1477]))
    return (np.sin(2 * np.pi * rows * time) + np.sin(2 * np.pi * columns * time)) * (time % 0.2 < 0.12)


def _synthesize_rumble(rng, time):
    low = rng.uniform(80, 600)
    return sosfilt(
        butter(2, [low, 1.5 * low], "band", fs=RATE, output="sos"), _generate_coloured_noise(rng, time, 0)
    )


def _draw_siren_frequencies(rng, time):
    return rng.uniform(150, 700) * (1 + 0.3 * np.sin(2 * np.pi * rng.uniform(0.3, 2) * time))


KINDS = {
    "dither": lambda rng, t: rng.integers(-1, 2, len(t)).astype(float),
    "noise": _generate_coloured_noise,
    "bursts": lambda rng, t: _generate_coloured_noise(rng, t) * _draw_syllable_envelope(rng, t),
    "rumble": lambda rng, t: _synthesize_rumble(rng, t) * _draw_syllable_envelope(rng, t),
    "clicks": lambda rng, t: _add_reverberation(rng, (rng.random(len(t)) < 6 / RATE) + (t == t[99]) * 1.0),
    "hum": lambda rng, t: _synthesize_harmonics(
        np.full(len(t), rng.choice([50, 60, 100, 120])), _draw_harmonic_gains(rng)
    ),
    "tone": lambda rng, t: np.sin(2 * np.pi * 80 * 40 ** rng.random() * t),
    "beeps": lambda rng, t: (
        np.sin(2 * np.pi * 100 * 20 ** rng.random() * t) * _draw_syllable_envelope(rng, t)
    ),
    "buzzer": lambda rng, t: (
        _synthesize_harmonics(np.full(len(t), rng.uniform(90, 300)), _draw_harmonic_gains(rng))
        * _draw_syllable_envelope(rng, t)
    ),
    "keypad": _synthesize_dtmf,
    "sweep": lambda rng, t: _synthesize_harmonics(
        np.geomspace(rng.uniform(50, 200), rng.uniform(400, 7000), len(t)), [1]
    ),
    "chirps": lambda rng, t: (
        _synthesize_harmonics(_draw_siren_frequencies(rng, t), [1]) * _draw_syllable_envelope(rng, t)
    ),
    "siren": lambda rng, t: _synthesize_harmonics(_draw_siren_frequencies(rng, t), _draw_harmonic_gains(rng)),
    "melody": _synthesize_notes,
    "plucked": lambda rng, t: _synthesize_notes(rng, t, decay=rng.uniform(3, 9)),
    "violin": lambda rng, t: _synthesize_notes(rng, t, vibrato=rng.uniform(0.004, 0.015)),
    "chords": lambda rng, t: _synthesize_notes(rng, t, voices=3, decay=rng.uniform(0, 5)),
    "drums": _synthesize_drums,
    "band": lambda rng, t: _add_reverberation(
        rng,
        _synthesize_notes(rng, t, 3, 3)
        + _synthesize_notes(rng, t, vibrato=0.006)
        + rng.uniform(0.3, 1) * _synthesize_drums(rng, t),
    ),
}


def synthesize_sound(kind, seed=0, seconds=4.0):
    """Return one of the `KINDS` over a faint noise floor. An odd `seed` adds a pause on both sides."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    samples = np.pad(KINDS[kind](rng, np.arange(int(seconds * RATE)) / RATE), seed % 2 * RATE // 2)
    samples += samples.std() * 10 ** (-rng.uniform(25, 70) / 20) * rng.standard_normal(len(samples))
    return (samples / np.abs(samples).max() * (1e-4 if kind == "dither" else 0.5)).astype(np.float32)
