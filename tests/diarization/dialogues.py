"""Simulated conversations and enrollments."""

import numpy as np
import soundfile

from scripts.simulate import RATE, synthesize_voice
from spkid import Turn

TURN_SECONDS = 5
THRESHOLD = 2.4
"""Between the target and the impostor scores of the `model` fixture for the speakers 12, 13 and 19."""


def simulate_dialogue(speakers, first_take=10):
    """Return audio in which each of `speakers` has two turns, and the turns, labelled by position."""
    order = [*speakers, *speakers]
    parts = [
        synthesize_voice(speaker, 0, first_take + row, TURN_SECONDS) for row, speaker in enumerate(order)
    ]
    turns = [
        Turn(TURN_SECONDS * row, TURN_SECONDS * (row + 1), f"speaker{speakers.index(speaker) + 1}")
        for row, speaker in enumerate(order)
    ]
    return (np.concatenate(parts), RATE), turns


def write_dialogue(path, speakers, first_take=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    audio, turns = simulate_dialogue(speakers, first_take)
    soundfile.write(path, *audio)
    return turns


def simulate_enrollment(speaker):
    return [(synthesize_voice(speaker, 0, take, 6), RATE) for take in range(3)]


def get_label_at(turns, seconds):
    (label,) = (speaker for start, end, speaker in turns if start <= seconds < end)
    return label
