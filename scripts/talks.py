"""Hard conversations with known turns: overlap, short turns, back-channels, rooms, noise and telephones.

usage: python -m scripts.talks MANIFEST DIRECTORY [COUNT [SEED]]
Only the manifest's `background` rows are read. Writes DIRECTORY/talkNN.wav and DIRECTORY/reference.rttm.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from spkid import Turn, write_rttm
from spkid.audio import channel_simulation as channels
from spkid.audio.clips import Clip, read_clip
from spkid.corpora import DataSettings, load_corpus

RATE = 16000
HOP_SAMPLES = 320
DURATIONS_SECONDS = (30, 60, 60, 180)
MAX_PAUSE_SECONDS = 0.5
"""A longer one splits a turn in the reference."""


def list_speaker_files(manifest):
    """Return the files of one session for each background speaker who has 15 in one."""
    columns = load_corpus(DataSettings(corpus=manifest), 0).columns
    sessions = defaultdict(list)
    for row in np.flatnonzero(columns["role"] == "background"):
        sessions[columns["speaker"][row], columns["session"][row]].append(str(columns["path"][row]))
    return list({speaker: files for (speaker, _), files in sessions.items() if len(files) >= 15}.values())


def draw_utterance(files, seconds, rng):
    """Return about `seconds` of speech, and its (start, end) segments between long pauses."""
    samples = read_clip(Clip(rng.choice(files)), RATE)
    frames = samples[: len(samples) // HOP_SAMPLES * HOP_SAMPLES].reshape(-1, HOP_SAMPLES)
    loud = np.flatnonzero(frames.std(1) > 0.06 * frames.std(1).max())
    first = rng.choice(loud[loud <= max(loud[-1] - seconds * RATE / HOP_SAMPLES, loud[0])])
    loud = loud[(loud >= first) & (loud < first + seconds * RATE / HOP_SAMPLES)]
    runs = np.split(loud - first, np.flatnonzero(np.diff(loud) * HOP_SAMPLES > MAX_PAUSE_SECONDS * RATE) + 1)
    spans = [(run[0] * HOP_SAMPLES / RATE, (run[-1] + 1) * HOP_SAMPLES / RATE) for run in runs]
    return frames[first : loud[-1] + 1].ravel() / samples.std(), spans


def simulate_conversation(speaker_files, seconds, rng):
    """Return one signal for each speaker, and the reference turns."""
    tracks = np.zeros((len(speaker_files), (seconds + 15) * RATE), np.float32)
    turns = []
    shares = rng.dirichlet(np.full(len(speaker_files), 3))
    clock = rng.uniform(0, 2)
    speaker = -1
    while clock < seconds:
        others = shares * (np.arange(len(speaker_files)) != speaker) + 1e-9
        speaker = rng.choice(len(speaker_files), p=others / others.sum())
        start = max([clock, *(turn.end for turn in turns if turn.speaker == str(speaker))])
        samples, spans = draw_utterance(
            speaker_files[speaker], np.clip(rng.lognormal(0.8, 0.9), 0.4, 10), rng
        )
        tracks[speaker, round(start * RATE) :][: len(samples)] += samples
        turns += [Turn(start + a, start + b, str(speaker)) for a, b in spans]
        gap = -rng.exponential(0.8) if rng.random() < 0.3 else rng.exponential(0.7)
        clock = max(max(turn.end for turn in turns) + gap, start + 0.2)
    return tracks[:, : round((max(turn.end for turn in turns) + 0.5) * RATE)], turns


def apply_channel(tracks, kind, rng):
    """Mix `tracks` as close microphones (`kind` 0), a room (1) or a telephone (2) would record them."""
    mixture = sum(
        channels.apply_filter(track, channels.generate_room_response(rng, RATE) if kind == 1 else None, None)
        * 10 ** (rng.uniform(-4, 4) / 20)
        for track in tracks
    ).astype(np.float32)
    mixture = channels.mix_at_snr(
        mixture, channels.generate_noise(rng, RATE, len(mixture)), rng.uniform(10, 35)
    )
    mixture = channels.apply_telephone_codec(mixture, RATE, "ULAW") if kind == 2 else mixture
    return 0.7 * mixture / abs(mixture).max()


def main(manifest, output_directory, count=24, seed=0):
    speaker_files = list_speaker_files(manifest)
    rng = np.random.default_rng(int(seed))
    reference = {}
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for index in range(int(count)):
        chosen = rng.choice(len(speaker_files), 2 if index % 3 == 2 else rng.integers(2, 6), replace=False)
        tracks, reference[f"talk{index:02}"] = simulate_conversation(
            [speaker_files[n] for n in chosen], DURATIONS_SECONDS[index % 4], rng
        )
        soundfile.write(
            Path(output_directory, f"talk{index:02}.wav"), apply_channel(tracks, index % 3, rng), RATE
        )
    write_rttm(Path(output_directory, "reference.rttm"), reference)


if __name__ == "__main__":
    main(*sys.argv[1:])
