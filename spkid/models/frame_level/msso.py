"""Second-order statistical measures between Gaussians (Bimbot, Magrin-Chagnolleau and Mathan, 1995).

With X a model's covariance and Y a test's, each measure is a function of the arithmetic, geometric and
harmonic means of the eigenvalues of Y X⁻¹, which need only traces and determinants.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section, doc
from spkid.models.gmm.em import compute_variance_floor

SecondOrderMeasure = Literal["sphericity", "symmetric-sphericity", "likelihood", "divergence"]
MAX_BACKGROUND_FRAMES = 50_000


class FullGaussian(NamedTuple):
    """A full-covariance Gaussian, or a stack of them along a leading axis."""

    mean: Array
    """[..., D]"""
    covariance: Array
    """[..., D, D]"""


def estimate_gaussian(frames: Array, prior_covariance: Array, relevance: float) -> FullGaussian:
    """Fit a Gaussian to `frames` [T, D], with `relevance` pseudo-counts of `prior_covariance` [D, D]."""
    mean = frames.mean(0, dtype=np.float64)
    centered = frames - mean
    covariance = (centered.T @ centered + relevance * prior_covariance) / (len(frames) + relevance)
    return FullGaussian(mean, covariance)


def stack_gaussians(gaussians: Sequence[FullGaussian]) -> FullGaussian:
    """Stack single Gaussians along a new leading axis."""
    means, covariances = zip(*gaussians)
    return FullGaussian(np.stack(means), np.stack(covariances))


def _compute_arithmetic_means(samples: FullGaussian, references: FullGaussian, use_means: bool) -> Array:
    """Return tr(Y X⁻¹) / D [samples, references]. With `use_means`, Y is about the reference's mean."""
    precisions = np.linalg.inv(references.covariance)
    moments = samples.covariance
    mean_terms: Array | float = 0.0
    if use_means:
        moments = moments + samples.mean[:, :, None] * samples.mean[:, None]
        weighted_means = np.einsum("rde,re->rd", precisions, references.mean)
        mean_terms = (weighted_means * references.mean).sum(1) - 2 * samples.mean @ weighted_means.T
    traces = moments.reshape(len(moments), -1) @ precisions.reshape(len(precisions), -1).T
    return (traces + mean_terms) / moments.shape[1]


def compute_dissimilarities(
    tests: FullGaussian, models: FullGaussian, measure: SecondOrderMeasure, use_means: bool
) -> Array:
    """Return `measure` [tests, models] between two stacks of Gaussians. It is 0 between equal ones.

    `use_means` includes the difference between the means.
    """
    arithmetic = _compute_arithmetic_means(tests, models, use_means)
    if measure in ("symmetric-sphericity", "divergence"):
        inverse_harmonic = _compute_arithmetic_means(models, tests, use_means).T
        if measure == "divergence":
            return (arithmetic + inverse_harmonic) / 2 - 1
        return np.log(arithmetic * inverse_harmonic)
    test_log_determinants = np.linalg.slogdet(tests.covariance).logabsdet
    model_log_determinants = np.linalg.slogdet(models.covariance).logabsdet
    log_geometric = (test_log_determinants[:, None] - model_log_determinants) / tests.mean.shape[1]
    if measure == "sphericity":
        return np.log(arithmetic) - log_geometric
    return arithmetic - 1 - log_geometric


class MssoSettings(Section, frozen=True):
    """Second-order measures: a test's dissimilarity to the background's Gaussian, minus that to a model's."""

    measure: Annotated[
        SecondOrderMeasure,
        doc("Arithmetic-geometric or arithmetic-harmonic sphericity, or one-way or symmetric divergence."),
    ] = "sphericity"
    means: Annotated[bool, doc("Include the difference of the means, beside the covariances.")] = True
    relevance: Annotated[
        float, doc("Relevance factor: pseudo-counts of the background's covariance in each Gaussian.", gt=0)
    ] = 50.0


class SecondOrderScorer(Scorer[MssoSettings]):
    """Models the background, each speaker and each test by one full-covariance Gaussian."""

    name = "msso"
    Settings = MssoSettings
    learns = "gaussian"

    def train(self, data: Data) -> Arrays:
        frames = sample_frames(data, MAX_BACKGROUND_FRAMES, self.seed)
        prior_covariance = np.diag(compute_variance_floor(frames, ratio=1))
        return estimate_gaussian(frames, prior_covariance, relevance=1)._asdict()

    def _adapt_gaussian(self, frames: Array) -> FullGaussian:
        return estimate_gaussian(frames, self.params["covariance"], self.settings.relevance)

    def enrol_one(self, utterances: Batch) -> Arrays:
        return self._adapt_gaussian(np.concatenate(utterances["frames"]))._asdict()

    def score(self, models: Batch, tests: Batch) -> Array:
        test_gaussians = stack_gaussians([self._adapt_gaussian(frames) for frames in tests["frames"]])
        # The background is reference 0.
        references = FullGaussian(
            np.concatenate([self.params["mean"][None], models["mean"]]),
            np.concatenate([self.params["covariance"][None], models["covariance"]]),
        )
        settings = self.settings
        dissimilarities = compute_dissimilarities(
            test_gaussians, references, settings.measure, settings.means
        )
        return dissimilarities[:, :1] - dissimilarities[:, 1:]
