"""The commands that take a few recordings or many, on FLAC at 44.1 kHz."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

import spkid
from scripts.bench.timing import SPKID, Benchmark, measure_best_seconds, measure_command, print_ratio
from scripts.bench.use import export_model
from spkid.audio.clips import Clip, read_clip

RATE = 44100
LONG_SECONDS = 1800
SIZES = {"few": (3, 3), "many": (25, 16)}
"""Speakers, and files of each."""
MAY_REJECT = "sh", "-c", '"$@"; [ $? -le 1 ]', "sh"


def _write_speaker_files(
    bench: Benchmark, directory: Path, speakers: int, files_per_speaker: int
) -> dict[str, list[Path]]:
    paths = defaultdict(list)
    copies = defaultdict(list)
    for row in bench.rows:
        if row["role"] == "test":
            paths[row["speaker"]].append(row["path"])
    for name in list(paths)[:speakers]:
        (directory / name).mkdir(parents=True)
        for index, path in enumerate(
            paths[name][:: max(len(paths[name]) // files_per_speaker, 1)][:files_per_speaker]
        ):
            copies[name].append(directory / name / f"{name}-{index}.flac")
            soundfile.write(copies[name][-1], read_clip(Clip(path), RATE), RATE)
    return copies


def benchmark_input_sizes(bench: Benchmark) -> None:
    """Each command on few, many and long recordings, beside `embed` of the same audio"""
    trained = export_model(bench, "gmm-svm")[1]
    directory = bench.make_empty_directory("sizes")
    paths_by_speaker = {
        size: _write_speaker_files(bench, directory / size, *counts) for size, counts in SIZES.items()
    }
    name, speaker_paths = next(iter(paths_by_speaker["many"].items()))
    speech = np.concatenate([read_clip(Clip(str(path)), RATE) for path in speaker_paths])
    soundfile.write(long_path := directory / "long.flac", np.resize(speech, LONG_SECONDS * RATE), RATE)
    bench.run_experiment(
        "pretrained", bench.small_manifest
    )  # It compiles the network, once for each machine.
    for model in "pretrained", trained:
        output_directory = bench.make_empty_directory("results")
        for size in SIZES:
            print(f" {Path(model).name}, {size}")
            _benchmark_directory(model, directory / size, paths_by_speaker[size], output_directory / size)
        print(f" {Path(model).name}, half an hour")
        store = ["--speakers", output_directory / "many.db"]
        peer = measure_command(
            SPKID, "embed", model, long_path, "--out", output_directory / "long.npz"
        ).seconds
        for command, *arguments in (
            ["match", speaker_paths[0], long_path],
            ["verify", *store, name, long_path],
            ["diarize", long_path],
            ["track", *store, long_path],
            ["enrol", *store, name, long_path, "--replace"],
        ):
            print_ratio(
                command, measure_command(*MAY_REJECT, SPKID, command, model, *arguments), peer, "embed"
            )


def _benchmark_directory(
    model: str | Path, directory: Path, paths_by_speaker: dict[str, list[Path]], output_directory: Path
) -> None:
    speakers = spkid.Speakers(model, output_directory.with_suffix(".db"))
    for name, paths in paths_by_speaker.items():
        speakers.enrol(name, *paths[:2])
    store = ["--speakers", speakers.store.path]
    tests = [p for paths in paths_by_speaker.values() for p in paths]
    peer = measure_command(
        SPKID, "embed", model, directory, "--out", output_directory.with_suffix(".npz")
    ).seconds
    commands = [[name, directory, "--out", f"{output_directory}-{name}.csv"] for name in ("group", "audit")]
    commands += [["identify", *store, directory], ["diarize", directory]]
    for command, *arguments in commands + [["tune", *store, directory]] * (
        len(paths_by_speaker) > SIZES["few"][0]
    ):
        print_ratio(command, measure_command(SPKID, command, model, *arguments), peer, "embed")
    for name, call in {
        "embed": lambda: spkid.embed(speakers.model, directory),
        "group": lambda: spkid.group(speakers.model, directory),
        "identify, each": lambda: list(map(speakers.identify, tests)),
    }.items():
        print_ratio(f"Python: {name}", measure_best_seconds(1, call), peer, "embed")
