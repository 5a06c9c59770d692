"""kill -9 at random moments, and the same command again."""

import random
import subprocess
import sys
from contextlib import suppress

from scripts.bench.timing import SPKID, Benchmark, measure_command, write_manifest

KILL_COUNT = 50


def benchmark_kill_recovery(bench: Benchmark) -> None:
    """50 runs on a tenth of the corpus, each killed once and run again"""
    rows = [row for index, row in enumerate(bench.rows) if index % 10 == 0 or row["role"] == "enrol"]
    manifest = write_manifest(bench.make_empty_directory("kills"), rows)
    cost, experiment_directory = bench.run_experiment("gmm-svm", manifest)
    expected = (experiment_directory / "scores.txt").read_bytes()
    rng = random.Random(0)
    kill_count = 0
    while kill_count < KILL_COUNT:
        command = [
            SPKID,
            "--quiet",
            "run",
            "gmm-svm",
            "--corpus",
            manifest,
            "--exp",
            bench.make_empty_directory("exp"),
        ]
        timeout_seconds = rng.uniform(0, cost.seconds)
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                command, capture_output=True, timeout=timeout_seconds
            )  # At the timeout it sends SIGKILL.
            continue
        kill_count += 1
        measure_command(*command)
        if (experiment_directory / "scores.txt").read_bytes() != expected:
            sys.exit(f"After a kill at {timeout_seconds:.2f} s, the scores differ.")
    print(f"  All {kill_count} ended with the undisturbed run's scores.txt, byte for byte.")
