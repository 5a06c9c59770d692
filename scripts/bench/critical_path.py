"""Runs spkid with these arguments on one core, and prints how long that would take on 16.

Every block or shard of every pass is timed, in CPU seconds. On many cores a pass lasts as long as the longer
of two things: its items, dealt out in order, and what they must do in turn, which is reading HDF5 and taking
the results. The imports that the driver makes while it waits for workers are one more item of their pass. All
else counts as serial, even BLAS calls and the archives that a run would overlap, and so does the start of one
worker process. The wait for Python's lock or the disk, and the memory's bandwidth, do not count.
"""

import heapq
import os
import subprocess
import sys
from collections import Counter
from time import process_time

import h5py

from spkid import parallel

CORES = 16
seconds: Counter[str] = Counter()
is_in_block = False


def compute_makespan(blocks: list[float]) -> float:
    """Return the time that `CORES` workers take for blocks of these durations, assigned in order."""
    ends = [0.0] * CORES
    for block in blocks:
        heapq.heapreplace(ends, ends[0] + block)
    return max(ends)


def wrap_timed_read(read):
    def read_with_timer(*arguments, **options):
        start = process_time()
        result = read(*arguments, **options)
        seconds["reading"] += (process_time() - start) * is_in_block
        return result

    return read_with_timer


def map_with_timer(function, items):
    global is_in_block
    if is_in_block or len(items) < 2:
        yield from map(function, items)
        return
    blocks = []
    start = process_time()
    read_before = seconds["reading"]
    for item in items:
        is_in_block = True
        block_start = process_time()
        result = function(item)
        is_in_block = False
        blocks.append(process_time() - block_start)
        if len(blocks) == len(items):  # Its taker may never ask for more.
            pass_seconds = process_time() - start
            serial_seconds = pass_seconds - sum(blocks) + seconds["reading"] - read_before
            seconds["in passes"] += pass_seconds
            seconds["in turn" if serial_seconds > compute_makespan(blocks) else "blocks"] += max(
                serial_seconds, compute_makespan(blocks)
            )
        yield result


parallel.map_in_threads = map_with_timer
for name in ("__getitem__", "read_direct"):
    setattr(h5py.Dataset, name, wrap_timed_read(getattr(h5py.Dataset, name)))

from spkid.cli import main  # noqa: E402
from spkid.engine import builder, local_shards  # noqa: E402


def write_shards_with_timer(shards, workers, label):
    def run_item(shard):
        if shard:
            return local_shards._write_shard(shards[0].corpus_pass.function, shard)
        with workers.preloader.suspend_job():
            return []

    items = [None, *shards] if workers else shards
    return [summary for summaries in map_with_timer(run_item, items) for summary in summaries]


def measure_worker_start() -> float:
    """Return the CPU seconds that a worker process needs before its first block."""
    subprocess.run([sys.executable, "-c", "import loky, spkid.engine.workers, spkid.systems"], check=True)
    return os.times().children_user + os.times().children_system


worker_start = measure_worker_start()
local_shards.SHARDS_PER_CPU *= CORES
builder.write_shards = write_shards_with_timer
main(["--quiet", *sys.argv[1:], "--jobs", "1"], standalone_mode=False)
total = process_time()
serial = total - seconds["in passes"] + worker_start
path = serial + seconds["in turn"] + seconds["blocks"]
print(
    f"{total:.1f} s on one core; {path:.1f} s on {CORES}, or {total / path:.1f} x: {serial:.1f} serial, "
    f"{seconds['in turn']:.1f} in passes that wait for their turn, {seconds['blocks']:.1f} in the others"
)
