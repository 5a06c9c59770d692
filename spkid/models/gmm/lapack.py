"""LAPACK calls that release the GIL.

The wrappers in `scipy.linalg.lapack` hold the GIL, so they use one core however many threads call them.
ctypes releases it, and SciPy exports the same routines as C functions.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from spkid.arrays import Array

type LapackArgument = bytes | int | Array


@cache
def _load_routine(name: str) -> Callable[..., None]:
    from scipy import LowLevelCallable
    from scipy.linalg import cython_lapack

    routine = LowLevelCallable.from_cython(cython_lapack, name)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_capsule_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return ctypes.CFUNCTYPE(None)(get_capsule_pointer(routine.function, routine.signature.encode()))


def _convert_to_pointer(argument: LapackArgument) -> Any:
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, int):
        # On a little-endian machine, 64 bits suit a library with either 32-bit or 64-bit integers.
        return ctypes.byref(ctypes.c_int64(argument))
    return argument.ctypes.data_as(ctypes.c_void_p)


def bind_lapack(name: str, *arguments: LapackArgument) -> Callable[[int], int]:
    """Return a function that calls the routine `name` on one row of each array, and returns its `info`.

    `arguments` are all but `info`. They are converted here, so that each call holds the GIL only briefly.
    Nothing is checked or copied: each row must be contiguous, with the routine's dtype and size.
    """
    routine = _load_routine(name)
    pointers = list(map(_convert_to_pointer, arguments))
    row_layouts = [
        (pointer, argument.ctypes.data, argument.strides[0])
        for pointer, argument in zip(pointers, arguments)
        if isinstance(argument, np.ndarray)
    ]
    info = ctypes.c_int64()
    pointers.append(ctypes.byref(info))

    def call_routine(row: int) -> int:
        for pointer, address, stride in row_layouts:
            pointer.value = address + row * stride
        routine(*pointers)
        return info.value

    return call_routine
