"""Helpers for h5py that archives and embedding files share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import h5py


@contextmanager
def create_hdf5_file(stream: BinaryIO) -> Iterator[h5py.File]:
    """Create an HDF5 file in `stream`. A full disk raises an ordinary OSError, and HDF5 takes no lock."""
    try:
        # A chunk cache that cannot be flushed would crash the process at exit.
        with h5py.File(stream, "w", rdcc_nbytes=0) as file:
            yield file
    except SystemError as error:
        # HDF5 keeps calling a stream whose write has failed, and Python wraps the error once for each call.
        cause = error.__cause__
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, OSError):
            raise cause from None
        raise


def map_datasets[T](group: h5py.Group, function: Callable[[h5py.Dataset], T]) -> dict[str, T]:
    """Return `function(dataset)` for each dataset in `group` and its subgroups, by relative path."""
    results = {}

    def visit_member(name: str, member: h5py.HLObject) -> None:
        if isinstance(member, h5py.Dataset):
            results[name] = function(member)

    group.visititems(visit_member)
    return results
