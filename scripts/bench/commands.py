"""Each command of an experiment, beside the libraries that it must load and the limit of its work."""

from pathlib import Path

from scripts.bench.limits import estimate_stage_limits, measure_seconds_per_byte
from scripts.bench.timing import (
    BASE_LIBRARIES,
    SPKID,
    Benchmark,
    measure_command,
    measure_fastest,
    measure_import_seconds,
    print_ratio,
    read_manifest,
)
from spkid.stage_names import STAGES

PLOTS = ("matplotlib.figure", "matplotlib.backends.backend_pdf", "jinja2")
LIBRARIES = {
    "extract-feats": ("python_speech_features",),
    "train-svm": ("sklearn.svm",),
    "score": ("sklearn.svm", "pyarrow.compute"),
    "evaluate": PLOTS,
}
KERNELS = ("linear", "polynomial", "rbf")


def benchmark_start_up(bench: Benchmark) -> None:
    """Start-up"""
    print_ratio(
        "spkid --help",
        measure_fastest(15, SPKID, "--help"),
        measure_import_seconds("click"),
        "importing click",
    )


def benchmark_commands(bench: Benchmark) -> None:
    """Each command of a gmm-svm experiment"""
    for title, manifest in (("The small corpus", bench.small_manifest), ("The manifest", bench.manifest)):
        print(f" {title}")
        experiment_directory = bench.make_empty_directory("exp")
        _benchmark_stages(manifest, experiment_directory)
        _benchmark_other_commands(bench, manifest, experiment_directory)


def _benchmark_stages(manifest: Path, experiment_directory: Path) -> None:
    costs = {
        name: measure_command(SPKID, name, *[manifest] * (name == STAGES[0]), "--exp", experiment_directory)
        for name in STAGES
    }
    limits = estimate_stage_limits(read_manifest(manifest), experiment_directory)
    for name, cost in costs.items():
        print_ratio(
            name,
            cost,
            measure_import_seconds(*BASE_LIBRARIES, *LIBRARIES.get(name, ())) + limits.get(name, 0),
            "imports and work",
        )


def _benchmark_other_commands(bench: Benchmark, manifest: Path, experiment_directory: Path) -> None:
    output_directory = bench.make_empty_directory("out")
    for name, libraries, *arguments in (
        ["status", (), experiment_directory],
        ["inspect", (), experiment_directory / "ubm.h5"],
        ["config", (), "gmm-svm"],
        ["clean", (), experiment_directory],
        ["compare", PLOTS, experiment_directory, "--out", output_directory / "comparison"],
    ):
        print_ratio(
            name,
            measure_fastest(3, SPKID, name, *arguments),
            measure_import_seconds(*BASE_LIBRARIES, *libraries),
            "imports",
        )
    cost = measure_command(SPKID, "export-kaldi", "--exp", experiment_directory, output_directory / "kaldi")
    write_seconds = sum(
        path.stat().st_size for path in (output_directory / "kaldi").rglob("*")
    ) * measure_seconds_per_byte(output_directory)
    print_ratio(
        "export-kaldi",
        cost,
        measure_import_seconds(*BASE_LIBRARIES, "pyarrow.compute") + write_seconds,
        "imports and writing",
    )
    separate_seconds = sum(
        bench.run_experiment("gmm-svm", manifest, f"--set=svm.kernel={kernel}")[0].seconds
        for kernel in KERNELS
    )
    grid = ["--grid", f"svm.kernel={','.join(KERNELS)}"]
    cost = measure_command(
        SPKID, "sweep", "gmm-svm", "--corpus", manifest, "--exp", bench.make_empty_directory("exp"), *grid
    )
    print_ratio("sweep of three kernels", cost, separate_seconds, "three runs")
    bench.make_empty_directory("out")
