"""The pretrained model. SHERPA_PYTHON names an interpreter that has sherpa-onnx, if this one does not."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import soundfile

from scripts.bench.timing import (
    SPKID,
    Benchmark,
    measure_command,
    measure_fastest,
    print_ratio,
    write_manifest,
)
from spkid.models.neural import extractor, hub


def find_sherpa_python() -> str | None:
    """Return the interpreter that runs the peer, if there is one."""
    return os.environ.get("SHERPA_PYTHON") or (sys.executable if find_spec("sherpa_onnx") else None)


def benchmark_pretrained(bench: Benchmark) -> None:
    """The pretrained model, beside sherpa-onnx"""
    if not (python := find_sherpa_python()):
        print("  sherpa-onnx is not installed, so this is not timed.")
        return
    peer = python, Path(__file__).with_name("sherpa.py"), hub.fetch_model_file(extractor.CAMPPLUS)
    rows = [row for row in bench.rows if row["role"] != "background"]
    directory = bench.make_empty_directory("pretrained")
    manifest = write_manifest(directory, rows)
    bench.run_experiment("pretrained", bench.small_manifest)  # The first use compiles the network.
    peer_cost = measure_command(*peer, *(row["path"] for row in rows))
    print_ratio(
        "run pretrained", bench.run_experiment("pretrained", manifest)[0], peer_cost.seconds, "sherpa-onnx"
    )
    long_path = next(row["path"] for row in rows if soundfile.info(row["path"]).duration > 10)
    (samples, rate) = soundfile.read(long_path)
    pair = (directory / "a.wav", directory / "b.wav")
    for index, path in enumerate(pair):
        soundfile.write(path, samples[5 * rate * index :][: 5 * rate], rate)
    print_ratio(
        "match",
        measure_fastest(7, SPKID, "match", "pretrained", *pair),
        measure_fastest(7, *peer, *pair).seconds,
        "sherpa-onnx",
    )
