"""A trained system at work: its speed beside a peer."""

from pathlib import Path

import numpy as np
import soundfile

import spkid
from scripts.bench.timing import (
    BASE_LIBRARIES,
    SPKID,
    Benchmark,
    measure_best_seconds,
    measure_command,
    measure_fastest,
    measure_import_seconds,
    print_ratio,
)
from spkid.audio.clips import Clip, read_clip
from spkid.audio.waveform import Waveform
from spkid.features.extractor import Features
from spkid.inference.speaker_store import SpeakerRecord
from spkid.inference.thresholds.store_offset import MAX_SPEAKERS
from spkid.parallel import count_available_cpus, use_threads

RATE = 16000


def export_model(bench: Benchmark, config: str) -> tuple[Path, Path]:
    (run, experiment_directory) = bench.run_experiment(config)
    model = bench.make_empty_directory("out") / "model.h5"
    print_ratio(
        "export",
        measure_command(SPKID, "export", "--exp", experiment_directory, model),
        run.seconds,
        "the run",
    )
    return experiment_directory, model


def list_enrollment_paths(bench: Benchmark) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for row in bench.rows:
        if row["role"] == "enrol":
            paths.setdefault(row["speaker"], []).append(row["path"])
    return paths


def benchmark_trained_model(bench: Benchmark) -> None:
    """An exported gmm-svm model at work"""
    model = export_model(bench, "gmm-svm")[1]
    _benchmark_recognition(bench, model)
    _benchmark_batch_identification(bench, model)


def _benchmark_batch_identification(bench: Benchmark, model: Path) -> None:
    store = model.with_name("four.db")
    speakers = spkid.Speakers(model, store)
    for name, paths in list(list_enrollment_paths(bench).items())[:4]:
        speakers.enrol(name, paths)
    paths = [row["path"] for row in bench.rows if row["role"] == "test"][::4]
    print_ratio(
        "identify among 4",
        measure_fastest(15, SPKID, "identify", model, "--speakers", store, paths[0]),
        measure_import_seconds("numpy", "h5py", "soundfile"),
        "imports",
    )
    for jobs in ("--jobs=1", f"--jobs={count_available_cpus()}"):
        output_options = "--out", model.with_name("vectors.h5"), "--overwrite"
        peer = measure_fastest(3, SPKID, "embed", model, *paths, *output_options, jobs)
        cost = measure_fastest(3, SPKID, "identify", model, "--speakers", store, *paths, jobs)
        print_ratio(f"identify {len(paths)}, {jobs}", cost, peer.seconds, "embed")


def _benchmark_recognition(bench: Benchmark, model: Path) -> None:
    paths = next(iter(list_enrollment_paths(bench).values()))
    audio = model.with_name("5.wav")
    store = model.with_name("db")
    soundfile.write(audio, np.concatenate([read_clip(Clip(path), RATE) for path in paths])[: 5 * RATE], RATE)
    arguments = [model, "--speakers", store]
    libraries = measure_import_seconds("numpy", "h5py", "soundfile")
    cost = measure_fastest(3, SPKID, "enrol", *arguments, "first", *paths, "--replace")
    print_ratio("enrol", cost, measure_import_seconds(*BASE_LIBRARIES, "sklearn.svm"), "imports")
    print_ratio(
        "verify on 5 s",
        measure_fastest(15, SPKID, "verify", *arguments, "first", audio),
        libraries,
        "imports",
    )
    print_ratio(
        "identify on 5 s", measure_fastest(15, SPKID, "identify", *arguments, audio), libraries, "imports"
    )
    print_ratio(
        "speakers list", measure_fastest(5, SPKID, "speakers", "list", *arguments[1:]), libraries, "imports"
    )
    speakers = spkid.Speakers(model, store)
    samples = soundfile.read(audio, dtype="float32")
    whole_copy = SpeakerRecord(
        speakers.store.read_all_models(), speakers.store.read_enrollment_tables("first")
    )
    model_copy = SpeakerRecord(whole_copy.speaker_model, [{"seconds": np.ones(1)}])
    for index in range(1, 10000):  # The time does not depend on the voices, so copies serve.
        # The store's offset reads the enrollment features of the first speakers by name.
        record = whole_copy if index < MAX_SPEAKERS else model_copy
        speakers.store.update_speaker(f"speaker{index:04}", lambda _, record=record: record)
    matrix = speakers.store.read_all_models()[0]["weights"]
    features = speakers.model.systems[0].get_method(Features)

    def run_lower_bound() -> None:
        features.apply({"waveform": [Waveform.from_samples(*samples)]})
        matrix @ matrix[0]

    with use_threads(None):
        for name, call in {
            "enrol": lambda: speakers.enrol("first", *paths, replace=True),
            "verify": lambda: speakers.verify("first", samples),
        }.items():
            print(f"  {'Python: ' + name:24}{measure_best_seconds(5, call):7.3f} s")
        spkid_seconds = measure_best_seconds(20, lambda: speakers.identify(samples))
        peer = measure_best_seconds(20, run_lower_bound)
        print_ratio("Python: identify, 10,000", spkid_seconds, peer, "the front end and one product")
