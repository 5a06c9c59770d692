"""Write a fixture of the search index: `python -m tests.formats.make_index tests/formats/NAME`.

Run it once for each released version of the index, and never again for an existing one. It needs SPKID_MODELS
and the segmentation network.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import soundfile

import spkid
from scripts.simulate import RATE, synthesize_voice
from tests.formats.make import write_to_new_directory

MODEL_DIRECTORY = Path(__file__).with_name("v2")
MODELS = {"trained": MODEL_DIRECTORY / "model.h5", "pretrained": "pretrained"}
QUERY = MODEL_DIRECTORY / "test.flac"
SPEAKERS_BY_RECORDING = {"Zoé.wav": [8, 9], "other.wav": [3]}


def describe_results(index_path, model):
    """Return the score and the turns of each recording for `QUERY`, by file name."""
    results = spkid.search(index_path, QUERY, model=model, threshold=-1000)
    return {
        Path(result.path).name: {"score": result.score, "turns": list(map(list, result.turns))}
        for result in results
    }


def write_fixture(output_directory, working_directory):
    audio_directory = working_directory / "audio"
    audio_directory.mkdir()
    for name, speakers in SPEAKERS_BY_RECORDING.items():
        samples = np.concatenate([synthesize_voice(speaker, 0, 5, 6) for speaker in speakers])
        soundfile.write(audio_directory / name, samples, RATE)
    shutil.copy(QUERY, audio_directory)
    expected = {}
    for name, model in MODELS.items():
        # The index saves the model's path, which must not be that of the repository.
        indexing_model = shutil.copy(model, working_directory) if isinstance(model, Path) else model
        spkid.index(indexing_model, audio_directory, out=output_directory / f"{name}.index")
        expected[name] = describe_results(output_directory / f"{name}.index", model)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    write_to_new_directory(sys.argv[1], write_fixture)
