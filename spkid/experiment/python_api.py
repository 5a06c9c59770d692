"""`spkid.run`: an experiment from Python, on a corpus on disk or on recordings in memory."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from spkid.errors import SpkidError
from spkid.experiment.directory import ExperimentDirectory
from spkid.experiment.experiment import Experiment
from spkid.experiment.saved_config import resolve_config
from spkid.formats.atomic import replace_atomically
from spkid.formats.table import write_table
from spkid.inference.recording import Audio, Recording

MANIFEST_LABEL_COLUMNS = ("speaker", "role", "session", "sex", "text")


@dataclass(frozen=True)
class Utterance:
    """One row of a manifest. An empty field gets the same default as in a manifest file."""

    audio: Audio
    speaker: str
    role: str = ""
    session: str = ""
    sex: str = ""
    text: str = ""
    name: str = ""


def run(
    config: str | os.PathLike[str],
    corpus: str | os.PathLike[str] | Iterable[Utterance],
    exp: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
) -> dict[str, Any]:
    """Run an experiment as `spkid run` does, and return the content of `metrics.json`.

    Args:
        config: The name of a shipped config, or the path of a YAML file.
        corpus: The path of a corpus, or its utterances.
        exp: The experiment's directory.
        settings: Values by dotted config key, as for `--set`.
        jobs: The thread count; None for all available CPUs.
    """
    path = Path(exp)
    if not isinstance(corpus, str | os.PathLike):
        corpus = _write_manifest(corpus, ExperimentDirectory(path).private_directory / "corpus")
    values = {**(settings or {}), "data.corpus": os.fspath(corpus)}
    overrides = [
        f"{key}={json.dumps(value, ensure_ascii=False, default=_convert_to_json_value)}"
        for key, value in values.items()
    ]
    experiment = Experiment(path, resolve_config(path, os.fspath(config), overrides), jobs)
    experiment.run()
    return experiment.read_metrics()


def _convert_to_json_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _write_manifest(utterances: Iterable[Utterance], directory: Path) -> Path:
    utterances = list(utterances)
    if not all(isinstance(utterance, Utterance) for utterance in utterances):
        raise SpkidError("A corpus is a path, or a list of spkid.Utterance(audio, speaker).")
    directory.mkdir(parents=True, exist_ok=True)
    rows = [["utterance", "path", *MANIFEST_LABEL_COLUMNS]]
    for index, utterance in enumerate(utterances):
        name = utterance.name or f"{utterance.speaker}-{index:06}"
        labels = [getattr(utterance, column) for column in MANIFEST_LABEL_COLUMNS]
        rows.append([name, _ensure_audio_file(utterance.audio, directory), *labels])
    path = directory / "corpus.csv"
    write_table(path, rows)
    return path


def _ensure_audio_file(audio: Audio, directory: Path) -> str:
    """Return a manifest's path for `audio`. Samples are saved by digest, so a rerun hits the cache."""
    if isinstance(audio, str | os.PathLike):
        return os.path.abspath(audio)
    waveform = Recording.from_audio(audio).waveform
    path = directory / f"{waveform.digest:016x}-{waveform.rate}.wav"
    if not path.exists():
        with replace_atomically(path) as temporary_path:
            samples = waveform.samples(waveform.rate)
            soundfile.write(temporary_path, samples, waveform.rate, "FLOAT", format="WAV")
    return path.name
