"""Simulated speech: each phone is noise with two resonances, which each voice shifts in its own way."""

import csv
import zlib

import numpy as np
import soundfile

RATE = 8000


def synthesize_phone(phone, speaker, rng):
    count = int(RATE * rng.uniform(0.08, 0.13))
    if phone == "sil":
        return 1e-3 * rng.normal(size=count)
    centres = np.random.default_rng(zlib.crc32(phone.encode())).uniform([300, 1300], [1100, 3000])
    centres = np.append(centres * (0.8 + 0.4 * (speaker * 0.618 % 1)), 3300 + 600 * (speaker * 0.414 % 1))
    shape = 0.02 + np.exp(-0.5 * np.square((np.fft.rfftfreq(count, 1 / RATE) - centres[:, None]) / 90)).sum(0)
    return 0.2 * np.fft.irfft(np.fft.rfft(rng.normal(size=count)) * shape, count)


def write_corpus(directory, rows):
    """`rows` are (speaker number, role, text, phones). Returns the manifest."""
    rng = np.random.default_rng(0)
    with open(directory / "corpus.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["utterance", "path", "speaker", "session", "role", "text"])
        for index, (speaker, role, text, phones) in enumerate(rows):
            samples = np.concatenate([synthesize_phone(phone, speaker, rng) for phone in phones])
            soundfile.write(directory / f"u{index:03}.wav", samples, RATE)
            table.writerow([f"u{index:03}", f"u{index:03}.wav", f"s{speaker}", role, role, text])
    return directory / "corpus.csv"
