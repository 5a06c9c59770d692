"""Unsupervised domain adaptation of embeddings and of PLDA, from the corpus role `adapt`.

The source domain is the background. All other utterances are in the target domain.
"""

from typing import Annotated, Any, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Method, Passes
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.models.linear_transforms import SpeakerStatistics, diagonalize_jointly, shrink_covariance
from spkid.scoring.accumulation import (
    MAX_ACCUMULATED_DIM,
    accumulate_mean,
    accumulate_speaker_statistics,
    read_embedding_dim,
)

SOURCE_ROLE = "background"
PUBLISHED_PLDA_SCALES = {"kaldi": (0.3, 0.7), "coral+": (0.8, 0.8)}
"""The within-speaker and between-speaker scales of `ivector-adapt-plda`, and of Lee et al. (2019)."""


class DomainSettings(Section, frozen=True):
    """Unsupervised domain adaptation to the utterances of the role `adapt`, for back ends on embeddings."""

    method: Annotated[
        Literal["none", "mean", "coral", "coral+", "kaldi"],
        doc(
            "Every method subtracts the in-domain mean. CORAL also gives the background the in-domain "
            "covariance. CORAL+ and Kaldi's method also adapt PLDA's covariances."
        ),
    ] = "none"
    background_mean: Annotated[
        bool, doc("Center the background on its own mean, not on the in-domain mean.")
    ] = True
    regularization: Annotated[
        float, doc("CORAL adds this multiple of the background's mean variance to both covariances.", ge=0)
    ] = 1.0
    within_scale: Annotated[
        float | None,
        doc("Weight of PLDA's within-speaker update; null for 0.3 with kaldi, 0.8 with coral+.", ge=0, le=1),
    ] = None
    between_scale: Annotated[
        float | None,
        doc("Weight of PLDA's between-speaker update; null for 0.7 with kaldi, 0.8 with coral+.", ge=0, le=1),
    ] = None

    @property
    def adapts_plda(self) -> bool:
        return self.method in PUBLISHED_PLDA_SCALES

    @property
    def plda_scales(self) -> tuple[float, float]:
        """The within-speaker and between-speaker scales. This requires `adapts_plda`."""
        within_scale, between_scale = PUBLISHED_PLDA_SCALES[self.method]
        return (
            within_scale if self.within_scale is None else self.within_scale,
            between_scale if self.between_scale is None else self.between_scale,
        )

    def find_unused_keys(self) -> dict[str, str]:
        reason = f"domain.method is {self.method}"
        return (
            self._mark_unused_if(self.method == "coral", reason, "background_mean")
            | self._mark_unused_if(self.method != "coral", reason, "regularization")
            | self._mark_unused_if(not self.adapts_plda, reason, "within_scale", "between_scale")
        )


def compute_matrix_power(covariance: Array, exponent: float) -> Array:
    """Return the symmetric power [D, D] of `covariance`, which a negative `exponent` needs invertible."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.maximum(eigenvalues, 0) ** exponent @ eigenvectors.T


def compute_coral_matrix(source: Array, target: Array, regularization: float = 0) -> Array:
    """Return CORAL's A = Cₛ^(−1/2) Cₜ^(1/2), which maps a centered source embedding x to `x @ A`.

    Both covariances [D, D] first get λI, where λ is `regularization` times the source's mean variance. For
    standardized features, a `regularization` of 1 is that of Sun, Feng and Saenko (2016).
    """
    ridge = regularization * np.trace(source) / len(source) * np.eye(len(source))
    whitening = compute_matrix_power(shrink_covariance(source + ridge, 0), -0.5)
    return whitening @ compute_matrix_power(target + ridge, 0.5)


def compute_excess_covariance(reference: Array, observed: Array) -> Array:
    """Return the part [D, D] of `observed` that exceeds `reference`, in the basis that diagonalizes both."""
    transform, variance_ratios = diagonalize_jointly(reference, observed)
    inverse = np.linalg.inv(transform)
    return inverse.T * np.maximum(variance_ratios - 1, 0) @ inverse


def adapt_covariances(
    within: Array, between: Array, mean: Array, target: SpeakerStatistics, settings: DomainSettings
) -> tuple[Array, Array]:
    """Return a PLDA model's `within` and `between` covariances [D, D], adapted to the `target` embeddings.

    Kaldi's method divides the excess total covariance between them, and counts the shift from the model's
    `mean` [D] as variance. CORAL+ adds to each its own excess after CORAL's transform.
    """
    if settings.method == "kaldi":
        mean_shift = target.mean - mean
        observed = target.total_covariance + np.outer(mean_shift, mean_shift)
        within_excess = compute_excess_covariance(within + between, observed)
        between_excess = within_excess
    else:
        coral = compute_coral_matrix(within + between, target.total_covariance)
        within_excess = compute_excess_covariance(within, coral.T @ within @ coral)
        between_excess = compute_excess_covariance(between, coral.T @ between @ coral)
    within_scale, between_scale = settings.plda_scales
    return within + within_scale * within_excess, between + between_scale * between_excess


class DomainAdaptation(Method[DomainSettings]):
    """Centers each domain's embeddings, and applies CORAL to the source domain. The projection uses it.

    Its parameters are `target_mean` [D], and optionally `source_mean` [D] and `coral` [D, D].
    """

    name = "domain"
    Settings = DomainSettings
    reads = ("raw",)
    learns = "domain"
    training_stage = "make-supervectors"
    settings_without_background = {"background_mean": False}

    @property
    def uses_adaptation_data(self) -> bool:
        return self.settings.background_mean or self.settings.method == "coral"

    @property
    def trains_on(self) -> str:
        return SOURCE_ROLE if self.uses_adaptation_data else "adapt"

    def get_cache_settings(self) -> dict[str, Any]:
        """Omit PLDA's keys, so that its adaptations share the projected embeddings."""
        if self.settings.method == "coral":
            return {"method": "coral", "regularization": self.settings.regularization}
        return {"method": "mean", "background_mean": self.settings.background_mean}

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        if not self.uses_adaptation_data:
            params = {"target_mean": accumulate_mean(data, "raw", passes)}
        elif self.settings.method == "coral":
            params = self._train_coral(data, passes)
        else:
            params = {
                "target_mean": accumulate_mean(self.adaptation_data, "raw", passes),
                "source_mean": accumulate_mean(data, "raw", passes),
            }
        return {name: array.astype(np.float32) for name, array in params.items()}

    def _train_coral(self, data: Data, passes: Passes) -> Arrays:
        if not _find_source_rows(data.read()).size:
            raise SpkidError(
                "domain.method=coral transforms the background, and this corpus has none. Give --background, "
                "or set domain.method=mean."
            )
        if (dim := read_embedding_dim(data, "raw")) > MAX_ACCUMULATED_DIM:
            raise SpkidError(
                f"domain.method=coral takes embeddings of dimension at most {MAX_ACCUMULATED_DIM:,}, got "
                f"{dim:,}. Set domain.method=mean."
            )
        source = accumulate_speaker_statistics(data, "raw", passes)
        target = accumulate_speaker_statistics(self.adaptation_data, "raw", passes)
        coral = compute_coral_matrix(
            source.total_covariance, target.total_covariance, self.settings.regularization
        )
        return {"target_mean": target.mean, "source_mean": source.mean, "coral": coral}

    def adapt_batch(self, batch: Batch) -> Arrays:
        """Return the adapted `raw` column. Only the rows whose `role` is the background are in the source."""
        embeddings = batch["raw"] - self.params["target_mean"]
        if "source_mean" in self.params and (source_rows := _find_source_rows(batch)).size:
            centered = batch["raw"][source_rows] - self.params["source_mean"]
            embeddings[source_rows] = centered @ self.params["coral"] if "coral" in self.params else centered
        return {"raw": embeddings}


def _find_source_rows(batch: Batch) -> Array:
    """Return the indices of the background's rows. Tests, and recordings at inference, have no `role`."""
    return np.flatnonzero(batch["role"] == SOURCE_ROLE if "role" in batch else ())
