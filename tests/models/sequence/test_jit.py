"""Lazy compilation with numba."""

import numba.core.caching
import pytest

from spkid.models.sequence.jit import compile_lazily


def test_compile_lazily_without_writable_cache(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])

    def double_number(number):
        return 2 * number

    with pytest.raises(RuntimeError):
        numba.njit(cache=True)(double_number)
    assert compile_lazily(double_number)(4) == 8
