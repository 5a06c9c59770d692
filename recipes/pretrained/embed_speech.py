"""Extract the network's embeddings of one corpus, as recorded and through simulated channels.

usage: embed_speech.py OUT.npz MANIFEST [--all-roles]
Only the `background` rows are read, unless --all-roles is given.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from spkid.arrays import ragged
from spkid.audio.clips import Clip, read_clip
from spkid.audio.samples import convert_to_mono
from spkid.audio.waveform import Waveform
from spkid.core.settings import Config
from spkid.corpora import DataSettings, load_corpus
from spkid.features.augmentation import Augment, AugmentSettings
from spkid.models.neural.extractor import Neural
from spkid.parallel import map_in_threads, use_threads

RATE = 16000
CHANNELS = AugmentSettings(
    filter=0.7, band=0.2, room=0.35, hall=0.5, noise=0.3, codec=0.25, hum=0.08, clip=0.15, compress=0.05
)
NO_CHANNEL = -1
CROP_SECONDS = (1, 2, 3, 3, 4.5, 4.5, 6, 9)
MAX_CLEAN_FILES = 24
"""For each speaker."""
SPEEDS = (1, 0.9, 1.1)
"""Each makes another speaker."""
COPIES_PER_SESSION = 4
MAX_COPIED_SESSIONS = 3
SPEAKERS_PER_SHARED_CHANNEL = 12
SHARED_CHANNEL_FILES = 3
"""For each of two sessions of a speaker."""
SHARED_CHANNEL_SPEAKERS = (600, 120)
"""The number of draws of a speaker: in a corpus that has over `LARGE_CORPUS_SPEAKERS`, and in any other."""
LARGE_CORPUS_SPEAKERS = 100


class Speaker(NamedTuple):
    sex: str
    sessions: list[list[str]]


class Segment(NamedTuple):
    """A crop of `path`. `channel` seeds its simulated channel."""

    speaker: int
    session: int
    path: str
    speed: float = 1
    channel: int = NO_CHANNEL


def list_speakers(manifest, reads_all_roles):
    """Return the speakers of `manifest`, each with their files by session."""
    columns = load_corpus(DataSettings(corpus=manifest), 0).columns
    paths = defaultdict(lambda: defaultdict(list))
    for row in np.flatnonzero((columns["role"] == "background") | reads_all_roles):
        paths[columns["speaker"][row], columns["sex"][row]][columns["session"][row]].append(
            columns["path"][row]
        )
    return [Speaker(sex, list(sessions.values())) for (_, sex), sessions in sorted(paths.items())]


def plan_speaker_segments(index, speaker, rng):
    """Yield a speaker's files as recorded, and copies at each speed that each have a channel of their own."""
    files = [(session, path) for session, paths in enumerate(speaker.sessions) for path in paths]
    for row in rng.permutation(len(files))[:MAX_CLEAN_FILES]:
        yield Segment(index, *files[row])
    for speed in SPEEDS:
        for _ in range(COPIES_PER_SESSION * min(len(speaker.sessions), MAX_COPIED_SESSIONS)):
            yield Segment(index, *files[rng.integers(len(files))], speed, rng.integers(2**31))


def plan_shared_channel_segments(speakers, rng):
    """Yield segments of groups of speakers of one sex who all use one channel, with two sessions of each."""
    max_session_count = min(max(len(speaker.sessions) for speaker in speakers), 2)
    candidates = [
        index for index, speaker in enumerate(speakers) if len(speaker.sessions) >= max_session_count
    ]
    draw_count = SHARED_CHANNEL_SPEAKERS[len(speakers) <= LARGE_CORPUS_SPEAKERS]
    while draw_count > 0:
        sex = speakers[rng.choice(candidates)].sex
        members = rng.permutation([index for index in candidates if speakers[index].sex == sex])
        channel = rng.integers(2**31)
        for index in members[:SPEAKERS_PER_SHARED_CHANNEL]:
            draw_count -= 1
            sessions = speakers[index].sessions
            chosen_sessions = rng.permutation(len(sessions))[:2]
            for session in chosen_sessions:
                paths = rng.permutation(sessions[session])[: 2 * SHARED_CHANNEL_FILES // len(chosen_sessions)]
                yield from (Segment(index, session, path, 1, channel) for path in paths)


def main(output_path, manifest, *options):
    speakers = list_speakers(manifest, "--all-roles" in options)
    rng = np.random.default_rng(0)
    segments = [
        segment
        for index, speaker in enumerate(speakers)
        for segment in plan_speaker_segments(index, speaker, rng)
    ]
    segments += plan_shared_channel_segments(speakers, rng)
    config = Config({AugmentSettings: CHANNELS})
    augment = Augment(config)
    network = Neural(config)

    def extract_embedding(index):
        segment = segments[index]
        rng = np.random.default_rng(index)
        samples = read_clip(Clip(str(segment.path)), RATE)
        length = min(round(RATE * rng.choice(CROP_SECONDS) * segment.speed), len(samples))
        start = rng.integers(len(samples) - length + 1)
        samples = convert_to_mono(samples[start : start + length], round(RATE * segment.speed), RATE)
        if segment.channel != NO_CHANNEL:
            samples = augment.apply_random_channel(samples, np.random.default_rng(segment.channel), RATE)
        outputs = network.apply({"waveform": ragged([Waveform.from_samples(samples, RATE)])})
        return outputs["raw"][0], outputs["heard"][0]

    with use_threads(None):
        embeddings, seconds = zip(*map_in_threads(extract_embedding, range(len(segments))))
    labels = dict(zip(Segment._fields, map(np.array, zip(*segments))))
    labels["recording"] = np.unique(labels.pop("path"), return_inverse=True)[1]
    sexes = np.array([speaker.sex for speaker in speakers])[labels["speaker"]]
    np.savez(output_path, raw=embeddings, heard=seconds, sex=sexes, **labels)


if __name__ == "__main__":
    main(*sys.argv[1:])
