"""The pool of worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from spkid.engine import workers
from spkid.errors import NoSpeech, SpkidError
from spkid.parallel import use_threads

LONG_PASS = range(workers.MIN_BLOCKS_FOR_PROCESSES)
SCRIPT_HEADER = """
import os, signal, time
from spkid.engine.workers import WorkerPool
from spkid.parallel import use_threads
pool = WorkerPool()
"""


def compute_square_and_pid(number):
    print("output that must not corrupt the result")
    return number**2, os.getpid()


def reject_block_three(number):
    if number == 3:
        raise NoSpeech("three")


def raise_unexpected_error(number):
    raise ValueError(lambda: "the standard pickler rejects a lambda")


def send_sigint_to_self(number):
    os.kill(os.getpid(), signal.SIGINT)
    return number


def send_sigkill_to_self(number):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def pool():
    pool = workers.WorkerPool()
    with use_threads(2):
        yield pool
        pool.close()


def run_script(directory, body):
    """Run a script without a `__main__` guard. This returns only when its workers have closed stderr."""
    path = directory / "script" / "main.py"
    path.parent.mkdir()
    path.write_text(SCRIPT_HEADER + body)
    command = [sys.executable, path]
    result = subprocess.run(command, capture_output=True, timeout=60, cwd=directory, start_new_session=True)
    return result.stdout, result.stderr, result.returncode


def test_map_short_pass_starts_no_process(pool):
    assert list(pool.map(compute_square_and_pid, [1, 2])) == [(1, os.getpid()), (4, os.getpid())]


def test_map_long_pass_runs_in_order_in_two_processes(pool):
    squares, pids = zip(*pool.map(compute_square_and_pid, LONG_PASS))
    assert list(squares) == [number**2 for number in LONG_PASS]
    assert len(set(pids) - {os.getpid()}) == 2
    pool.close()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_map_in_daemon_process_uses_threads(pool, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert {pid for _, pid in pool.map(compute_square_and_pid, LONG_PASS)} == {os.getpid()}


def test_map_preserves_error_class_and_message(pool):
    with pytest.raises(NoSpeech) as raised:
        list(pool.map(reject_block_three, LONG_PASS))
    assert str(raised.value) == "three"


def test_map_attaches_worker_traceback(pool):
    with pytest.raises(ValueError) as raised:
        list(pool.map(raise_unexpected_error, LONG_PASS))
    assert "in raise_unexpected_error" in str(raised.value.__cause__)


def test_map_reports_killed_worker_and_recovers(pool):
    with pytest.raises(SpkidError, match="ended with status -9. If memory ran out"):
        list(pool.map(send_sigkill_to_self, LONG_PASS))
    assert list(pool.map(abs, LONG_PASS)) == list(LONG_PASS)


def test_worker_ignores_sigint_and_accepts_path_objects_in_sys_path(pool, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert list(pool.map(send_sigint_to_self, LONG_PASS)) == list(LONG_PASS)


def test_unguarded_script_runs_once_and_workers_exit_on_kill(tmp_path):
    for module in ("random", "signal"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported from the working directory')")
    body = """
with use_threads(2):
    print(sum(pool.map(abs, range(100))), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run_script(tmp_path, body) == (b"4950\n", b"", -signal.SIGKILL)


@pytest.mark.parametrize("delay_seconds", [0.15, 1.5], ids=["starting", "running"])
def test_ctrl_c_to_process_group_interrupts_only_driver(tmp_path, delay_seconds):
    body = f"""
import loky
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGINT))
try:
    with use_threads(2):
        results = pool.map(time.sleep, [0.1] * 1000)
        signal.setitimer(signal.ITIMER_REAL, {delay_seconds})
        list(results)
except KeyboardInterrupt:
    print("interrupted")
pool.close()
"""
    assert run_script(tmp_path, body) == (b"interrupted\n", b"", 0)


def test_worker_scores_match_single_thread(spkid, corpus, tmp_path, monkeypatch):
    started_workers = []

    class RecordedWorker(workers._Worker):
        def __init__(self):
            started_workers.append(self)
            super().__init__()

    monkeypatch.setattr(workers, "MIN_BLOCKS_FOR_PROCESSES", 2)
    monkeypatch.setattr(workers, "_Worker", RecordedWorker)
    for jobs in "1", "2":
        assert not started_workers
        spkid("run", "gmm-ubm", "--corpus", corpus, "--exp", tmp_path / jobs, "--jobs", jobs)
    assert started_workers
    assert (tmp_path / "1/scores.txt").read_bytes() == (tmp_path / "2/scores.txt").read_bytes()
