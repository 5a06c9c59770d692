"""Small mixtures and the textbook formulas for them."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from spkid.models.gmm.mixture import Gmm


def make_random_gmm(size=6, dims=4, full=False, seed=0, spread=3):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(size, dims, dims)) / 2
    variances = roots @ roots.mT + np.eye(dims) / 2 if full else rng.uniform(0.5, 2, (size, dims))
    return Gmm(rng.dirichlet(np.full(size, 9)), rng.normal(0, spread, (size, dims)), variances)


def get_full_covariances(gmm):
    return gmm.variances if gmm.has_full_covariance else [np.diag(diagonal) for diagonal in gmm.variances]


def sample_frames(gmm, count, seed=1):
    rng = np.random.default_rng(seed)
    parts = zip(gmm.means, get_full_covariances(gmm), rng.multinomial(count, gmm.weights))
    return rng.permutation(np.vstack([rng.multivariate_normal(*part) for part in parts])).astype(np.float32)


def compute_log_joint(gmm, frames):
    densities = [
        multivariate_normal(*pair).logpdf(frames) for pair in zip(gmm.means, get_full_covariances(gmm))
    ]
    return np.column_stack(densities) + np.log(gmm.weights)


def compute_posteriors(gmm, frames):
    joint = compute_log_joint(gmm, frames)
    return np.exp(joint - logsumexp(joint, axis=1, keepdims=True))


def simulate_statistics(space, rows, frames, seed=2):
    """Statistics of speakers drawn from a subspace, and their coordinates."""
    rng = np.random.default_rng(seed)
    coordinates = rng.normal(size=(rows, space.rank))
    counts = rng.uniform(0.5, 1.5, (rows, len(space.mean))) * frames
    noise = rng.normal(size=(rows, *space.mean.shape)) * np.sqrt(counts[..., None] * space.variances)
    sums = counts[..., None] * space.compute_means(coordinates) + noise
    return counts.astype(np.float32), sums.astype(np.float32), coordinates
