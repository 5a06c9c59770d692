"""embed, group and audit, on the corpus's tests."""

import csv

import numpy as np
from sklearn.metrics import adjusted_rand_score

import spkid
from scripts.bench.timing import SPKID, Benchmark, measure_command, print_ratio, write_manifest
from spkid.arrays import normalize_length

EMBEDDING_COUNT = 100_000
EMBEDDING_DIMENSION = 192
SWAPPED_LABEL_SHARE = 0.03


def _read_table(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def benchmark_batch_commands(bench: Benchmark) -> None:
    """embed, group and audit with the pretrained model"""
    rows = [dict(row) for row in bench.rows if row["role"] == "test"]
    output_directory = bench.make_empty_directory("collection")
    bench.run_experiment(
        "pretrained", bench.small_manifest
    )  # It compiles the network, once for each machine.
    manifest = write_manifest(output_directory, [row | {"role": ""} for row in rows])
    run_seconds = bench.run_experiment("pretrained", manifest)[0].seconds
    print_ratio(
        "embed",
        measure_command(SPKID, "embed", "pretrained", manifest, "--out", output_directory / "v.npz"),
        run_seconds,
        "run",
    )
    print_ratio(
        "group",
        measure_command(SPKID, "group", "pretrained", manifest, "--out", output_directory / "g.csv"),
        run_seconds,
        "run",
    )
    cluster_labels = [row["speaker"] for row in _read_table(output_directory / "g.csv")]
    print(
        f"    adjusted Rand index {adjusted_rand_score([row['speaker'] for row in rows], cluster_labels):.3f}"
    )
    rng = np.random.default_rng(0)
    true_speakers = {}
    speakers = sorted({(row["speaker"], row["sex"]) for row in rows})
    for row in rng.choice(rows, round(SWAPPED_LABEL_SHARE * len(rows)), replace=False):
        true_speakers[row["path"]] = row["speaker"]
        row["speaker"] = rng.choice(
            [name for name, sex in speakers if sex == row["sex"] and name != row["speaker"]]
        )
    cost = measure_command(
        SPKID,
        "audit",
        "pretrained",
        write_manifest(output_directory, rows),
        "--out",
        output_directory / "a.csv",
    )
    print_ratio("audit", cost, run_seconds, "run")
    suspects = _read_table(output_directory / "a.csv")
    correct_count = sum(true_speakers.get(row["path"]) == row["likelier"] for row in suspects)
    print(
        f"    {len(true_speakers)} labels swapped; {len(suspects)} listed, "
        f"{correct_count} of them with the right name"
    )
    for speaker_count in (30, 5000, EMBEDDING_COUNT):
        labels = rng.integers(speaker_count, size=EMBEDDING_COUNT)
        embeddings = rng.standard_normal((speaker_count, EMBEDDING_DIMENSION))[
            labels
        ] + 0.7 * rng.standard_normal((EMBEDDING_COUNT, EMBEDDING_DIMENSION))
        spkid.write_vectors(
            output_directory / "many.npz", zip(map(str, range(EMBEDDING_COUNT)), normalize_length(embeddings))
        )
        cost = measure_command(
            SPKID,
            "group",
            "pretrained",
            output_directory / "many.npz",
            "--out",
            output_directory / "many.csv",
        )
        rand_index = adjusted_rand_score(
            labels, [row["speaker"] for row in _read_table(output_directory / "many.csv")]
        )
        print(
            f"  {EMBEDDING_COUNT:,} embeddings of {len(set(labels)):,} speakers: {cost}, "
            f"adjusted Rand index {rand_index:.3f}"
        )
