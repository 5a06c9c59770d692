"""Diarization. TALKS names directories that each have a reference.rttm, separated by `:`.

SHERPA_PYTHON names an interpreter that has sherpa-onnx, onnx, soundfile and soxr, if this one does not.
"""

import os
from itertools import cycle
from pathlib import Path

import soundfile

import spkid
from scripts.bench.pretrained import find_sherpa_python
from scripts.bench.timing import SPKID, Benchmark, measure_command, print_ratio
from scripts.bench.use import export_model, list_enrollment_paths
from spkid.audio.clips import Clip, read_clip
from spkid.audio.directories import list_audio_files
from spkid.models.neural import extractor, hub, segmentation

RATE = 16000
LONG_SECONDS = 3 * 3600
LENGTHS_IN_MINUTES = (4, 8, 16, 32)


def list_talk_directories() -> list[Path]:
    """Return the directories of TALKS, and say so if there are none."""
    directories = [Path(item) for item in os.environ.get("TALKS", "").split(":") if item]
    if not directories:
        print("  TALKS is not set, so this is not timed.")
    return directories


def benchmark_diarization(bench: Benchmark) -> None:
    """diarize and track, beside sherpa-onnx; the last of the TALKS is spliced from the corpus's tests"""
    if not (directories := list_talk_directories()):
        return
    models = ("pretrained", export_model(bench, "gmm-svm")[1])
    output_directory = bench.make_empty_directory("turns")
    for directory in directories:
        _compare_with_peer(models, directory, output_directory)
    for index, model in enumerate(models):
        _benchmark_tracking(bench, model, directories[-1], output_directory / f"{index}.db")
        _benchmark_long_recording(model, directories[-1], output_directory, LONG_SECONDS)


def benchmark_diarization_speed(bench: Benchmark) -> None:
    """diarize with the pretrained model, beside sherpa-onnx"""
    for directory in list_talk_directories():
        _compare_with_peer(("pretrained",), directory, bench.make_empty_directory("turns"))


def benchmark_recording_length(bench: Benchmark) -> None:
    """diarize with the pretrained model, on the last of the TALKS joined to several lengths"""
    for directory in list_talk_directories()[-1:]:
        output_directory = bench.make_empty_directory("turns")
        _compile_networks(list_audio_files(directory)[0])
        for minutes in LENGTHS_IN_MINUTES:
            _benchmark_long_recording("pretrained", directory, output_directory, 60 * minutes)


def _compile_networks(audio_path: str | Path) -> None:
    """Diarize a recording, as the first use on a machine compiles the networks."""
    measure_command(SPKID, "diarize", "pretrained", audio_path)


def _write_mono_copies(directory: Path, output_directory: Path) -> list[Path]:
    copies = []
    for path in list_audio_files(directory):
        copies.append(output_directory / f"{Path(path).stem}.wav")
        rate = soundfile.info(path).samplerate
        soundfile.write(copies[-1], read_clip(Clip(path), rate), rate)
    return copies


def _compare_with_peer(models: tuple, directory: Path, output_directory: Path) -> None:
    talks = _write_mono_copies(directory, output_directory)
    reference_turns = spkid.read_rttm(directory / "reference.rttm")
    peer = None
    print(f"  {directory.name}")
    if python := find_sherpa_python():
        networks = hub.fetch_model_file(segmentation.SEGMENTATION), hub.fetch_model_file(extractor.CAMPPLUS)
        peer = measure_command(
            python,
            Path(__file__).with_name("sherpa_turns.py"),
            *networks,
            output_directory / "peer",
            *talks,
        )
        _print_errors("sherpa-onnx", reference_turns, output_directory / "peer")
    _compile_networks(talks[0])
    for model in models:
        cost = measure_command(SPKID, "diarize", model, *talks, "--rttm", output_directory / "found")
        name = Path(model).name
        print_ratio(name, cost, (peer or cost).seconds, "sherpa-onnx" if peer else "itself")
        _print_errors(name, reference_turns, output_directory / "found")


def _benchmark_tracking(bench: Benchmark, model: str | Path, directory: Path, store: Path) -> None:
    speakers = spkid.Speakers(model, store)
    enrolled = list_enrollment_paths(bench)
    rttm = store.with_suffix(".rttm")
    for name, paths in enrolled.items():
        speakers.enrol(name, *paths)
    cost = measure_command(SPKID, "track", model, "--speakers", store, directory, "--rttm", rttm)
    reference_turns = spkid.read_rttm(directory / "reference.rttm")
    _print_errors(f"track {Path(model).name}, {cost}", reference_turns, rttm, enrolled)
    impostor_turns = {
        name: [turn for turn in recording_turns if turn.speaker not in enrolled]
        for name, recording_turns in reference_turns.items()
    }
    impostor_regions = {
        name: [turn[:2] for turn in recording_turns] for name, recording_turns in impostor_turns.items()
    }
    named = spkid.evaluate_turns(
        impostor_turns, spkid.read_rttm(rttm), enrolled=enrolled, uem=impostor_regions
    )
    print(f"    unenrolled speakers' speech that got a name: {named['confusion']:.2f}%")


def _benchmark_long_recording(
    model: str | Path, directory: Path, output_directory: Path, min_seconds: float
) -> None:
    audio = output_directory / "long.wav"
    true_turns = []
    reference = spkid.read_rttm(directory / "reference.rttm")
    talks = cycle(map(Path, list_audio_files(directory)))
    with soundfile.SoundFile(audio, "w", RATE, 1) as file:
        while (start := file.frames / RATE) < min_seconds:
            talk = next(talks)
            true_turns += [
                spkid.Turn(start + a, start + b, speaker) for a, b, speaker in reference[talk.stem]
            ]
            file.write(read_clip(Clip(str(talk)), RATE))
    cost = measure_command(SPKID, "diarize", model, audio, "--rttm", output_directory / "found")
    minutes = start / 60
    label = f"{minutes:.0f} min, {Path(model).name}, {cost}, {cost.cpu_seconds / minutes:.2f} CPU s a minute"
    _print_errors(label, {"long": true_turns}, output_directory / "found")


def _print_errors(
    label: str, reference_turns: dict, hypothesis_path: Path, enrolled: dict | None = None
) -> None:
    errors = spkid.evaluate_turns(reference_turns, spkid.read_rttm(hypothesis_path), enrolled=enrolled)
    counts = " ".join(
        f"{item['speakers_found']}/{item['speakers']}" for item in errors["recordings"].values()
    )
    counts_text = "" if enrolled else f"; speakers found/true: {counts}"
    print(f"    {label}: {errors['measure']} error {errors['error']:.2f}%{counts_text}", flush=True)
