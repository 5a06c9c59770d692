"""Files of named embeddings, in the formats of other toolkits: NumPy, HDF5 and Kaldi."""

import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from spkid.arrays import Array, Arrays
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.atomic import open_private_output
from spkid.formats.checksums import ChecksummedFile, append_checksums
from spkid.formats.hdf5 import create_hdf5_file, map_datasets
from spkid.formats.kaldi import ark
from spkid.formats.names import normalize_unicode
from spkid.formats.tagged_embedding import get_model_key, tag_embedding
from spkid.formats.text import read_text

MAX_NAME_LIST_BYTES = 1 << 30
HDF5_CHUNK_VALUES = 1 << 14
MODEL_KEY_ATTRIBUTE = "spkid_model"
MODEL_KEY_COMMENT_PREFIX = f"{MODEL_KEY_ATTRIBUTE}="
"""An HDF5 file has the model's key in an attribute, and an .npz in the ZIP file's comment."""

NamedEmbeddings = Iterable[tuple[str, Array]]


def read_vectors(path: str | os.PathLike[str]) -> Arrays:
    """Read float32 embeddings of one dimension, by name.

    An .npz or HDF5 file holds either an array for each name, or one list of names and one matrix. The rows of
    an .npy matrix are named by the lines of the .txt file beside it. Any other file is a Kaldi ark or scp.
    If the file records the model that extracted them, they are tagged with its key.
    """
    path = os.fspath(path)
    try:
        arrays, model_key = _read_named_arrays(path)
        embeddings = {
            normalize_unicode(name): np.asarray(values, np.float32).squeeze()
            for name, values in arrays.items()
        }
    except (ValueError, OSError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
        raise SpkidError(f"Cannot read embeddings from {path}: {error}") from None
    if not embeddings:
        raise SpkidError(f"{path} holds no embeddings.")
    ((expected_shape, _),) = Counter(embedding.shape for embedding in embeddings.values()).most_common(1)
    invalid_names = [
        name
        for name, embedding in embeddings.items()
        if embedding.shape != expected_shape or embedding.ndim != 1 or not np.isfinite(embedding).all()
    ]
    raise_if_errors(
        f"In {path}, these are not finite embeddings of the same dimension as the others:", invalid_names
    )
    return {name: tag_embedding(embedding, model_key) for name, embedding in embeddings.items()}


def read_embedding_files(paths: Sequence[str]) -> Arrays:
    """Return the embeddings of all `paths`, as `read_vectors` does. A repeated name needs equal values."""
    embeddings = read_vectors(paths[0])
    expected_dimension = len(next(iter(embeddings.values())))
    for path in paths[1:]:
        added_embeddings = read_vectors(path)
        dimension = len(next(iter(added_embeddings.values())))
        if dimension != expected_dimension:
            raise SpkidError(
                f"Expected embedding dimension {expected_dimension}, as in {paths[0]}, "
                f"got {dimension} in {path}."
            )
        raise_if_errors(
            f"These keys of {path} have another embedding in an earlier file:",
            [
                name
                for name, embedding in added_embeddings.items()
                if name in embeddings and not np.array_equal(embedding, embeddings[name])
            ],
        )
        embeddings |= added_embeddings
    return embeddings


def write_vectors(path: str | os.PathLike[str], vectors: Mapping[str, Array] | NamedEmbeddings) -> None:
    """Write embeddings one at a time, in the format that the extension of `path` names.

    `vectors` is a mapping or an iterable of (name, embedding). Only the file's owner can read the result.
    If all are tagged with one model's key, an .npz or HDF5 file records it.
    """
    output_path = list_embedding_output_files(Path(path))[0]
    write_file = EMBEDDING_WRITERS[output_path.suffix]
    named_embeddings = vectors.items() if isinstance(vectors, Mapping) else vectors
    write_file(output_path, _EmbeddingStream(named_embeddings))


class _EmbeddingStream:
    """Yields `named_embeddings` as float32, and collects their models' keys."""

    def __init__(self, named_embeddings: NamedEmbeddings) -> None:
        self._named_embeddings = named_embeddings
        self._model_keys: set[str | None] = set()

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        for name, embedding in self._named_embeddings:
            self._model_keys.add(get_model_key(embedding))
            yield name, _convert_to_float32(name, embedding)

    @property
    def model_key(self) -> str | None:
        """The key that all the embeddings so far have, if there is one."""
        return next(iter(self._model_keys)) if len(self._model_keys) == 1 else None


def _convert_to_float32(name: str, embedding: Array) -> Array:
    """Return `embedding` as float32, or raise if its magnitude would overflow or underflow."""
    peak = float(np.abs(embedding).max(initial=0))
    limits = np.finfo(np.float32)
    if 0 < peak < float(limits.smallest_normal) or float(limits.max) < peak < np.inf:
        raise SpkidError(
            f"The embedding {name!r} has magnitude {peak:g}, outside float32's range. Rescale it."
        )
    return np.asarray(embedding, np.float32)


def list_embedding_input_files(path: str) -> list[str]:
    """Return every file that `read_vectors(path)` reads. `path`, and the .txt of an .npy, must exist."""
    stem, extension = os.path.splitext(path)
    files = [path, f"{stem}.txt"] if extension.lower() == ".npy" else [path]
    raise_if_errors(
        "The embeddings cannot be read without:", [file for file in files if not os.path.isfile(file)]
    )
    if extension.lower() == ".scp":
        files += ark.list_ark_files(path)
    return files


def list_embedding_output_files(path: Path) -> list[Path]:
    """Return every file that `write_vectors(path, ...)` writes: `path` and, for an ark, its scp."""
    if path.suffix not in EMBEDDING_WRITERS:
        raise SpkidError(f"{path}: a file of embeddings ends in one of {', '.join(EMBEDDING_WRITERS)}.")
    return [path, path.with_suffix(".scp")] if path.suffix == ".ark" else [path]


def _read_named_arrays(path: str) -> tuple[Arrays, str | None]:
    """Return the arrays by name, and the model's key if the file has one."""
    extension = os.path.splitext(path)[1].lower()
    if extension == ".npy":
        lines = read_text(list_embedding_input_files(path)[1], MAX_NAME_LIST_BYTES).strip().splitlines()
        names = np.array([line.strip() for line in lines])
        return _key_by_name({"names": names, "vectors": np.load(path)}), None
    if extension == ".npz":
        with np.load(path) as npz_file:
            _, _, model_key = npz_file.zip.comment.decode("latin-1").partition(MODEL_KEY_COMMENT_PREFIX)
            return _key_by_name(dict(npz_file)), model_key or None
    if extension in (".h5", ".hdf5"):
        with ChecksummedFile(Path(path)) as stream, h5py.File(stream, "r") as file:
            arrays = map_datasets(file, lambda dataset: dataset[()])
            return _key_by_name(arrays), file.attrs.get(MODEL_KEY_ATTRIBUTE)
    return ark.read_vectors(path), None


def _key_by_name(arrays: Mapping[str, Any]) -> Arrays:
    """Pair a list of names in `arrays` with the rows of their matrix. Without one, return `arrays`."""
    text_keys = [key for key, array in arrays.items() if np.asarray(array).dtype.kind in "USO"]
    if not text_keys:
        return dict(arrays)
    if "utterance" in text_keys:
        text_keys = ["utterance"]
    matrices = [array for array in arrays.values() if np.ndim(array) == 2]
    if len(text_keys) != 1 or len(matrices) != 1 or len(matrices[0]) != len(arrays[text_keys[0]]):
        raise ValueError("it needs one list of names, and one matrix with a row for each")
    names = [name.decode() if isinstance(name, bytes) else name for name in arrays[text_keys[0]].tolist()]
    if len(set(names)) < len(names):
        ((duplicate, _),) = Counter(names).most_common(1)
        raise ValueError(f"it names {duplicate!r} twice")
    return dict(zip(names, matrices[0]))


def _write_npz(path: Path, embeddings: _EmbeddingStream) -> None:
    with open_private_output(path) as stream, zipfile.ZipFile(stream, "w") as zip_file:
        for name, embedding in embeddings:
            with zip_file.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, embedding)
        if embeddings.model_key:
            zip_file.comment = (MODEL_KEY_COMMENT_PREFIX + embeddings.model_key).encode()


def _write_ark(path: Path, embeddings: NamedEmbeddings) -> None:
    ark.write_ark(path.with_suffix(""), embeddings, private=True)


def _write_hdf5(path: Path, embeddings: _EmbeddingStream) -> None:
    with open_private_output(path) as stream:
        with create_hdf5_file(stream) as file:
            names = _write_embedding_matrix(file, embeddings)
            file["utterance"] = np.array(names, h5py.string_dtype())
            if embeddings.model_key:
                file.attrs[MODEL_KEY_ATTRIBUTE] = embeddings.model_key
        append_checksums(stream)


def _write_embedding_matrix(file: h5py.File, embeddings: NamedEmbeddings) -> list[str]:
    """Write the dataset `vectors` chunk by chunk, and return the name of each row."""
    remaining = iter(embeddings)
    first = next(remaining, None)
    if first is None:
        return []
    dimension = len(first[1])
    chunk_rows = -(-HDF5_CHUNK_VALUES // dimension)
    matrix = file.create_dataset(
        "vectors",
        (0, dimension),
        np.float32,
        maxshape=(None, dimension),
        chunks=(chunk_rows, dimension),
        fletcher32=True,
    )
    names: list[str] = []
    for chunk in batched(chain([first], remaining), chunk_rows, strict=False):
        names += [name for name, _ in chunk]
        matrix.resize(len(names), 0)
        matrix[-len(chunk) :] = [embedding for _, embedding in chunk]
    return names


EMBEDDING_WRITERS: dict[str, Callable[[Path, _EmbeddingStream], None]] = {
    ".npz": _write_npz,
    ".ark": _write_ark,
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
}
