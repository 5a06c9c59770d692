"""Timing whole processes."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from scripts.simulate import write_corpus

Rows = list[dict[str, str]]
BASE_LIBRARIES = ("click", "numpy", "h5py", "soundfile", "yaml")
SPKID = Path(sys.executable).with_name("spkid")
WATCHER = Path(__file__).with_name("watcher.py")


@dataclass
class ProcessCost:
    seconds: float
    gigabytes: float
    """The peak memory of all its processes together."""
    cpu_seconds: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s {self.gigabytes:5.2f} GB"


def measure_command(*command, **options) -> ProcessCost:
    """Run `command`, and return its wall time, peak memory and CPU time. Exit if it fails."""
    with tempfile.NamedTemporaryFile("r") as report_file:
        watched_command = [sys.executable, "-P", WATCHER, report_file.name, *map(str, command)]
        process = subprocess.run(watched_command, capture_output=True, text=True, **options)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stderr[-2000:]}")
        return ProcessCost(*map(float, report_file.read().split()))


def measure_fastest(repeat_count: int, *command) -> ProcessCost:
    return min((measure_command(*command) for _ in range(repeat_count)), key=lambda cost: cost.seconds)


@cache
def measure_import_seconds(*modules: str) -> float:
    """Return the time that a new interpreter takes to import `modules`."""
    return measure_fastest(7, sys.executable, "-c", f"import {', '.join(modules)}").seconds


def print_ratio(name: str, cost: ProcessCost | float, peer_seconds: float, peer: str) -> None:
    """Print `cost`, and its ratio to the `peer_seconds` of `peer`."""
    seconds, text = (cost.seconds, cost) if isinstance(cost, ProcessCost) else (cost, f"{cost:7.3f} s{'':9}")
    print(f"  {name:24}{text} {seconds / peer_seconds:5.2f} x the {peer_seconds:.3f} s of {peer}", flush=True)


def measure_best_seconds(repeat_count: int, function: Callable[[], object]) -> float:
    """Return the shortest time of `repeat_count` calls of `function`."""

    def measure_once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(measure_once() for _ in range(repeat_count))


@dataclass
class Benchmark:
    """The corpus, the scratch directory and the Kaldi peer of one benchmark run."""

    manifest: Path
    scratch_directory: Path
    kaldi_chain: str | None

    @cached_property
    def rows(self) -> Rows:
        return read_manifest(self.manifest)

    @cached_property
    def small_manifest(self) -> Path:
        """Nine minutes of simulated voices that repeat three words."""
        return write_corpus(self.make_empty_directory("small"), 20, 10, 0, takes=3, seconds=2, words=True)

    def make_empty_directory(self, name: str) -> Path:
        """Return an empty directory, after flushing the disk and reading the audio into the page cache."""
        shutil.rmtree(self.scratch_directory / name, ignore_errors=True)
        (self.scratch_directory / name).mkdir()
        os.sync()
        for row in self.rows:
            Path(row["path"]).read_bytes()
        return self.scratch_directory / name

    def run_experiment(self, config: str, corpus: Path | None = None, *options) -> tuple[ProcessCost, Path]:
        experiment_directory = self.make_empty_directory("exp")
        return measure_command(
            SPKID, "run", config, "--corpus", corpus or self.manifest, "--exp", experiment_directory, *options
        ), experiment_directory

    @cached_property
    def kaldi_cost(self) -> ProcessCost | None:
        if not (self.kaldi_chain and shutil.which("compute-mfcc-feats")):
            return None
        cost = measure_command(
            sys.executable, self.kaldi_chain, self.manifest, self.make_empty_directory("kaldi")
        )
        self.make_empty_directory("kaldi")
        print(f"  {'Kaldi i-vector chain':24}{cost}", flush=True)
        return cost


def read_manifest(manifest: Path) -> Rows:
    with open(manifest, newline="") as file:
        return [{**row, "path": str(manifest.parent / row["path"])} for row in csv.DictReader(file)]


def format_stage_times(experiment_directory: Path) -> str:
    timings = json.loads((experiment_directory / "timings.json").read_bytes())
    return "    " + ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in timings.items())


def write_manifest(directory: Path, rows: Rows) -> Path:
    with open(directory / "corpus.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return directory / "corpus.csv"
