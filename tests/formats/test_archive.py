"""HDF5 archives and atomic writes."""

import os
import pickle

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.arrays import make_text_column, ragged, select_rows
from spkid.errors import SpkidError
from spkid.formats.archive import FORMAT_VERSION, INDEX_FORMAT_VERSION, Archive, create_archive
from spkid.formats.atomic import remove_stale_partial_files, replace_atomically
from spkid.formats.checksums import PAGE_BYTES, ChecksummingWriter
from spkid.formats.digests import compute_checksum
from tests.limits import run_with_resource_limits

NAMES = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)


@given(st.lists(st.tuples(NAMES, st.integers(0, 5)), min_size=1, max_size=12), st.booleans(), st.data())
def test_archive_round_trip(tmp_path_factory, items, use_append, data):
    rng = np.random.default_rng(0)
    path = tmp_path_factory.getbasetemp() / "rows.h5"
    columns = {
        "name": make_text_column(name for name, _ in items),
        "frames": ragged(rng.random((length, 3), np.float32) for _, length in items),
        "vector": rng.random((len(items), 2, 2)),
    }
    with create_archive(path, {"kind": "test"}) as writer:
        for start in range(0, len(items), 3) if use_append else ():
            writer.append_rows(select_rows(columns, slice(start, start + 3)))
        if not use_append:
            writer.write_arrays(columns)
    archive = pickle.loads(pickle.dumps(Archive(path)))
    rows = np.array(data.draw(st.lists(st.integers(0, len(items) - 1))), np.int64)
    assert sorted(archive) == sorted(columns) and archive.origin == {"kind": "test"}
    for name, column in columns.items():
        assert [np.asarray(row).tolist() for row in archive.read_rows(name, rows)] == [
            np.asarray(row).tolist() for row in column[rows]
        ]
        assert len(archive[name]) == archive.count_rows(name) == len(items)


def test_h5py_reads_documented_layout(tmp_path):
    with create_archive(tmp_path / "a.h5", {}) as writer:
        writer.append_rows(
            {
                "utterance": make_text_column(["007", "عمر"]),
                "frames": ragged([np.zeros((2, 3)), np.ones((4, 3))]),
            }
        )
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["utterance"].asstr()[:].tolist() == ["007", "عمر"]
        assert file["frames_offsets"][:].tolist() == [0, 2, 6] and file["frames"].shape == (6, 3)
        assert file.attrs["format_version"] == FORMAT_VERSION


def test_failed_write_preserves_old_archive(tmp_path):
    with create_archive(tmp_path / "a.h5", {}) as writer:
        writer.write_arrays({"x": np.arange(3)})
    with pytest.raises(KeyboardInterrupt), create_archive(tmp_path / "a.h5", {}) as writer:
        writer.write_arrays({"x": np.arange(5)})
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
    assert Archive(tmp_path / "a.h5")["x"].tolist() == [0, 1, 2]


def test_truncated_foreign_and_newer_archive_errors(tmp_path):
    path = tmp_path / "a.h5"
    with create_archive(path, {}) as writer:
        writer.write_arrays({"x": np.arange(9999)})
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-100])
    h5py.File(tmp_path / "foreign.h5", "w").close()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = INDEX_FORMAT_VERSION + 1
    for name, message in {
        "cut": "cut short",
        "foreign": "not a spkid archive",
        "a": "newer spkid",
        "no": "not exist",
    }.items():
        with pytest.raises(SpkidError, match=rf"{name}\.h5 .*{message}"):
            Archive(tmp_path / f"{name}.h5")["x"]


def test_read_rows_bounded_memory(tmp_path):
    with create_archive(tmp_path / "a.h5", {}) as writer:
        writer.write_arrays(
            {
                "utterance": make_text_column(map(str, range(10**6))),
                "frames_offsets": np.arange(10**6 + 1) * 2,
            }
        )
        writer.write_arrays({"frames": np.arange(4 * 10**6, dtype=np.float32).reshape(-1, 2)})
    code = f"""
        import pathlib, tracemalloc, numpy
        from spkid.formats.archive import Archive
        tracemalloc.start()
        archive, row = Archive(pathlib.Path({str(tmp_path / "a.h5")!r})), numpy.array([765432])
        print(archive.read_rows("utterance", row)[0], archive.read_rows("frames", row)[0][0, 0])
        print(tracemalloc.get_traced_memory()[1] < 1e6)
    """
    name, value, is_small = run_with_resource_limits(code).split()
    assert (name, float(value), is_small) == ("765432", 3061728, "True")


@pytest.mark.parametrize("damage", ["bit", "zeros"])
def test_damage_detected_or_harmless(tmp_path, damage):
    path = tmp_path / "a.h5"
    rng = np.random.default_rng(0)
    columns = {
        "name": make_text_column(map(str, range(300))),
        "big": rng.random((300, 99)),
        "small": np.ones(3),
    }
    with create_archive(path, {"kind": "test"}) as writer:
        writer.append_rows({"name": columns["name"], "big": columns["big"]})
        writer.write_arrays({"small": columns["small"]})
    intact_content = path.read_bytes()
    error_count = 0
    for offset in [*range(0, 64, 7), *range(64, len(intact_content), 2111), len(intact_content) - 1]:
        content = bytearray(intact_content)
        end = min(offset + 4096, len(intact_content)) if damage == "zeros" else offset + 1
        content[offset:end] = bytes(end - offset) if damage == "zeros" else [content[offset] ^ 16]
        path.write_bytes(content)
        try:
            archive = Archive(path)
            assert archive.origin == {"kind": "test"}
            assert {name: archive[name].tolist() for name in archive} == {
                name: column.tolist() for name, column in columns.items()
            }
        except SpkidError as error:
            error_count += "a.h5" in str(error)
    assert error_count > 100


OFFSETS = st.builds(
    lambda page, shift: max(page * PAGE_BYTES + shift, 0), st.integers(0, 3), st.integers(-2, 2)
)


@given(st.lists(st.tuples(st.none() | OFFSETS, OFFSETS), max_size=8))
def test_checksumming_writer_checksums_match_content(tmp_path_factory, writes):
    path = tmp_path_factory.getbasetemp() / "pages"
    path.write_bytes(b"")
    rng = np.random.default_rng(0)
    with ChecksummingWriter(path) as writer:
        for offset, byte_count in writes:
            writer.seek(writer.tell() if offset is None else offset)
            writer.write(rng.bytes(byte_count))
    content = path.read_bytes()
    for page, checksum in writer.page_checksums.items():
        assert checksum == compute_checksum(content[page * PAGE_BYTES : (page + 1) * PAGE_BYTES])


def test_create_archive_reads_back_only_metadata_pages(tmp_path, monkeypatch):
    read_sizes = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: read_sizes.append(arguments[1]) or pread(*arguments))
    block = np.random.default_rng(0).random((7001, 13))
    with create_archive(tmp_path / "a.h5", {}) as writer:
        for _ in range(20):
            writer.append_rows({"x": block})
    assert 0 < sum(read_sizes) <= 4 * PAGE_BYTES
    np.testing.assert_array_equal(Archive(tmp_path / "a.h5")["x"], np.tile(block, (20, 1)))


def test_remove_stale_partial_files_spares_active_writer(tmp_path):
    (tmp_path / ".a.h5.0123abcd.partial").touch()
    with replace_atomically(tmp_path / "a.h5") as active_partial_path:
        remove_stale_partial_files(tmp_path / "a.h5")
        assert list(tmp_path.iterdir()) == [active_partial_path]
