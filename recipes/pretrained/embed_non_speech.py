"""The network's embeddings of simulated sounds, from which the back end learns what is not speech.

usage: embed_non_speech.py OUT.npz
"""

import sys

import numpy as np
from embed_speech import CHANNELS, RATE

from scripts.simulate import synthesize_voice
from scripts.sounds import KINDS, synthesize_sound
from spkid.arrays import ragged
from spkid.audio.waveform import Waveform
from spkid.core.settings import Config
from spkid.features.augmentation import Augment, AugmentSettings
from spkid.models.neural.extractor import Neural
from spkid.parallel import map_in_threads, use_threads

TAKES_PER_KIND = 50
VOICE_COUNT = 200
"""The demo's simulated voices count as speech."""


def main(output_path):
    config = Config({AugmentSettings: CHANNELS})
    augment = Augment(config)
    network = Neural(config)
    kinds = [*list(KINDS) * TAKES_PER_KIND, *["voice"] * VOICE_COUNT]

    def embed_sound(index):
        rng = np.random.default_rng(index)
        kind = kinds[index]
        seconds = rng.choice([1.5, 3, 4.5])
        samples = (
            synthesize_voice(index, 0, 0, seconds)
            if kind == "voice"
            else synthesize_sound(kind, index, seconds)
        )
        if rng.random() < 0.5:
            samples = augment.apply_random_channel(samples.astype(np.float32), rng, RATE)
        return network.apply({"waveform": ragged([Waveform.from_samples(samples.astype(np.float32), RATE)])})[
            "raw"
        ][0]

    with use_threads(None):
        np.savez(
            output_path,
            raw=list(map_in_threads(embed_sound, range(len(kinds)))),
            is_speech=np.array(kinds) == "voice",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
