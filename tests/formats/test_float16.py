"""Float16 conversion, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from spkid.formats import float16
from spkid.formats.archive import Archive, create_archive


@pytest.mark.parametrize(("scale", "stored"), [(0.01, "float16"), (1e5, "float32"), (1e-6, "float32")])
def test_compress_large_arrays_preserves_precision(tmp_path, scale, stored):
    large = scale * np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    with create_archive(tmp_path / "a.h5", {}) as archive:
        archive.write_arrays(float16.compress_large_arrays({"large": large, "small": large[:4]}))
    stored_archive = Archive(tmp_path / "a.h5")
    assert (
        stored_archive.describe_datasets()["large"][1],
        stored_archive.describe_datasets()["small"][1],
    ) == (
        stored,
        "float32",
    )
    for rows in (np.arange(1024), np.array([1, 5, 6])):
        assert stored_archive.read_rows("large", rows).dtype == stored_archive["large"].dtype == np.float32
        np.testing.assert_allclose(
            stored_archive.read_rows("large", rows), large[rows], rtol=1e-3, atol=1e-5 * scale
        )


def test_convert_to_float32_matches_numpy():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for subset in values, values[abs(values) < float16.MAX_MAGNITUDE]:
        assert float16.convert_to_float32(subset).tobytes() == subset.astype(np.float32).tobytes()


@given(arrays(np.float32, (3, 5), elements=st.floats(-5e4, 5e4, width=32)))
def test_rounding_error_matches_numpy(values):
    rounded = float16.round_to_float16_precision(values)
    stored = float16.convert_to_float16(values)
    assert stored.dtype == np.float16
    np.testing.assert_array_equal(stored.astype(np.float32), rounded)
    nearest = np.where(abs(values) < float16.MIN_NORMAL, 0, values.astype(np.float16))
    np.testing.assert_array_equal(abs(rounded - values), abs(nearest - values))


@pytest.mark.parametrize("scales", [(1, 1e6, 1), (1e6, 1, 1), (1, 1, 1e6)])
def test_append_rows_promotes_on_overflow(tmp_path, scales):
    blocks = [scale * np.random.default_rng(0).standard_normal((4, 3, 2), np.float32) for scale in scales]
    with create_archive(tmp_path / "a.h5", {}) as archive:
        for block in blocks:
            archive.append_rows({"sums": float16.convert_to_float16(block)})
    np.testing.assert_array_equal(
        Archive(tmp_path / "a.h5")["sums"], float16.round_to_float16_precision(np.concatenate(blocks))
    )
