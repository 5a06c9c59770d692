"""Two-covariance probabilistic LDA (Ioffe, 2006), in the space where both covariances are diagonal."""

from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch, group_rows
from spkid.core.data import Data
from spkid.core.method import Backend, Passes
from spkid.core.sampling import UTTERANCES_PER_SPEAKER_DRAW
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.errors import SpkidError
from spkid.models.linear_transforms import (
    SpeakerStatistics,
    compute_class_means,
    diagonalize_jointly,
    shrink_covariance,
)
from spkid.scoring.accumulation import MAX_ACCUMULATED_DIM, accumulate_speaker_statistics, read_embedding_dim
from spkid.scoring.domain_adaptation import DomainSettings, adapt_covariances
from spkid.scoring.projection import (
    ProjectionSettings,
    check_covariance_dim,
    estimate_covariance_bytes,
    estimate_embedding_dim,
)

MAX_SAMPLE_ELEMENTS = 1 << 26
"""Bounds the total size of the training sample, above `MAX_ACCUMULATED_DIM` dimensions."""


class PldaModel(NamedTuple):
    """In `(embedding − mean) @ transform`, the within-speaker covariance is the identity."""

    mean: Array
    """[D]"""
    transform: Array
    """[D, rank]"""
    between: Array
    """The between-speaker variances [rank] in that space, in descending order."""


def _compute_posterior_variances(between: Array, utterance_counts: Array) -> Array:
    """Return the posterior variances [speakers, D] of the speaker variable, for counts [speakers, 1]."""
    return between / (1 + utterance_counts * between)


def train_plda(statistics: SpeakerStatistics, iteration_count: int, shrinkage: float) -> PldaModel:
    """Train a full-rank model by EM. `shrinkage` regularizes both final covariances."""
    global_mean = statistics.speaker_means.mean(0)
    speaker_means = statistics.speaker_means - global_mean
    utterance_counts = statistics.utterance_counts[:, None]
    within_scatter = statistics.within_scatter

    total_scatter = within_scatter + speaker_means.T @ (utterance_counts * speaker_means)
    within = shrink_covariance(total_scatter / utterance_counts.sum(), 0) / 2
    between = within
    for _ in range(iteration_count):
        # E step, in the space where both covariances are diagonal.
        transform, between_variances = diagonalize_jointly(within, between)
        observed_means = speaker_means @ transform
        posterior_variances = _compute_posterior_variances(between_variances, utterance_counts)
        posterior_means = utterance_counts * posterior_variances * observed_means
        residuals = (observed_means - posterior_means) * np.sqrt(utterance_counts)
        speaker_moments = posterior_means.T @ posterior_means + np.diag(posterior_variances.sum(0))
        residual_moments = residuals.T @ residuals + np.diag((utterance_counts * posterior_variances).sum(0))
        # M step, in the original space.
        inverse = np.linalg.inv(transform)
        between = inverse.T @ speaker_moments @ inverse / len(speaker_means)
        within = (within_scatter + inverse.T @ residual_moments @ inverse) / utterance_counts.sum()
        within = shrink_covariance(within, 0)  # Keeps it invertible.

    within = shrink_covariance(within, shrinkage)
    between = shrink_covariance(between, shrinkage)
    return PldaModel(global_mean, *diagonalize_jointly(within, between))


def adapt_plda(model: PldaModel, target: SpeakerStatistics, settings: DomainSettings) -> PldaModel:
    """Return the full-rank `model` with the mean of the `target` embeddings, and adapted covariances."""
    inverse = np.linalg.inv(model.transform)
    within = inverse.T @ inverse
    between = inverse.T * model.between @ inverse
    covariances = adapt_covariances(within, between, model.mean, target, settings)
    return PldaModel(target.mean, *diagonalize_jointly(*covariances))


def compute_model_coefficients(means: Array, utterance_counts: Array, between: Array) -> Array:
    """Return coefficients [models, 2 D + 1] whose product with `expand_embeddings` is a log-likelihood ratio.

    `means` [models, D] are the transformed means of each model's enrollment embeddings, `utterance_counts`
    [models] are their numbers, and `between` is that of `PldaModel`.
    """
    posterior_variances = _compute_posterior_variances(between, utterance_counts[:, None])
    posterior_means = utterance_counts[:, None] * posterior_variances * means
    target_variances = 1 + posterior_variances
    impostor_variances = 1 + between
    linear = posterior_means / target_variances
    quadratic = (1 / impostor_variances - 1 / target_variances) / 2
    log_variance_ratios = np.log(impostor_variances / target_variances)
    constant = (log_variance_ratios - posterior_means**2 / target_variances).sum(1) / 2
    return np.column_stack([linear, quadratic, constant])


def expand_embeddings(embeddings: Array) -> Array:
    """Return the terms [x, x², 1] of each transformed test embedding x, as [tests, 2 D + 1]."""
    return np.column_stack([embeddings, np.square(embeddings), np.ones(len(embeddings), embeddings.dtype)])


def _compute_sample_statistics(sample: Data) -> Arrays:
    speaker_rows = group_rows(sample.column("speaker"))
    return SpeakerStatistics.from_embeddings(sample.column("vectors"), speaker_rows)._asdict()


class PldaSettings(Section, frozen=True):
    """Two-covariance PLDA: the log-likelihood ratio of one speaker against two."""

    rank: Annotated[Size | None, doc("Dimension of the speaker subspace; null for full rank.", ge=1)] = None
    passes: Annotated[int, doc("EM iterations.", ge=1, le=1000)] = 10
    shrinkage: Annotated[float, doc("Shrinkage of both covariances toward the identity.", ge=0, le=1)] = 0.1


class PldaBackend(Backend[PldaSettings]):
    """Trains a `PldaModel`. A speaker's model is the coefficients of its log-likelihood ratio."""

    name = "plda"
    Settings = PldaSettings
    is_symmetric = True
    learns = "backend"
    trains_exclusively = True

    @property
    def uses_adaptation_data(self) -> bool:
        return self.config[DomainSettings].adapts_plda

    @property
    def training_memory_bytes(self) -> int:
        dim = estimate_embedding_dim(self.config)
        if dim is None:
            return super().training_memory_bytes
        return estimate_covariance_bytes(min(dim, self.config[ProjectionSettings].max_output_dim))

    def get_cache_settings(self) -> dict[str, Any]:
        settings = super().get_cache_settings()
        domain = self.config[DomainSettings]
        return settings | {"domain": [domain.method, *domain.plda_scales]} if domain.adapts_plda else settings

    def get_training_cache_settings(self, data: Data) -> dict[str, Any]:
        """Mark a training on more embeddings than a sample may have had. The dimension is not yet known."""
        max_dim = min(self.config[ProjectionSettings].max_output_dim, MAX_ACCUMULATED_DIM)
        return {"accumulated": True} if data.count > MAX_SAMPLE_ELEMENTS // max_dim else {}

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Return the arrays of a `PldaModel`."""
        dim = read_embedding_dim(data, "vectors")
        check_covariance_dim(dim, "PLDA")
        statistics = self._compute_statistics(data, dim, passes)
        target = (
            self._compute_statistics(self.adaptation_data, dim, passes) if self.uses_adaptation_data else None
        )
        return passes.run_once(partial(self._train_model, statistics, target), resumable=False)

    def _compute_statistics(self, data: Data, dim: int, passes: Passes) -> SpeakerStatistics:
        if dim <= MAX_ACCUMULATED_DIM:
            return accumulate_speaker_statistics(data, "vectors", passes)
        sample = data.spread(MAX_SAMPLE_ELEMENTS // dim, self.seed, UTTERANCES_PER_SPEAKER_DRAW)
        return SpeakerStatistics(
            **passes.run_once(partial(_compute_sample_statistics, sample), resumable=False)
        )

    def _train_model(self, statistics: SpeakerStatistics, target: SpeakerStatistics | None) -> Arrays:
        speaker_count, dim = statistics.speaker_means.shape
        utterance_count = statistics.utterance_counts.sum()
        if not 1 < speaker_count < utterance_count:
            raise SpkidError(
                f"PLDA needs two speakers, and one with two utterances; got {utterance_count} utterances "
                f"from {speaker_count} speakers. Try scorer=cosine."
            )
        model = train_plda(statistics, self.settings.passes, self.settings.shrinkage)
        if target is not None:
            model = adapt_plda(model, target, self.config[DomainSettings])
        rank = dim
        if self.settings.rank is not None:
            reason = f"there are {speaker_count} speakers and {dim} dimensions"
            rank = fit_size(self.settings.rank, min(speaker_count - 1, dim), "plda.rank", reason)
        return PldaModel(model.mean, model.transform[:, :rank], model.between[:rank])._asdict()

    def _transform_embeddings(self, embeddings: Array) -> Array:
        return (embeddings - self.params["mean"]) @ self.params["transform"]

    def enrol(self, batch: Batch) -> Arrays:
        model_rows = group_rows(batch["model"])
        means = self._transform_embeddings(compute_class_means(batch["vectors"], model_rows))
        utterance_counts = np.array([len(rows) for rows in model_rows])
        return {"terms": compute_model_coefficients(means, utterance_counts, self.params["between"])}

    def score(self, models: Batch, tests: Batch) -> Array:
        return expand_embeddings(self._transform_embeddings(tests["vectors"])) @ models["terms"].T
