"""`spkid evaluate` on large files, beside Kaldi's route: a join of the two files, piped into compute-eer."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np

from scripts.bench.timing import SPKID, Benchmark, measure_command, print_ratio
from spkid.arrays import make_text_column
from spkid.formats.trials.lists import write_trials
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.scores import write_scores

MODEL_COUNT = 1000
TEST_COUNT = 10_000
JOIN = """
import sys
labels = {}
for line in open("trials"):
    model, test, label = line.split()
    labels[model + " " + test] = label
for line in open("scores"):
    model, test, score = line.split()
    sys.stdout.write(score + " " + labels[model + " " + test] + "\\n")
"""


def _write_files(directory: Path) -> None:
    names = (
        make_text_column(f"spk{n:05}" for n in range(MODEL_COUNT)),
        make_text_column(f"utt-{n:012}" for n in range(TEST_COUNT)),
    )
    model, test = np.divmod(np.arange(MODEL_COUNT * TEST_COUNT, dtype=np.int32), TEST_COUNT)
    trials = Trials(*names, model, test, model == test % MODEL_COUNT)
    scores = np.random.default_rng(0).standard_normal(len(trials), np.float32) + 3.5 * trials.target
    write_trials(directory / "trials", trials)
    write_scores(directory / "scores", trials, scores)


def benchmark_evaluate(bench: Benchmark) -> None:
    """Ten million trials"""
    _write_files(directory := bench.make_empty_directory("out"))
    cost = measure_command(SPKID, "evaluate", "--scores", "scores", "--trials", "trials", cwd=directory)
    if shutil.which("compute-eer"):
        route = f"{shlex.join([sys.executable, '-c', JOIN])} | compute-eer -"
        print_ratio(
            "evaluate", cost, measure_command("sh", "-c", route, cwd=directory).seconds, "Kaldi's route"
        )
    else:
        print(f"  {'evaluate':24}{cost}")
    bench.make_empty_directory("out")
