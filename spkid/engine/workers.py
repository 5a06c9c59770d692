"""Worker processes, for the passes in which threads would contend for the GIL.

They come from loky, which unlike `multiprocessing` does not run the user's script again in each process.
"""

import atexit
import gc
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from functools import cache, partial
from typing import Any

from spkid.allocator import retain_freed_memory
from spkid.core.registry import make_registry_initializer
from spkid.engine.preloading import ModulePreloader
from spkid.errors import SpkidError
from spkid.parallel import get_cpu_pool, limit_blas_threads, map_in_threads

MIN_BLOCKS_FOR_PROCESSES = 16
"""A shorter pass does not recover the third of a second that a process takes to start."""
MAX_RETAINED_FUNCTIONS = 4
"""A worker drops older functions, and with them their models and open archives."""
POLL_SECONDS = 0.2
WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # Import nothing from the working directory.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # A worker that loky restarted would lose its functions.
}
TRACKER_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",
    "PYTHONWARNINGS": "ignore",  # It removes a killed driver's semaphores, and would report them as leaks.
}

_worker_functions: deque[Callable[[Any], Any]] = deque(maxlen=MAX_RETAINED_FUNCTIONS)
"""In a worker process: the functions that it has received."""
_tracker_lock = threading.Lock()


class WorkerPool:
    """Processes that start on demand: one whenever a thread of a map finds none idle.

    Each has its own executor, so it receives a function only once, and its crash affects only its own map.
    """

    def __init__(self) -> None:
        self.preloader = ModulePreloader()
        self._idle_workers: list[_Worker] = []
        self._lock = threading.Lock()

    def map(self, function: Callable[[Any], Any], blocks: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(block)` for each block, in order. A short pass runs on threads instead."""
        if self.accepts_pass(len(blocks)):
            return map_in_threads(partial(self.run_block, function), blocks)
        return map_in_threads(function, blocks)

    def accepts_pass(self, block_count: int) -> bool:
        """Return whether a pass of `block_count` blocks is faster in processes than on threads."""
        is_long = block_count >= MIN_BLOCKS_FOR_PROCESSES and get_cpu_pool().count > 1
        return bool(self._idle_workers) or (is_long and can_start_workers())

    def close(self) -> None:
        """Stop the idle workers, to free their memory. The pool can still be used."""
        with self._lock:
            while self._idle_workers:
                self._idle_workers.pop().close()

    def run_block(
        self, function: Callable[[Any], Any], block: Any, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Any:
        """Return `function(block)` from a process. If `is_cancelled()`, kill it with `CancelledError`."""
        with self._lock:
            worker = self._idle_workers.pop() if self._idle_workers else _Worker()
        try:
            result = worker.run_block(function, block, is_cancelled)
        except BaseException:
            worker.close()
            raise
        with self._lock:
            self._idle_workers.append(worker)
        return result


class _Worker:
    def __init__(self) -> None:
        from loky import ProcessPoolExecutor

        self._executor = ProcessPoolExecutor(
            max_workers=1,
            initializer=_initialize_worker,
            initargs=(os.getpid(), make_registry_initializer()),
            env=WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._sent_functions: deque[Callable[[Any], Any]] = deque(maxlen=MAX_RETAINED_FUNCTIONS)
        """Each is sent once, as it may hold a table of the whole corpus."""

    def run_block(self, function: Callable[[Any], Any], block: Any, is_cancelled: Callable[[], bool]) -> Any:
        """Run `function(block)` in the process, and return its result or raise its exception."""
        from loky.process_executor import TerminatedWorkerError

        pickled_function = None
        if function not in self._sent_functions:
            pickled_function = pickle.dumps(function)
            self._sent_functions.append(function)
        function_index = self._sent_functions.index(function)
        # Ctrl-C goes to every process of the terminal, and only the driver may handle it. The first
        # submission starts the process, which inherits this thread's signal mask.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            future = self._executor.submit(_call_function, function_index, pickled_function, block)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        while wait([future], POLL_SECONDS).not_done:
            if is_cancelled():
                self._executor.shutdown(kill_workers=True)
                raise CancelledError
        try:
            return future.result()
        except TerminatedWorkerError as error:
            raise SpkidError(_describe_termination(str(error))) from None

    def close(self) -> None:
        """Stop the process, and wait for it to exit."""
        self._executor.shutdown()


def _describe_termination(loky_message: str) -> str:
    """Return a message for the user. loky gives the exit status only in its text, as `{SIGKILL(-9)}`."""
    match = re.search(r"\((-?\d+)\)\}", loky_message)
    status = match[1] if match else "unknown"
    advice = " If memory ran out, give fewer --jobs." if status == str(-signal.SIGKILL) else ""
    return f"A worker process ended with status {status}.{advice}"


def can_start_workers() -> bool:
    """Return false in a daemon process, or without POSIX semaphores (/dev/shm): loky fails in both."""
    from multiprocessing import current_process

    with _tracker_lock:
        return not current_process().daemon and _start_resource_trackers()


@cache
def _start_resource_trackers() -> bool:
    """Start loky's two cleanup processes in `TRACKER_ENVIRONMENT`, and return whether semaphores work."""
    from multiprocessing import resource_tracker

    from loky.backend import get_context

    previous_values = {name: os.environ[name] for name in TRACKER_ENVIRONMENT if name in os.environ}
    os.environ.update(TRACKER_ENVIRONMENT)
    try:
        get_context().Lock()  # This starts loky's own tracker.
        resource_tracker.ensure_running()
    except OSError:
        return False
    finally:
        for name in TRACKER_ENVIRONMENT:
            del os.environ[name]
        os.environ.update(previous_values)
    return True


# The functions below run in a worker process.


def _initialize_worker(driver_pid: int, initialize_registry: Callable[[], None]) -> None:
    threading.Thread(target=_exit_with_driver, args=(driver_pid,), daemon=True).start()
    # The driver's standard input and output may carry data, which a method must not read or corrupt.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    retain_freed_memory()
    initialize_registry()
    limit_blas_threads(1)
    gc.freeze()  # loky collects garbage every second, which would otherwise scan all the imported modules.
    atexit.register(os._exit, 0)  # Skip the interpreter's teardown, which the driver would wait for.


def _exit_with_driver(driver_pid: int) -> None:
    """Exit when the driver is killed. loky's workers would wait forever."""
    while os.getppid() == driver_pid:
        time.sleep(POLL_SECONDS)
    os._exit(1)


def _call_function(function_index: int, pickled_function: bytes | None, block: Any) -> Any:
    if pickled_function is not None:
        _worker_functions.append(pickle.loads(pickled_function))
    return _worker_functions[function_index](block)
