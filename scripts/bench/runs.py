"""Whole runs, beside Kaldi's chain."""

import json
import sys
from pathlib import Path

from scripts.bench.timing import SPKID, Benchmark, format_stage_times, measure_command
from spkid.config.load import list_shipped_configs

TEXT_DEPENDENT_CONFIGS = ("dtw", "hmm")
RECIPE = Path(__file__).parents[2] / "recipes/my-corpus"


def _format_result(bench: Benchmark, name: str, cost, experiment_directory: Path) -> str:
    metrics = json.loads((experiment_directory / "metrics.json").read_bytes())
    ratio = f" {bench.kaldi_cost.seconds / cost.seconds:5.1f} x Kaldi" if bench.kaldi_cost else ""
    metrics_text = f"TIC {metrics['tic']:.2f} EER {metrics['eer']:.2f} minDCF {metrics['min_dcf']:.3f}"
    return f"  {name:24}{cost}{ratio}  {metrics_text}"


def benchmark_interfaces(bench: Benchmark) -> None:
    """gmm-svm through each interface, from an empty directory"""
    cost, experiment_directory = bench.run_experiment("gmm-svm")
    print(_format_result(bench, "spkid run", cost, experiment_directory))
    print(format_stage_times(experiment_directory))
    repeat_cost = measure_command(
        SPKID, "run", "gmm-svm", "--corpus", bench.manifest, "--exp", experiment_directory
    )
    print(
        f"  {'with nothing to do':24}{repeat_cost} {repeat_cost.seconds / cost.seconds:.1%} of the first run"
    )
    make_cost = measure_command(
        "make",
        "-C",
        RECIPE,
        f"SPKID={SPKID}",
        f"CORPUS={bench.manifest}",
        f"EXP={bench.make_empty_directory('exp')}",
    )
    print(_format_result(bench, "make", make_cost, experiment_directory))
    call = "import spkid, sys; spkid.run('gmm-svm', corpus=sys.argv[1], exp=sys.argv[2])"
    print(
        _format_result(
            bench,
            "Python",
            measure_command(sys.executable, "-c", call, bench.manifest, bench.make_empty_directory("exp")),
            experiment_directory,
        )
    )


def benchmark_systems(bench: Benchmark, names: list[str] | None = None) -> None:
    """Every shipped config, on a small simulated corpus and then on the manifest"""
    for name in names or list_shipped_configs():
        small_corpus_text = f"  (small: {bench.run_experiment(name, bench.small_manifest)[0].seconds:.1f} s)"
        print(
            f"  {name:24}"
            if name in TEXT_DEPENDENT_CONFIGS
            else _format_result(bench, name, *bench.run_experiment(name)),
            small_corpus_text,
            flush=True,
        )


def benchmark_recipes(bench: Benchmark) -> None:
    """The two papers' recipes"""
    for name in ("thesis", "eigenvoice-adaptation"):
        variables = {
            "SPKID": SPKID,
            "PYTHON": sys.executable,
            "CORPUS": bench.manifest,
            "EXP": bench.make_empty_directory("exp"),
        }
        cost = measure_command(
            "make", "-C", RECIPE.with_name(name), *(f"{k}={v}" for k, v in variables.items())
        )
        ratio = f" {bench.kaldi_cost.seconds / cost.seconds:5.1f} x Kaldi" if bench.kaldi_cost else ""
        print(f"  {name:24}{cost}{ratio}", flush=True)
