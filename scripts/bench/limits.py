"""The least time that each stage of a finished gmm-svm run could have taken on this machine.

Decoding, FFTs, matrix products and writing the archives are each timed alone on one core, through the bare
library call, and their sum is shared perfectly among the cores. Everything else counts as free.
"""

import os
from collections import deque
from pathlib import Path

import numpy as np
import soundfile

from scripts.bench.timing import Rows, measure_best_seconds
from spkid.audio.clips import Clip, read_blocks
from spkid.formats.archive import Archive
from spkid.parallel import count_available_cpus, use_threads

ROLES = ("background", "enrol", "test")
HOP = 0.01


def measure_seconds_per_byte(directory: Path) -> float:
    block = os.urandom(1 << 20)
    count = 1024

    def write_blocks() -> None:
        with open(directory / "written", "wb", buffering=0) as file:
            for _ in range(count):
                file.write(block)
            os.fsync(file.fileno())

    seconds = measure_best_seconds(1, write_blocks)
    (directory / "written").unlink()
    return seconds / count / len(block)


def _measure_file_seconds(rows: Rows, rate: int) -> tuple[float, float]:
    """Return the seconds to open a file and to decode it, by the quicker of soundfile and spkid."""
    paths = [row["path"] for row in rows[:: max(len(rows) // 300, 1)]]
    readers = (
        lambda path: soundfile.read(path, dtype="float32"),
        lambda path: deque(read_blocks(Clip(path), rate), 0),
    )
    open_seconds, *decode_seconds = (
        measure_best_seconds(2, lambda f=f: deque(map(f, paths), 0)) for f in (soundfile.info, *readers)
    )
    return open_seconds / len(paths), min(decode_seconds) / len(paths)


def _count_operations(experiment_directory: Path) -> dict[str, float]:
    """Return the floating-point operations of each stage's matrix products."""

    def read_shape(archive: str, column: str) -> tuple[int, ...]:
        """Return a column's shape, or (0,) if a small corpus has no such archive."""
        path = experiment_directory / f"{archive}.h5"
        return Archive(path).describe_datasets().get(column, [(0,)])[0] if path.exists() else (0,)

    (size, dims) = read_shape("ubm", "means")
    nap = read_shape("projection", "nap")[0]
    width = size * dims
    impostors = read_shape("backend", "gram")[0]
    cohort = read_shape("cohort", "model.bias")[0]
    tests, models = read_shape("scores", "scores")
    frames = {role: read_shape(f"feats-{role}", "frames")[0] for role in ROLES}
    vectors = {role: read_shape(f"stats-{role}", "counts")[0] for role in ROLES}
    training = 2 * min(frames["background"], 7200 / HOP) + 8 * 300 * size
    sketch = min(vectors["background"], 5000) * (nap and nap + 32)
    return {
        "train-ubm": 2 * size * training * (4 * dims + 2),
        "adapt": 2 * size * sum(frames.values()) * (3 * dims + 2),
        "make-supervectors": width * (4 * nap * sum(vectors.values()) + 10 * sketch),
        "train-svm": width * impostors * (impostors + 4 * models),
        "score": width * (4 * impostors * cohort + 2 * tests * (models + cohort)),
    }


def estimate_stage_limits(rows: Rows, experiment_directory: Path) -> dict[str, float]:
    """Return a lower bound on the seconds of each stage of a finished experiment."""
    corpus = Archive(experiment_directory / "corpus.h5")
    rate = min(int(corpus["rate"].max()), 16000)
    per_byte = measure_seconds_per_byte(experiment_directory)
    square = np.ones((1024, 1024), np.float32)
    block = np.ones((192, rate * 512 // 16000), np.float32)
    with use_threads(1):
        open_seconds, decode_seconds = _measure_file_seconds(rows, rate)
        per_operation = measure_best_seconds(5, lambda other=square + 1: square @ other) / 2**31
        per_fft = measure_best_seconds(50, lambda: np.fft.rfft(block, norm="ortho")) / len(block)
    limits = {
        "prepare-data": open_seconds * len(rows),
        "extract-feats": decode_seconds * len(rows) + per_fft * corpus["seconds"].sum() / HOP,
        **{stage: count * per_operation for stage, count in _count_operations(experiment_directory).items()},
    }
    for path in experiment_directory.glob("*.h5"):
        limits[Archive(path).origin["stage"]] += Archive(path).count_bytes() * per_byte
    return {stage: seconds / count_available_cpus() for stage, seconds in limits.items()}
