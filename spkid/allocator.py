"""Settings of glibc's memory allocator. With another C library, they do nothing."""

import ctypes

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_HEAP_BLOCK_BYTES = 1 << 25
"""The highest threshold that glibc would reach by itself, and half its highest threshold for trimming."""


def retain_freed_memory() -> None:
    """Let this process reuse the memory of temporary arrays.

    By default glibc returns most of it to the system, and faulting it in again takes a tenth of a run.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
        mallopt(M_TRIM_THRESHOLD, 2 * MAX_HEAP_BLOCK_BYTES)


def release_memory() -> None:
    """Return freed heap memory to the system.

    glibc retains what each thread has freed, so one job's blocks would add to the next job's peak.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
