"""Fit a model's diarization hyperparameters to reference turns, and write a copy of the model that has them.

Each directory holds recordings and their `reference.rttm`. A coordinate search minimizes the mean of the
directories' errors. The recordings are mixed down, and embedded once for each value of `segment_seconds`.
"""

from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from spkid import Model, SpkidError, evaluate_turns, read_rttm
from spkid.audio.directories import list_audio_files
from spkid.clustering.speaker_count import SpeakerCountRange
from spkid.diarization.pipeline import build_diarizer
from spkid.inference.hyperparameters import find_neural_systems
from spkid.inference.recording import Recording
from spkid.parallel import use_threads

STEP_SIZES = {
    "speech_threshold": 0.05,
    "overlap_threshold": 0.05,
    "max_pause_seconds": 0.1,
    "merge_threshold": 1,
    "small_speaker_penalty": 0.5,
    "change_penalty": 0.5,
    "shared_variance": 0.1,
}
STEP_FACTORS = {
    "segment_seconds": 1.25,
    "drift_variance": 1.25,
    "noise_seconds": 1.25,
    "effective_dimension": 1.25,
}
HYPERPARAMETER_NAMES = (*STEP_SIZES, *STEP_FACTORS)
NETWORK_HYPERPARAMETERS = ("speech_threshold", "overlap_threshold")
COUNT_ERROR_WEIGHT = 0.5
"""The points of DER that an error of one in the speaker count costs."""
MIN_IMPROVEMENT = 0.05
"""In points of DER. A smaller gain is taken for overfitting."""


class AnalyzedRecording(NamedTuple):
    """The results of the stages that only `segment_seconds` affects."""

    segmentation: object
    embeddings: np.ndarray
    seconds: float


class Dataset:
    """The recordings that the `reference.rttm` of `directory` names."""

    def __init__(self, directory):
        self.name = str(directory)
        self.reference = read_rttm(directory / "reference.rttm")
        self._paths = {Path(path).stem: path for path in list_audio_files(directory)}
        self._analyses = {}
        if missing_names := sorted(self.reference.keys() - self._paths.keys()):
            raise SpkidError(f"{directory} has no audio for these recordings: {', '.join(missing_names)}.")

    def analyze_recordings(self, diarizer):
        """Return an `AnalyzedRecording` for each name that has speech."""
        segment_seconds = diarizer.hyperparameters.segment_seconds
        if segment_seconds not in self._analyses:
            recordings = self._analyses[segment_seconds] = {}
            for name in self.reference:
                recording = Recording.from_audio(self._paths[name], one_voice=False)
                if segmentation := diarizer.segmenter(recording.waveform, None):
                    embeddings = diarizer.embedding_extractor(recording, segmentation)
                    recordings[name] = AnalyzedRecording(
                        segmentation, embeddings, recording.audio_info.seconds
                    )
        return self._analyses[segment_seconds]


def compute_errors(model, dataset):
    """Return the DER in percent, and the mean absolute error of the speaker count."""
    diarizer = build_diarizer(model)
    hypothesis = {name: [] for name in dataset.reference}
    for name, (segmentation, embeddings, seconds) in dataset.analyze_recordings(diarizer).items():
        frame_labels = diarizer.assign_speakers(segmentation, embeddings, SpeakerCountRange())
        hypothesis[name] = frame_labels.to_turns(seconds, None, model.hyperparameters.max_pause_seconds)
    metrics = evaluate_turns(dataset.reference, hypothesis)
    count_errors = [abs(item["speakers_found"] - item["speakers"]) for item in metrics["recordings"].values()]
    return metrics["error"], np.mean(count_errors)


def compute_loss(model, datasets):
    """Return the mean over `datasets` of the DER and the weighted error of the speaker count."""
    return np.mean([compute_errors(model, dataset) for dataset in datasets], 0) @ [1, COUNT_ERROR_WEIGHT]


def step_hyperparameter(model, name, direction):
    """Return `model` with `name` one step up or down, by the sign of `direction`, or None out of range."""
    value = getattr(model.hyperparameters, name)
    value = value * STEP_FACTORS.get(name, 1) ** direction + direction * STEP_SIZES.get(name, 0)
    try:
        return model.with_hyperparameters({name: round(value, 3)})
    except SpkidError:
        return None


def fit_hyperparameters(model, datasets, fixed_names):
    """Step each hyperparameter but `fixed_names` in turn while that lowers the loss, until none does."""
    names = [name for name in HYPERPARAMETER_NAMES if name not in fixed_names]
    if not find_neural_systems(model.systems):
        names = [name for name in names if name not in NETWORK_HYPERPARAMETERS]
    losses = {model.hyperparameters: compute_loss(model, datasets)}
    previous_model = None
    while model is not previous_model:
        previous_model = model
        for name in names:
            for direction in (1, -1):
                while candidate := step_hyperparameter(model, name, direction):
                    if candidate.hyperparameters not in losses:
                        losses[candidate.hyperparameters] = compute_loss(candidate, datasets)
                    if losses[candidate.hyperparameters] > losses[model.hyperparameters] - MIN_IMPROVEMENT:
                        break
                    model = candidate
    return model


def print_report(initial_model, fitted_model, datasets_by_role):
    """Print the hyperparameters, and each dataset's errors, before and after the fit."""
    models = initial_model, fitted_model
    for name in HYPERPARAMETER_NAMES:
        print("{}: {:g} -> {:g}".format(name, *(getattr(model.hyperparameters, name) for model in models)))
    for role, datasets in datasets_by_role.items():
        for dataset in datasets:
            ders, count_errors = zip(*(compute_errors(model, dataset) for model in models))
            print(
                f"{dataset.name} ({role}): DER {ders[0]:.1f}% -> {ders[1]:.1f}%, "
                f"speaker count error {count_errors[0]:.1f} -> {count_errors[1]:.1f}"
            )


DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("model_name", metavar="MODEL")
@click.argument("directories", nargs=-1, required=True, type=DIRECTORY)
@click.option("--held-out", multiple=True, type=DIRECTORY, help="A directory that is only measured.")
@click.option(
    "--fixed", multiple=True, type=click.Choice(HYPERPARAMETER_NAMES), help="A hyperparameter that is kept."
)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The new model file.")
def main(model_name, directories, held_out, fixed, out):
    if out.exists():
        raise click.ClickException(f"{out} exists. Delete it, or give another --out.")
    try:
        model = Model(model_name)
        with use_threads(None):
            datasets = list(map(Dataset, directories))
            held_out_datasets = list(map(Dataset, held_out))
            fitted_model = fit_hyperparameters(model, datasets, fixed)
            fitted_model.contents.write_file(out)
            print_report(model, fitted_model, {"fitted": datasets, "held out": held_out_datasets})
    except (SpkidError, OSError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
