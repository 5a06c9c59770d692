"""Files of embeddings."""

import os
import signal
import stat
import subprocess
import sys

import h5py
import numpy as np
import pytest

from spkid import SpkidError, read_vectors, write_vectors
from spkid.formats.tagged_embedding import get_model_key, tag_embedding

VECTORS = {"alice": np.float32([1, 2, 3]), "bob": np.float32([4, 5, 6])}
EXTENSIONS = ["npz", "ark", "h5"]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_write_vectors_owner_only(tmp_path, extension):
    previous_umask = os.umask(0)
    try:
        write_vectors(tmp_path / f"v.{extension}", VECTORS)
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("extension", ["npz", "h5"])
@pytest.mark.parametrize(("keys", "expected"), [("aa", "a"), ("ab", None), (["a", None], None)])
def test_write_vectors_records_common_model_key(tmp_path, extension, keys, expected):
    path = tmp_path / f"v.{extension}"
    write_vectors(path, zip(VECTORS, map(tag_embedding, VECTORS.values(), keys)))
    actual = read_vectors(path)
    np.testing.assert_equal(actual, VECTORS)
    assert set(map(get_model_key, actual.values())) == {expected}


def test_tagged_embedding_arithmetic_returns_plain_types():
    embedding = tag_embedding(VECTORS["alice"], "a")
    assert get_model_key(embedding.astype(float)) == "a"
    assert type(embedding / 2) is np.ndarray
    assert {type(embedding @ embedding), type(embedding.sum()), type(embedding.mean())} == {np.float32}


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_killed_writer_leaves_no_file(tmp_path, extension):
    program = f"""
import os, signal
from spkid.formats.embeddings import write_vectors

def generate_vectors():
    yield "a", [1.0, 2.0]
    os.kill(os.getpid(), signal.SIGKILL)

write_vectors({str(tmp_path / f"v.{extension}")!r}, generate_vectors())
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_writer_removes_stale_partial_file(tmp_path):
    (tmp_path / ".v.h5.0123abcd.partial").touch()
    write_vectors(tmp_path / "v.h5", VECTORS)
    assert list(tmp_path.iterdir()) == [tmp_path / "v.h5"]


def test_read_vectors_rejects_corrupt_hdf5_name(tmp_path):
    path = tmp_path / "v.h5"
    write_vectors(path, VECTORS)
    with h5py.File(path) as file:
        assert file["utterance"].asstr()[:].tolist() == list(VECTORS)
    path.write_bytes(path.read_bytes().replace(b"alice", b"alica"))
    with pytest.raises(SpkidError, match="checksums"):
        read_vectors(path)


def test_read_vectors_hdf5_without_checksums(tmp_path):
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file["utterance"] = list(VECTORS)
        file["vectors"] = list(VECTORS.values())
    np.testing.assert_equal(read_vectors(tmp_path / "v.h5"), VECTORS)
