"""Archives that are an index over shards."""

import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.arrays import make_text_column, ragged, select_rows
from spkid.errors import SpkidError
from spkid.formats import archive as archive_module
from spkid.formats import archive_index
from spkid.formats.archive import FORMAT_VERSION, INDEX_FORMAT_VERSION, Archive, create_archive
from spkid.formats.archive_index import copy_archive, join_shards, read_shard_summary

ROW_COUNT = 12


def make_columns():
    rng = np.random.default_rng(0)
    return {
        "name": make_text_column(f"عمر{row}" for row in range(ROW_COUNT)),
        "frames": ragged(rng.integers(1, 99, (row % 4, 3)).astype(np.float16) for row in range(ROW_COUNT)),
        "symbols": ragged(np.arange(row % 3) for row in range(ROW_COUNT)),
        "sums": rng.random((ROW_COUNT, 100, 90)),
    }


def write_index(directory, boundaries=(4, 8), columns=None):
    """Write `columns` as one shard for each interval between `boundaries`, and return the index path."""
    shard_paths = []
    for start, stop in zip([0, *boundaries], [*boundaries, ROW_COUNT]):
        shard_paths.append(directory / f"{len(shard_paths) + 1}.h5")
        with create_archive(shard_paths[-1], {}) as writer:
            for row in range(start, stop, 2):
                writer.append_rows(select_rows(columns or make_columns(), slice(row, min(row + 2, stop))))
    with create_archive(directory / "a.h5", {"kind": "test"}) as writer:
        join_shards(writer, list(map(read_shard_summary, shard_paths)), directory / "a.shards")
    return directory / "a.h5"


def assert_has_columns(archive, rows=None):
    rows = np.arange(ROW_COUNT) if rows is None else rows
    assert sorted(archive) == sorted(make_columns())
    for name, column in make_columns().items():
        assert archive.count_rows(name) == ROW_COUNT
        for actual, expected in zip(archive.read_rows(name, rows), column[rows], strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.fixture(scope="module", autouse=True)
def _index_small_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive_index, "MAX_COPIED_BYTES", 0)
        yield


@given(st.lists(st.integers(0, ROW_COUNT), max_size=4), st.lists(st.integers(0, ROW_COUNT - 1)))
def test_join_shards_round_trip(tmp_path_factory, boundaries, rows):
    path = write_index(tmp_path_factory.mktemp("index"), sorted(boundaries))
    archive = pickle.loads(pickle.dumps(Archive(path)))
    assert archive.shard_paths
    assert_has_columns(archive, np.array(rows, np.int64))
    assert_has_columns(archive)
    np.testing.assert_array_equal(archive["sums"], make_columns()["sums"])


def test_join_shards_small_shards_give_single_file(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_index, "MAX_COPIED_BYTES", 1 << 24)
    path = write_index(tmp_path)
    assert not (tmp_path / "a.shards").exists()
    assert_has_columns(Archive(path))


def test_join_shards_promotes_mixed_precision(tmp_path):
    frames = ragged(np.full((1, 2), 1e6 if row == 5 else row, np.float32) for row in range(ROW_COUNT))
    stored_frames = ragged(row if row.max() > 100 else row.astype(np.float16) for row in frames)
    path = write_index(tmp_path, columns={"frames": stored_frames})
    np.testing.assert_array_equal(np.concatenate(Archive(path)["frames"]), np.concatenate(frames))
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["frames"], np.concatenate(frames))


def test_h5py_reads_moved_index_through_link(tmp_path):
    (tmp_path / "old/store").mkdir(parents=True)
    write_index(tmp_path / "old/store")
    (tmp_path / "old/link.h5").symlink_to("store/a.h5")
    link = (tmp_path / "old").rename(tmp_path / "new") / "link.h5"
    assert_has_columns(Archive(link))
    with h5py.File(link) as file:
        start, end = file["frames_offsets"][7:9]
        np.testing.assert_array_equal(file["frames"][start:end], make_columns()["frames"][7])
        np.testing.assert_array_equal(file["sums"], make_columns()["sums"])
        assert file["name"].asstr()[7] == "عمر7"
        assert file.attrs["format_version"] == INDEX_FORMAT_VERSION


@pytest.mark.parametrize(("remove", "name"), [(os.remove, "a.shards/2.h5"), (shutil.rmtree, "a.shards")])
def test_read_missing_shard_raises(tmp_path, remove, name):
    path = write_index(tmp_path)
    remove(tmp_path / name)
    with pytest.raises(SpkidError, match=rf"a\.h5 is an index over 3 shards, and lacks .*{name}"):
        Archive(path)["name"]
    if h5py.version.hdf5_version_tuple >= (2, 0):
        with h5py.File(path) as file, pytest.raises(OSError):
            file["sums"][5]


@pytest.mark.parametrize("damage", ["bit", "truncation", "other rows"])
def test_read_damaged_shard_raises(tmp_path, damage):
    path = write_index(tmp_path, (3, 8))
    shard_path = tmp_path / "a.shards/2.h5"
    content = bytearray(shard_path.read_bytes())
    content[len(content) // 2] ^= 1
    replacements = {
        "bit": content,
        "truncation": shard_path.read_bytes()[:-100],
        "other rows": shard_path.with_name("1.h5").read_bytes(),
    }
    shard_path.write_bytes(replacements[damage])
    with pytest.raises(SpkidError, match=r"a\.h5 is cut short, damaged"):
        Archive(path)["sums"]


def test_read_replaced_shard_raises(tmp_path):
    archive = Archive(write_index(tmp_path, (3, 8)))
    assert_has_columns(archive)
    shutil.copy(tmp_path / "a.shards/2.h5", tmp_path / "a.shards/1.h5")
    with pytest.raises(SpkidError, match="changed during the run"):
        archive["sums"]


def test_read_rows_leaves_no_shard_open(tmp_path):
    archive = Archive(write_index(tmp_path, range(1, ROW_COUNT)))
    assert archive.origin == {"kind": "test"}
    descriptor_count = len(os.listdir("/dev/fd"))
    assert_has_columns(archive)
    assert len(os.listdir("/dev/fd")) <= descriptor_count


def test_copy_archive_writes_single_file(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "MAX_COPY_BLOCK_BYTES", 40)
    copy_path = tmp_path / "other/copy.h5"
    copy_archive(write_index(tmp_path), copy_path)
    shutil.rmtree(tmp_path / "a.shards")
    assert_has_columns(Archive(copy_path))
    assert Archive(copy_path).origin == {"kind": "test"}
    with h5py.File(copy_path) as file:
        assert file.attrs["format_version"] == FORMAT_VERSION
        assert file["frames"].dtype == np.float16


def test_process_exits_cleanly_with_open_index(tmp_path):
    script = """
import ctypes, pathlib, sys
from spkid.formats.archive import Archive
archive = Archive(pathlib.Path(sys.argv[1]))
archive["sums"]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(archive))  # As in a reference cycle that is never collected.
"""
    assert subprocess.run([sys.executable, "-c", script, write_index(tmp_path)], check=False).returncode == 0
