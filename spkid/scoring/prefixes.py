"""Name prefixes, which let one mapping hold the arrays of several models."""

from spkid.arrays import Arrays, Batch


def add_prefix(prefix: str, arrays: Batch) -> Arrays:
    """Return `arrays` with `prefix` before each name."""
    return {prefix + name: array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Batch) -> Arrays:
    """Return the arrays whose names start with `prefix`, without it. No other array is read."""
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
