"""What the tests of whole runs share."""

import csv
import json
import re
import subprocess
import sys

import numpy as np

SMALL_UBM_OPTIONS = ["--set", "ubm.gaussians=up to 16"]


def read_scores(exp):
    lines = (line.split() for line in (exp / "scores.txt").read_text("utf-8").splitlines())
    return {(speaker, utterance): float(score) for speaker, utterance, score in lines}


def assert_same_scores(actual, expected, tolerance=2e-3):
    assert actual and actual.keys() <= expected.keys()
    np.testing.assert_allclose(list(actual.values()), [expected[trial] for trial in actual], atol=tolerance)


def read_metrics(exp):
    return json.loads((exp / "metrics.json").read_bytes())


def list_built_archives(result):
    """Return the names of the archives that a command built."""
    return set(re.findall(r"([\w.-]+)\.h5 done in", result.stderr))


def read_manifest_rows(manifest):
    with open(manifest, newline="", encoding="utf-8") as file:
        return [{**row, "path": str(manifest.parent / row["path"])} for row in csv.DictReader(file)]


def write_manifest(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def start_command(*arguments, **options):
    """Start the command as a subprocess."""
    command = [sys.executable, "-m", "spkid", "--verbose", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def read_until(process, text):
    """Return the first line of the process's standard error that contains `text`."""
    return next(line for line in process.stderr if text in line)
