"""Corpora far larger than the one given, made from it."""

import os
import subprocess
import sys

import soundfile

from scripts.bench.timing import Benchmark, format_stage_times, write_manifest


def _report_run(bench: Benchmark, name: str, rows: list[dict[str, str]], base=None):
    cost, experiment_directory = bench.run_experiment(
        "gmm-svm", write_manifest(bench.scratch_directory / "large", rows)
    )
    disk = sum(path.stat().st_size for path in (experiment_directory / "store").rglob("*.h5")) / 1e9
    ratios = (
        f"; {cost.seconds / base.seconds:.1f} x the time, {cost.gigabytes / base.gigabytes:.2f} x the memory"
        if base
        else ""
    )
    print(f"  {name:24}{cost}, {disk:.1f} GB of archives{ratios}")
    print(format_stage_times(experiment_directory), flush=True)
    bench.make_empty_directory("exp")
    return cost


def _replicate_corpus(bench: Benchmark, copy_count: int) -> list[dict[str, str]]:
    directory = bench.make_empty_directory("large")
    rows = list(bench.rows)
    for copy in range(1, copy_count):
        for row in bench.rows:
            if row["role"] != "enrol":
                name = f"{row['utterance']}-{copy}"
                os.symlink(row["path"], directory / f"{name}.wav")
                speaker = row["speaker"] + f"-{copy}" * (row["role"] == "background")
                rows.append({**row, "utterance": name, "path": f"{name}.wav", "speaker": speaker})
    return rows


def benchmark_tenfold_corpus(bench: Benchmark) -> None:
    """gmm-svm with ten times the background and the tests, as links under new names"""
    rows = _replicate_corpus(bench, 10)
    _report_run(bench, "ten times", rows, _report_run(bench, "as given", bench.rows))


def benchmark_jobs(bench: Benchmark) -> None:
    """--jobs 2 against --jobs 1"""
    bench.run_experiment(
        "pretrained", bench.small_manifest
    )  # It compiles the network, once for each machine.
    manifest_without_background = write_manifest(
        bench.make_empty_directory("large"), [row for row in bench.rows if row["role"] != "background"]
    )
    for config, corpus in (
        ("gmm-svm", bench.manifest),
        ("best", bench.manifest),
        ("pretrained", manifest_without_background),
    ):
        one, two = (bench.run_experiment(config, corpus, "--jobs", count)[0] for count in (1, 2))
        print(
            f"  {config:24}{two} {one.seconds / two.seconds:5.2f} x as fast as {one.seconds:.1f} s",
            flush=True,
        )


def benchmark_critical_path(bench: Benchmark) -> None:
    """The critical paths of gmm-svm and ivector-kaldi, on copies of the corpus that last 100 hours"""
    seconds = sum(soundfile.info(row["path"]).duration for row in bench.rows if row["role"] != "enrol")
    rows = _replicate_corpus(bench, round(100 * 3600 / seconds))
    manifest = write_manifest(bench.scratch_directory / "large", rows)
    for config in ("gmm-svm", "ivector-kaldi"):
        run = ["run", config, "--corpus", manifest, "--exp", bench.make_empty_directory("exp")]
        output = subprocess.check_output(
            [sys.executable, "-m", "scripts.bench.critical_path", *run], text=True
        )
        print(f"  {config}: {output.splitlines()[-1]}", flush=True)
    bench.make_empty_directory("exp")


def benchmark_many_speakers(bench: Benchmark) -> None:
    """gmm-svm with 1,000 enrolled speakers and 10,000 tests, cut from the tests"""
    bench.make_empty_directory("large")
    segments = [
        {**row, "start": start, "end": start + 1}
        for row in bench.rows
        if row["role"] != "background"
        for start in range(int(soundfile.info(row["path"]).duration))
    ]
    rows = [{**row, "start": 0, "end": -1} for row in bench.rows if row["role"] == "background"]
    for index, segment in enumerate(segments[:11_000]):
        names = {"utterance": f"segment{index}", "speaker": f"voice{index // 11}"}
        rows.append(segment | names | {"sex": "", "role": "test" if index % 11 else "enrol"})
    _report_run(bench, f"{sum(row['role'] == 'enrol' for row in rows)} speakers", rows)
