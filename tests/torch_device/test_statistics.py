"""The GMM statistics and the i-vector solver on PyTorch, against NumPy."""

import numpy as np
import pytest

from spkid import SpkidError
from spkid.device import download_array
from spkid.models.gmm import mixture
from spkid.models.gmm.mixture import Gmm
from spkid.models.gmm.symmetric import pack_symmetric, solve_packed
from spkid.models.subspace.ivector import run_e_step
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates
from spkid.parallel import sum_arrays

RNG = np.random.default_rng(0)
SUBSPACE = Subspace(RNG.normal(size=(8, 5)), RNG.normal(size=(6, 8, 5)), RNG.uniform(1, 2, (8, 5)))
COUNTS = RNG.uniform(0, 30, (11, 8)).astype(np.float32)
SUMS = RNG.normal(size=(11, 8, 5)).astype(np.float32) * COUNTS[..., None]


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (type(actual[name]), actual[name].dtype) == (np.ndarray, array.dtype)
        np.testing.assert_allclose(actual[name], array, atol=1e-4 * abs(array).max(), err_msg=name)


@pytest.mark.parametrize("is_full", [False, True])
def test_gmm_statistics_match_numpy(device, monkeypatch, is_full):
    monkeypatch.setattr(mixture, "CPU_CACHE_ELEMENTS", 1)  # The utterances then span several blocks.
    variances = SUBSPACE.variances[:, :, None] * np.eye(5) + 0.2 if is_full else SUBSPACE.variances
    gmm = Gmm(np.full(8, 1 / 8), SUBSPACE.mean, variances)
    utterances = [RNG.normal(size=(length, 5)).astype(np.float32) for length in (1, 700, 30, 200)]
    assert_same_arrays(
        gmm.accumulate_statistics(utterances[1], True, device), gmm.accumulate_statistics(utterances[1], True)
    )
    assert_same_arrays(
        gmm.accumulate_utterance_statistics(utterances, True, device),
        gmm.accumulate_utterance_statistics(utterances, True),
    )


@pytest.mark.parametrize("signs", [None, np.resize([1, -1], 11)])
def test_estimate_coordinates_matches_numpy(device, signs):
    arguments = SUBSPACE, COUNTS, SUMS, np.arange(6.0), signs
    np.testing.assert_allclose(
        estimate_coordinates(*arguments, device), estimate_coordinates(*arguments), atol=1e-4
    )


def test_ivector_accumulators_match_numpy(device):
    expected = run_e_step(SUBSPACE, COUNTS, SUMS, 3)._asdict()
    actual = run_e_step(SUBSPACE, COUNTS, SUMS, 3, device)._asdict()
    assert_same_arrays(sum_arrays([actual, expected, actual]), sum_arrays([expected] * 3))


def test_solve_packed_raises_ridge_only_where_needed(device):
    matrices = np.array([[[2, 1], [1, 2]], [[1, 1.001], [1.001, 1]]], np.float32)
    right_sides = np.ones((2, 2), np.float32)
    actual = solve_packed(device.upload_array(pack_symmetric(matrices)), 0, device.upload_array(right_sides))
    np.testing.assert_allclose(
        download_array(actual), solve_packed(pack_symmetric(matrices), 0, right_sides), 1e-4
    )
    with pytest.raises(np.linalg.LinAlgError):
        solve_packed(device.upload_array(-pack_symmetric(matrices)), 0, device.upload_array(right_sides))


def test_run_rejects_out_of_memory_at_batch_size_one(device, torch):
    batch_sizes = []

    def exhaust_memory():
        batch_sizes.append(device.batch_size)
        raise torch.OutOfMemoryError

    with pytest.raises(SpkidError, match="out of memory even at batch_size 1"):
        device.run_batches(exhaust_memory)
    assert batch_sizes == [4, 2, 1]
