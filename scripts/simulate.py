#!/usr/bin/env python3
"""Write a corpus of simulated voices. They are buzzes through moving resonances, not speech.

Each voice has a pitch, a vocal tract and an accent; each recording session bends them a little, and has a
microphone and a noise level of its own. Metrics on them show that a system runs, not how good it is.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import istft, stft

RATE = 16000
VOWELS = np.array(
    [
        [730, 1090, 2440, 3500, 4500],
        [270, 2290, 3010, 3700, 4600],
        [300, 870, 2240, 3400, 4400],
        [530, 1840, 2480, 3550, 4550],
        [570, 840, 2410, 3450, 4450],
        [660, 1720, 2410, 3500, 4500],
    ]
)
WORDS = {"one": [2, 0, 3], "two": [1, 2, 4], "three": [3, 1, 5]}


def synthesize_voice(
    speaker: int, session: int, take: int, seconds: float = 2.0, word: str = ""
) -> np.ndarray:
    """Return float32 samples at `RATE`, seeded by the three indices. `word` selects a vowel sequence."""
    speaker_rng, session_rng, take_rng = (
        np.random.default_rng(seed)
        for seed in ([speaker], [speaker, session, 1], [speaker, session, take, 2])
    )
    is_male = speaker % 2
    pitch = (115 if is_male else 205) * np.exp(speaker_rng.normal(0, 0.12) + session_rng.normal(0, 0.05))
    formants = (
        VOWELS
        * (1 if is_male else 1.15)
        * np.exp(speaker_rng.normal(0, 0.03) + speaker_rng.normal(0, 0.035, VOWELS.shape))
    )
    formants = formants * np.exp(session_rng.normal(0, 0.02, VOWELS.shape))
    time = np.arange(int(seconds * RATE)) / RATE
    cycles = (
        np.cumsum(pitch * (1 + 0.08 * np.sin(take_rng.uniform(2, 6) * time + take_rng.uniform(0, 6)))) / RATE
    )
    source = np.diff(np.floor(cycles), prepend=0) + 0.02 * take_rng.standard_normal(len(time))
    frequencies_hz, frame_times, spectrum = stft(source, RATE, nperseg=512)
    vowels = WORDS[word] if word else take_rng.integers(len(VOWELS), size=max(int(6 * seconds), 2))
    targets = formants[vowels] * np.exp(take_rng.normal(0, 0.03, (len(vowels), VOWELS.shape[1])))
    knots = np.repeat(np.arange(len(vowels)), 2) + np.tile([0.2, 0.8], len(vowels))
    gains = np.zeros(spectrum.shape)
    for formant_index, track in enumerate(np.repeat(targets, 2, axis=0).T):
        centre = np.interp(frame_times, knots * seconds / len(vowels), track)
        gains += 0.6**formant_index / (
            1 + ((frequencies_hz[:, None] - centre) / (60 + 25 * formant_index)) ** 2
        )
    microphone = 10 ** (
        np.interp(frequencies_hz, np.linspace(0, RATE / 2, 7), session_rng.normal(0, 3, 7)) / 20
    )
    samples = istft(spectrum * gains * microphone[:, None], RATE, nperseg=512)[1][: len(time)]
    samples *= np.abs(np.sin(np.pi * time * len(vowels) / seconds)) ** 0.8
    samples += samples.std() * 10 ** (-session_rng.uniform(22, 38) / 20) * take_rng.standard_normal(len(time))
    return (0.5 * samples / np.abs(samples).max()).astype(np.float32)


def write_corpus(
    directory: Path,
    background: int = 60,
    enrolled: int = 24,
    unknown: int = 4,
    takes: int = 4,
    seconds: float = 3.0,
    words: bool = False,
) -> Path:
    """Write three sessions of each speaker, and return the manifest. Enrollment uses the first session."""
    rows = []
    for speaker, kind in enumerate(["background"] * background + ["test"] * enrolled + ["unknown"] * unknown):
        name = f"simulated{speaker:03}"
        for session, take in np.ndindex(3, takes):
            word = list(WORDS)[take % len(WORDS)] if words else ""
            path = f"{name}/session{session}/{take}.wav"
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(directory / path, synthesize_voice(speaker, session, take, seconds, word), RATE)
            role = "enrol" if kind == "test" and session == 0 else kind
            rows.append([f"{name}-{session}-{take}", path, name, session, "fm"[speaker % 2], role, word])
    with open(directory / "corpus.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["utterance", "path", "speaker", "session", "sex", "role", "text"], *rows]
        )
    return directory / "corpus.csv"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    print("Simulated voices, not real speech:", write_corpus(parser.parse_args().directory))
