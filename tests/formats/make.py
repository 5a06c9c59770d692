"""Write a fixture of the current formats: `python -m tests.formats.make tests/formats/NAME`.

Run it once for each released format version, and never again for an existing one. It needs SPKID_MODELS.
"""

import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path

import soundfile

import spkid
from scripts.simulate import RATE, synthesize_voice, write_corpus

SETTINGS = {
    "ubm.gaussians": 4,
    "features.cepstra": 12,
    "projection.nap": 4,
    "norm.method": "t",
    "calibration.enabled": True,
}
ENROLLED_SPEAKERS = {"Zoé": 8, "007": 9}


def compress_corpus(manifest):
    """Replace each WAV file of the corpus with a smaller Ogg file."""
    with open(manifest) as file:
        for row in csv.DictReader(file):
            path = manifest.parent / row["path"]
            soundfile.write(path.with_suffix(".ogg"), *soundfile.read(path), compression_level=1.0)
            path.unlink()
    manifest.write_text(manifest.read_text().replace(".wav", ".ogg"))


def enrol_speakers(speakers):
    for name, speaker_index in ENROLLED_SPEAKERS.items():
        speakers.enrol(name, *((synthesize_voice(speaker_index, 0, take, 1.5), RATE) for take in range(2)))


def describe_identification(speakers, audio):
    result = speakers.identify(audio)
    return {"threshold": result.threshold, "scores": {match.name: match.score for match in result.ranking}}


def write_fixture(output_directory, project_directory):
    manifest = write_corpus(project_directory / "corpus", 8, 2, 0, takes=2, seconds=1.5)
    compress_corpus(manifest)
    experiment_directory = project_directory / "exp"
    metrics = spkid.run("gmm-svm", manifest, experiment_directory, SETTINGS)
    shutil.make_archive(output_directory / "project", "xztar", project_directory)
    for name in ("ubm.h5", "feats-enrol.h5", "stats-enrol.h5"):
        shutil.copyfile(experiment_directory / name, output_directory / name)

    test_audio = output_directory / "test.flac"
    soundfile.write(test_audio, synthesize_voice(8, 1, 0, 1.5), RATE)
    model = spkid.export(experiment_directory, output_directory / "model.h5")
    trained = spkid.Speakers(model, output_directory / "store.db")
    enrol_speakers(trained)
    expected = describe_identification(trained, test_audio)
    expected["threshold"] = model.threshold(speakers=2).score
    expected["eer"] = metrics["eer"]

    for name, tuned_model in {"tuned": model, "pretrained-tuned": "pretrained"}.items():
        tuned = spkid.Speakers(tuned_model, output_directory / f"{name}.db")
        enrol_speakers(tuned)
        spkid.tune(tuned, manifest)
        expected[name] = describe_identification(tuned, test_audio)

    embeddings = spkid.embed(model, test_audio).vectors
    spkid.write_vectors(output_directory / "vectors.h5", embeddings)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_to_new_directory(path, write_files):
    """Create the directory `path`, and call `write_files(output_directory, working_directory)`."""
    directory = Path(path).absolute()
    directory.mkdir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_files(directory, Path(temporary_directory))


if __name__ == "__main__":
    write_to_new_directory(sys.argv[1], write_fixture)
