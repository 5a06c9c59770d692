"""An embedding that carries the key of the model that extracted it."""

from typing import Any

import numpy as np

from spkid.arrays import Array


class TaggedEmbedding(np.ndarray):
    """An array with a `model_key`. Views and copies have it too, and the results of arithmetic do not."""

    model_key: str | None

    def __array_finalize__(self, source: Array | None) -> None:
        self.model_key = get_model_key(source)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


def tag_embedding(embedding: Array, model_key: str | None) -> Array:
    """Return a view of `embedding` that has `model_key`, or `embedding` itself if that is None."""
    if model_key is None:
        return embedding
    tagged_embedding = embedding.view(TaggedEmbedding)
    tagged_embedding.model_key = model_key
    return tagged_embedding


def get_model_key(embedding: object) -> str | None:
    """Return the key of the model that extracted `embedding`, or None if it is unknown."""
    return embedding.model_key if isinstance(embedding, TaggedEmbedding) else None
