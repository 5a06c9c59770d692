"""Corpora of shapes that nothing was tuned to, each beside the least time that its work can take."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from scripts.bench.limits import estimate_stage_limits
from scripts.bench.timing import Benchmark, format_stage_times, print_ratio, write_manifest
from spkid.audio.clips import Clip, read_clip
from spkid.parallel import map_in_threads, use_threads


def _convert_corpus(bench: Benchmark, directory: Path, extension: str, rate: int) -> list[dict[str, str]]:
    def convert_row(row: dict[str, str]) -> dict[str, str]:
        path = directory / f"{row['utterance']}.{extension}"
        soundfile.write(path, read_clip(Clip(row["path"]), rate), rate)
        return {**row, "path": str(path)}

    rows = [row for index, row in enumerate(bench.rows) if index % 3 == 0 or row["role"] == "enrol"]
    with use_threads(None):
        return list(map_in_threads(convert_row, rows))


def _write_second_files(
    bench: Benchmark, directory: Path, remaining_count: int = 50_000
) -> Iterator[dict[str, str]]:
    for row in bench.rows:
        samples = read_clip(Clip(row["path"]), 16000)
        for start in range(0, len(samples) - 16000, 14000):
            if remaining_count and (segment := samples[start : start + 16000]).std() > 1e-4:
                remaining_count -= 1
                soundfile.write(directory / f"{remaining_count}.wav", segment, 16000)
                yield {**row, "utterance": f"{remaining_count}", "path": f"{directory}/{remaining_count}.wav"}


def _write_hour_files(bench: Benchmark, directory: Path) -> Iterator[dict[str, str]]:
    """Yield the rows of three background speakers, and of three with an hour each to enroll and test."""
    paths = defaultdict(list)
    for row in bench.rows:
        paths[row["speaker"]].append(row["path"])
    for index, speaker in enumerate(sorted(paths, key=lambda name: -len(paths[name]))[:6]):
        roles = ["background"] if index % 2 else ["enrol", "test"]
        for first, role in enumerate(roles):
            samples = np.concatenate(
                [read_clip(Clip(path), 16000) for path in paths[speaker][first :: len(roles)]]
            )
            soundfile.write(
                path := directory / f"{speaker}-{role}.wav", np.resize(samples, 3600 * 16000), 16000
            )
            yield {"utterance": path.stem, "path": str(path), "speaker": speaker, "role": role}


def benchmark_corpus_shapes(bench: Benchmark) -> None:
    """gmm-svm on other shapes of corpus"""
    for name, make_rows in {
        "as given": lambda directory: bench.rows,
        "8 kHz, a third": lambda directory: _convert_corpus(bench, directory, "wav", 8000),
        "FLAC, a third": lambda directory: _convert_corpus(bench, directory, "flac", 16000),
        "MP3, a third": lambda directory: _convert_corpus(bench, directory, "mp3", 16000),
        "one-second files": lambda directory: _write_second_files(bench, directory),
        "hour-long files": lambda directory: _write_hour_files(bench, directory),
    }.items():
        directory = bench.make_empty_directory("shape")
        rows = list(make_rows(directory))
        cost, experiment_directory = bench.run_experiment("gmm-svm", write_manifest(directory, rows))
        print_ratio(
            name,
            cost,
            sum(estimate_stage_limits(rows, experiment_directory).values()),
            f"its limit, for {len(rows):,} files",
        )
        print(format_stage_times(experiment_directory), flush=True)
    bench.make_empty_directory("shape")
