#!/usr/bin/env python3
"""Write Resemblyzer's embedding of each utterance of a manifest, for `vector: external`.

Run it in an environment of its own, with `pip install resemblyzer`: spkid does not depend on it.
"""

import argparse
import csv
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import soundfile
import torch
from resemblyzer import VoiceEncoder, preprocess_wav

torch.set_num_threads(1)
ENCODER = VoiceEncoder("cpu", verbose=False)


def extract_embedding(path: Path) -> np.ndarray:
    return ENCODER.embed_utterance(preprocess_wav(*soundfile.read(path, dtype="float32")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="with the columns utterance and path")
    parser.add_argument("vectors", type=Path, help="an .npz file")
    options = parser.parse_args()
    with open(options.manifest, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with Pool() as pool:
        vectors = pool.map(
            extract_embedding, [options.manifest.parent / row["path"] for row in rows], chunksize=16
        )
    np.savez(options.vectors, utterance=[row["utterance"] for row in rows], vectors=vectors)
