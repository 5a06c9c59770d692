"""Whole commands on a GPU, on a corpus that is enlarged by speed perturbation.

    python -m scripts.bench.gpu MANIFEST DIRECTORY [--hours 100] [PART...]

The corpus is written to DIRECTORY once, at 115 MB an hour.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr

import spkid
from scripts.bench.timing import (
    ProcessCost,
    Rows,
    format_stage_times,
    measure_best_seconds,
    measure_command,
    read_manifest,
    write_manifest,
)

RATE = 16000
SPEED_RANGE = 0.85, 1.15
CONVERSATION_SPEAKER_COUNT = 6
VOXCELEB_CONFIG = Path(__file__).parents[2] / "recipes/voxceleb/voxceleb.yaml"


def _read_samples(row: dict[str, str]) -> np.ndarray:
    samples, rate = soundfile.read(row["path"], dtype="float32")
    return soxr.resample(samples, rate, RATE)


def _write_copies(directory: Path, speeds: np.ndarray, row: dict[str, str]) -> Rows:
    """Write `row` as WAV: a background utterance at each of `speeds`, as another speaker each time."""
    samples = _read_samples(row)
    rows = []
    for index, speed in enumerate(speeds if row["role"] == "background" else [1]):
        name = f"{row['utterance']}-{index}"
        soundfile.write(directory / f"{name}.wav", soxr.resample(samples, RATE * speed, RATE, "QQ"), RATE)
        rows.append(row | {"utterance": name, "path": f"{name}.wav", "speaker": f"{row['speaker']}-{index}"})
    return rows


def write_corpus(rows: Rows, directory: Path, hours: float) -> None:
    """Write `corpus.csv`, of about `hours`, and `hour.wav`, in which a few speakers take turns."""
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    seconds = np.array([soundfile.info(row["path"]).duration for row in rows])
    is_background = np.array([row["role"] == "background" for row in rows])
    copy_count = max(round((3600 * hours - seconds[~is_background].sum()) / seconds[is_background].sum()), 1)
    write_copies = partial(_write_copies, directory / "audio", np.linspace(*SPEED_RANGE, copy_count))
    with ThreadPoolExecutor() as executor:
        copies = [copy for row_copies in executor.map(write_copies, rows) for copy in row_copies]

    speakers = sorted({row["speaker"] for row in rows if row["role"] == "test"})[:CONVERSATION_SPEAKER_COUNT]
    turns = [_read_samples(row) for row in rows if row["speaker"] in speakers]
    np.random.default_rng(0).shuffle(turns)
    conversation = np.resize(np.concatenate(turns), round(3600 * min(hours, 1) * RATE))
    soundfile.write(directory / "hour.wav", conversation, RATE)
    write_manifest(directory, [row | {"path": f"audio/{row['path']}"} for row in copies])


def _run_spkid(*arguments: object) -> ProcessCost:
    return measure_command(sys.executable, "-m", "spkid", *arguments)


def benchmark_embed(directory: Path, device: str) -> None:
    """Time `embed pretrained` on the corpus."""
    manifest = directory / "corpus.csv"
    seconds = sum(Path(row["path"]).stat().st_size for row in read_manifest(manifest)) / (2 * RATE)
    output = directory / "vectors.npz"
    cost = _run_spkid("embed", "pretrained", manifest, "--out", output, "--overwrite", "--device", device)
    print(f"embed, {seconds / 3600:.1f} hours: {cost}, {seconds / cost.seconds:,.0f} x real time")


def benchmark_diarize(directory: Path, device: str) -> None:
    """Time `diarize pretrained` on the hour, with and without the start of the process."""
    audio = directory / "hour.wav"
    cost = _run_spkid("diarize", "pretrained", audio, "--device", device)
    with spkid.use_device(device):
        seconds = measure_best_seconds(3, partial(spkid.diarize, "pretrained", audio))
    print(f"diarize, one hour: {cost}; {seconds:.2f} s in a process that has diarized before")


def benchmark_ivectors(directory: Path, device: str) -> None:
    """Time the i-vectors of recipes/voxceleb on the corpus."""
    experiment = directory / "exp"
    shutil.rmtree(experiment, ignore_errors=True)
    options = "--corpus", directory / "corpus.csv", "--exp", experiment, "--device", device
    cost = _run_spkid("run", VOXCELEB_CONFIG, *options)
    eer = json.loads((experiment / "metrics.json").read_bytes())["eer"]
    print(f"i-vectors on {device}: {cost}, EER {eer:.2f}%\n{format_stage_times(experiment)}")
    shutil.rmtree(experiment)


PARTS = {
    "embed": benchmark_embed,
    "diarize": benchmark_diarize,
    "ivectors": benchmark_ivectors,
    "ivectors-cpu": lambda directory, _: benchmark_ivectors(directory, "cpu"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="of mono audio, with roles")
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--hours", type=float, default=100)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_intermixed_args()
    if not (options.directory / "corpus.csv").exists():
        write_corpus(read_manifest(options.manifest), options.directory, options.hours)
    for part in options.parts or PARTS:
        PARTS[part](options.directory, options.device)
        sys.stdout.flush()
