"""Runs a command, and writes its seconds, the peak gigabytes of all its processes, and its CPU seconds.

    python watcher.py REPORT COMMAND...

A child's peak memory starts at its parent's, so this imports only the standard library.
"""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

SAMPLE_INTERVAL_SECONDS = 0.2


def list_process_tree(root_pid: int) -> list[int]:
    """Return `root_pid` and the IDs of its descendants."""
    parent_by_pid = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parent_by_pid[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
    pids = [root_pid]
    for pid in pids:
        pids += [child for child, parent in parent_by_pid.items() if parent == pid]
    return pids


def measure_tree_bytes(root_pid: int) -> int:
    """Return the sum of the processes' proportional set sizes, in which a shared page counts once."""
    kibibytes = 0
    for pid in list_process_tree(root_pid):
        with suppress(OSError):
            memory_map = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
            kibibytes += sum(map(int, re.findall(rb"^Pss: +(\d+)", memory_map, re.MULTILINE)))
    return 1024 * kibibytes


def main(report_path: str, *command: str) -> None:
    start_time = time.perf_counter()
    pid = subprocess.Popen(command).pid
    sampled_bytes = []

    def sample_memory() -> None:
        while True:
            time.sleep(SAMPLE_INTERVAL_SECONDS)
            sampled_bytes.append(measure_tree_bytes(pid))

    threading.Thread(target=sample_memory, daemon=True).start()
    _, status, usage = os.wait4(pid, 0)
    seconds = time.perf_counter() - start_time
    # The kernel's exact peak of the largest process covers a peak between two samples.
    peak_bytes = max([1024 * usage.ru_maxrss, *sampled_bytes])
    Path(report_path).write_text(f"{seconds} {peak_bytes / 1e9} {usage.ru_utime + usage.ru_stime}")
    sys.exit(status and 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
