"""Adaptation of the UBM to an utterance or a speaker, and its default, MAP (Reynolds et al., 2000).

Baum-Welch statistics may have leading axes, for utterances or speakers: `counts` [..., C] and
`sums` [..., C, D]. `relevance` is the relevance factor, in frames.
"""

from typing import Annotated, Any, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.method import Method, MethodClasses, Step
from spkid.core.registry import get_method_class
from spkid.core.settings import Section, doc
from spkid.models.gmm.em import compute_outer_squares
from spkid.models.gmm.mixture import Gmm
from spkid.models.gmm.ubm import Ubm

PRIOR_VARIANCE_FLOOR_RATIO = 0.01
"""The minimum of an adapted variance, as a fraction of the prior's."""


def map_adapt_means(prior_means: Array, counts: Array, sums: Array, relevance: float) -> Array:
    """Return the MAP estimate [..., C, D] of the means, in the dtype of `sums`."""
    means = sums + (relevance * prior_means).astype(sums.dtype)
    means /= (counts + relevance)[..., None]
    return means


def map_adapt_weights(prior_weights: Array, counts: Array, relevance: float) -> Array:
    """Return the MAP estimate [..., C] of the mixture weights."""
    adaptation_coefficients = counts / (counts + relevance)
    data_term = adaptation_coefficients * counts / counts.sum(-1, keepdims=True)
    weights = data_term + (1 - adaptation_coefficients) * prior_weights
    return weights / weights.sum(-1, keepdims=True)


def map_adapt_variances(prior: Gmm, counts: Array, sums: Array, squares: Array, relevance: float) -> Array:
    """Return the MAP estimate of the variances about the adapted means, in the shape of `squares`."""
    is_full = prior.has_full_covariance
    means = map_adapt_means(prior.means, counts, sums.astype(np.float64), relevance)
    total_counts = (counts + relevance).reshape(counts.shape + (1,) * (prior.variances.ndim - 1))
    prior_moments = prior.variances + compute_outer_squares(prior.means, is_full)
    second_moments = (squares + relevance * prior_moments) / total_counts
    variances = second_moments - compute_outer_squares(means, is_full)
    floor = PRIOR_VARIANCE_FLOOR_RATIO * prior.variances
    return variances + floor if is_full else np.maximum(variances, floor)


class AdaptSettings(Section, frozen=True):
    """Adaptation of the UBM to an utterance or a speaker."""

    method: Annotated[str, doc("Adaptation method for the means.")] = "map"
    relevance: Annotated[
        float, doc("MAP relevance factor: the frame count that moves a component half way.", gt=0)
    ] = 4.0
    weights: Annotated[bool, doc("Also adapt the mixture weights, by MAP.")] = False
    variances: Annotated[bool, doc("Also adapt the variances, by MAP.")] = False
    per: Annotated[
        Literal["utterance", "speaker"], doc("Adapt to each enrollment utterance, or to all of them pooled.")
    ] = "utterance"

    def find_unused_keys(self) -> dict[str, str]:
        uses_map = self.method not in ("mllr", "mled") or self.weights or self.variances
        return self._mark_unused_if(not uses_map, f"{self.method} has no step of MAP", "relevance")


class MeanAdaptation(Method[Any]):
    """Base class of the methods that adapt the UBM's means: the choices of `adapt.method`."""

    uses: MethodClasses = (Ubm,)

    @property
    def reads(self) -> tuple[str, ...]:
        return ("counts", "sums")

    def adapt_means(self, statistics: Batch) -> Array:
        """Return the adapted means [rows, C, D] for a batch of Baum-Welch statistics."""
        raise NotImplementedError


class MapAdaptation(MeanAdaptation):
    """Relevance MAP, with the UBM's means as the prior."""

    name = "map"
    is_cheap = True

    def adapt_means(self, statistics: Batch) -> Array:
        relevance = self.config[AdaptSettings].relevance
        return map_adapt_means(self.part(Ubm).gmm.means, statistics["counts"], statistics["sums"], relevance)


class AdaptationStep(Step[AdaptSettings]):
    """Writes each row's adapted `means` and, if the settings ask for them, `weights` and `variances`."""

    name = "adapt"
    archive_name = "adapted"
    Settings = AdaptSettings

    @property
    def reads(self) -> tuple[str, ...]:
        columns = self._mean_adaptation.reads
        return (*columns, "squares") if self.settings.variances else columns

    @property
    def writes(self) -> tuple[str, ...]:
        return ("means", *(name for name in ("weights", "variances") if getattr(self.settings, name)))

    @property
    def uses(self) -> MethodClasses:
        return Ubm, get_method_class(MeanAdaptation, self.settings.method)

    @property
    def pools_enrollment(self) -> bool:
        return self.settings.per == "speaker"

    @property
    def is_cheap(self) -> bool:
        return self._mean_adaptation.is_cheap

    @property
    def _mean_adaptation(self) -> MeanAdaptation:
        return self.part(get_method_class(MeanAdaptation, self.settings.method))

    def get_cache_settings(self) -> dict[str, Any]:
        """Return the settings without `per`, which changes the input rows and not the computation."""
        return {key: value for key, value in super().get_cache_settings().items() if key != "per"}

    def apply(self, batch: Batch) -> Arrays:
        ubm = self.part(Ubm).gmm
        relevance = self.settings.relevance
        adapted = {"means": self._mean_adaptation.adapt_means(batch)}
        if self.settings.weights:
            adapted["weights"] = map_adapt_weights(ubm.weights, batch["counts"], relevance)
        if self.settings.variances:
            adapted["variances"] = map_adapt_variances(
                ubm, batch["counts"], batch["sums"], batch["squares"], relevance
            )
        return {name: array.astype(np.float32, copy=False) for name, array in adapted.items()}
