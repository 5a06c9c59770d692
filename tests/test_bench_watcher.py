"""The benchmarks' measure of memory."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts.bench.watcher import measure_tree_bytes

FORKING_SCRIPT = """
import os, sys
shared = b"x" * 100_000_000
os.fork()
os.fork()
private = b"y" * 25_000_000
os.write(1, b"ready\\n")
sys.stdin.read()
"""


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="it needs Linux")
def test_measure_tree_bytes_counts_descendants_and_shared_pages_once():
    command = [sys.executable, "-c", FORKING_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(4):
            process.stdout.readline()
        assert 200e6 < measure_tree_bytes(process.pid) < 250e6
