"""Tables of arrays as MessagePack blobs, and their checksums."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, make_text_column, ragged


def _encode_array(array: Array) -> list[Any]:
    """Return `[kind, shape, content]`, where `kind` is `ragged`, `text` or a NumPy dtype string."""
    if array.dtype == object:
        return ["ragged", array.shape, list(map(_encode_array, array))]
    if array.dtype.kind == "T":
        return ["text", array.shape, array.ravel().tolist()]
    return [array.dtype.str, array.shape, array.tobytes()]


def _decode_array(encoded: list[Any]) -> Array:
    kind, shape, content = encoded
    if kind == "ragged":
        return ragged(map(_decode_array, content))
    values = make_text_column(content) if kind == "text" else np.frombuffer(content, kind)
    return values.reshape(shape)


def encode_tables(tables: Sequence[Arrays]) -> bytes:
    """Serialize `tables`, whose columns may be numeric, text or ragged."""
    encoded = [{name: _encode_array(column) for name, column in table.items()} for table in tables]
    return msgspec.msgpack.encode(encoded)


def decode_tables(blob: bytes) -> list[Arrays]:
    """Invert `encode_tables`."""
    encoded = msgspec.msgpack.decode(blob)
    return [{name: _decode_array(column) for name, column in table.items()} for table in encoded]
