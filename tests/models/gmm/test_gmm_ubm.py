"""GMM-UBM scoring of models whose weights and variances are adapted too."""

import numpy as np
import pytest
from scipy.special import logsumexp

from spkid.models.gmm import gmm_ubm
from spkid.models.gmm.mixture import Gmm
from tests.mixtures import compute_log_joint, make_random_gmm, sample_frames


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("variance_scale", [1, 1.3])
def test_compute_frame_llrs_in_blocks_matches_formula(is_full, variance_scale, monkeypatch):
    monkeypatch.setattr(gmm_ubm, "MAX_BLOCK_ELEMENTS", 1)
    ubm = make_random_gmm(full=is_full, spread=1)
    frames = sample_frames(ubm, gmm_ubm.MIN_BLOCK_FRAMES + 1)
    models = [ubm, Gmm(ubm.weights[::-1], ubm.means + 0.2, ubm.variances * variance_scale)]
    coefficients = np.stack([gmm.coefficients.T for gmm in models], axis=2)

    llrs = gmm_ubm.compute_frame_llrs(ubm, coefficients, frames, top_n=ubm.component_count)

    log_likelihoods = np.column_stack([logsumexp(compute_log_joint(gmm, frames), axis=1) for gmm in models])
    np.testing.assert_allclose(llrs, log_likelihoods - log_likelihoods[:, :1], atol=1e-3)
