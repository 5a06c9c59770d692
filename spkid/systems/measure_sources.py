"""The systems of a fusion that provide the quality measures `norm` and `cohort`."""

from collections.abc import Sequence

from spkid.core.method import Vector
from spkid.systems.system import System


def find_embedding_system(systems: Sequence[System]) -> int | None:
    """Return the index of the first system that extracts embeddings, if any does."""
    has_embeddings = [any(isinstance(step, Vector) for step in system.steps) for system in systems]
    return has_embeddings.index(True) if any(has_embeddings) else None


def find_cohort_system(systems: Sequence[System]) -> int | None:
    """Return the index of the first system that normalizes its scores, if any does."""
    return next((index for index, system in enumerate(systems) if system.norm.learns), None)
