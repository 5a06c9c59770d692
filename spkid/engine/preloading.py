"""Imports the libraries of later jobs while this process only waits for its workers.

Two threads that import one package with circular imports, such as SciPy, can get a partly initialized module.
So no job runs any code meanwhile.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


class ModulePreloader:
    """Imports `module_names` as soon as every job is waiting for worker processes."""

    def __init__(self) -> None:
        self.module_names: list[str] = []
        self._active_job_count = 0
        self._lock = threading.Lock()

    @contextmanager
    def run_job(self) -> Iterator[None]:
        """Enclose a job. It waits for an import that is in progress."""
        self._add_active_jobs(1)
        try:
            yield
        finally:
            self._add_active_jobs(-1)

    @contextmanager
    def suspend_job(self) -> Iterator[None]:
        """Enclose a wait for workers, inside `run_job`. The last job to suspend makes the imports first."""
        try:
            with self._lock:
                self._active_job_count -= 1
                while self.module_names and not self._active_job_count:
                    import_module(self.module_names.pop(0))
            yield
        finally:
            self._add_active_jobs(1)

    def _add_active_jobs(self, count: int) -> None:
        with self._lock:
            self._active_job_count += count
