"""Just-in-time compilation, for the loops that array operations cannot express."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

NUMBA_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz", "nnan"}}
"""Sums may be reordered, which allows vector instructions. Infinities keep their meaning."""


def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` so that its first call imports numba and compiles it."""

    @cache
    def get_compiled_function() -> Callable[..., Any]:
        import numba

        try:
            return numba.njit(cache=True, **NUMBA_OPTIONS)(function)
        except RuntimeError:  # numba has no writable cache directory.
            return numba.njit(**NUMBA_OPTIONS)(function)

    @wraps(function)
    def call_compiled_function(*arguments: Any) -> Any:
        return get_compiled_function()(*arguments)

    return call_compiled_function
