"""The projection of embeddings before a back end: centering, length normalization, NAP, PCA, LDA and WCCN."""

import sys
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from spkid.arrays import (
    Array,
    Arrays,
    Batch,
    compute_peak_magnitudes,
    group_rows,
    make_batch_slices,
    normalize_length,
)
from spkid.core.data import Data
from spkid.core.method import MethodClasses, Passes, Step, Vector
from spkid.core.registry import get_built_in_methods, get_method_class
from spkid.core.sampling import UTTERANCES_PER_SPEAKER_DRAW, read_column_in_blocks
from spkid.core.settings import Config, GeneralSettings, Section, Size, doc, fit_size, get_max_size
from spkid.errors import SpkidError
from spkid.models.gmm.supervector import SupervectorExtractor
from spkid.models.linear_transforms import (
    SpeakerStatistics,
    apply_nap,
    compute_column_means,
    compute_covariance_axes,
    compute_principal_axes,
    compute_whitening_matrix,
    fit_lda,
    shrink_covariance,
    subtract_class_means,
    subtract_column_means,
)
from spkid.models.subspace.subspace_extractor import SubspaceExtractor, estimate_supervector_dim
from spkid.parallel import map_in_threads
from spkid.scoring.accumulation import (
    MAX_ACCUMULATED_DIM,
    accumulate_mean,
    accumulate_speaker_statistics,
    accumulate_variances,
    read_embedding_dim,
)
from spkid.scoring.domain_adaptation import DomainAdaptation, DomainSettings

MAX_COVARIANCE_DIM = 8192
"""Above this dimension, a covariance matrix needs too much memory and too much training data."""
MIN_BACKEND_MAGNITUDE = 1e-6
MAX_BACKEND_MAGNITUDE = 1e9
"""Bounds on the largest absolute value that a back end gets. Its variance floors are absolute."""
WHITENING_SHRINKAGE = 1e-3
SUPERVECTOR_BATCH_SIZE = 32
"""A batch stays in the CPU cache through the steps that make it."""
EMBEDDING_BATCH_SIZE = 256
MAX_CHECKED_EMBEDDINGS = 256
MAX_COVARIANCE_COPIES = 12
"""The float64 matrices [D, D] that a training holds at once, with the workspace of an eigendecomposition."""


class ProjectionSettings(Section, frozen=True):
    """Transforms that are trained on the background and applied to every embedding, in this order."""

    learn_from: Annotated[
        Literal["background", "enrolled", "none"],
        doc("The speakers whose embeddings train the transforms; none keeps only length normalization."),
    ] = "background"
    utterances: Annotated[
        int,
        doc(
            "Maximum training utterances in memory. With more, supervectors are sampled evenly over "
            "speakers, and other embeddings are all used, by accumulated statistics.",
            ge=2,
        ),
    ] = 5000
    centre: Annotated[bool, doc("Subtract the global mean.")] = True
    standardise: Annotated[bool, doc("Divide each dimension by its standard deviation.")] = False
    unit_length: Annotated[bool, doc("Length normalization, both here and after the last transform.")] = True
    nap: Annotated[Size, doc("Within-speaker directions to remove, by NAP; 0 skips this.", ge=0)] = 0
    soft_nap: Annotated[bool, doc("Soft NAP: shrink them to the last one's variance, not to zero.")] = False
    pca: Annotated[Size, doc("PCA dimension; 0 skips this.", ge=0)] = 0
    whiten: Annotated[bool, doc("Whitening: make the total covariance the identity.")] = False
    lda: Annotated[Size, doc("LDA dimension; 0 skips this.", ge=0)] = 0
    wccn: Annotated[bool, doc("WCCN: make the within-speaker covariance the identity.")] = False
    shrinkage: Annotated[
        float, doc("Shrinkage of the within-speaker covariance toward the identity.", ge=0, le=1)
    ] = 0.1

    @property
    def uses_pca(self) -> bool:
        return get_max_size(self.pca) > 0

    @property
    def uses_lda(self) -> bool:
        return get_max_size(self.lda) > 0

    @property
    def uses_covariance(self) -> bool:
        """Whether any transform needs a full covariance matrix."""
        return self.whiten or self.uses_lda or self.wccn

    @property
    def max_output_dim(self) -> int:
        """The bound that PCA and LDA put on the dimension; `sys.maxsize` without them."""
        return min(get_max_size(size) or sys.maxsize for size in (self.pca, self.lda))

    @property
    def trains_only_mean(self) -> bool:
        """Whether no transform is enabled that needs more than the global mean."""
        return not (self.standardise or get_max_size(self.nap) or self.uses_pca or self.uses_covariance)

    def find_unused_keys(self) -> dict[str, str]:
        if self.learn_from == "none":
            training_keys = (
                key for key in self.__struct_fields__ if key not in ("learn_from", "unit_length")
            )
            return dict.fromkeys(training_keys, "projection.learn_from is none")
        unused_keys = self._mark_unused_if(not get_max_size(self.nap), "projection.nap is 0", "soft_nap")
        uses_shrinkage = self.wccn or self.uses_lda
        unused_keys |= self._mark_unused_if(not uses_shrinkage, "there is neither LDA nor WCCN", "shrinkage")
        return unused_keys


class ProjectionParams(TypedDict):
    """A trained projection, under the names that archives use. A disabled transform has no array."""

    mean: Array
    """[D]; zeros without centering."""
    scale: NotRequired[Array]
    """The inverse standard deviations [D]."""
    nap: NotRequired[Array]
    """The nuisance axes [rank, D]."""
    nap_strengths: NotRequired[Array]
    """The fraction [rank] that is removed along each."""
    matrix: NotRequired[Array]
    """The product [D, output dimension] of PCA, whitening, LDA and WCCN."""


IDENTITY_PARAMS = ProjectionParams(mean=np.zeros(1, np.float32))


def check_covariance_dim(dim: int, method_name: str) -> None:
    """Raise `SpkidError` if embeddings of dimension `dim` are too large for a full covariance matrix."""
    if dim > MAX_COVARIANCE_DIM:
        raise SpkidError(
            f"{method_name} takes embeddings of dimension at most {MAX_COVARIANCE_DIM:,}, got {dim:,}. "
            "Set projection.pca, for instance to 'up to 400'."
        )


def estimate_embedding_dim(config: Config) -> int | None:
    """Return about the dimension of the `raw` embeddings; None if only the trained extractor can tell."""
    extractor = get_method_class(Vector, config[GeneralSettings].vector)(config)
    if isinstance(extractor, SubspaceExtractor):
        return extractor.max_rank
    return estimate_supervector_dim(config) if isinstance(extractor, SupervectorExtractor) else None


def estimate_covariance_bytes(dim: int) -> int:
    """Return the peak memory of training LDA or PLDA on statistics of dimension `dim`."""
    return MAX_COVARIANCE_COPIES * 8 * min(dim, MAX_COVARIANCE_DIM) ** 2


def _multiply_transforms(transforms: list[Array]) -> Array:
    return np.linalg.multi_dot(transforms) if len(transforms) > 1 else transforms[0]


class EmbeddingProjection(Step[ProjectionSettings]):
    """Maps the `raw` embeddings to the `vectors` that a back end scores."""

    name = "projection"
    Settings = ProjectionSettings
    reads = ("raw",)
    writes = ("vectors",)
    training_stage = "make-supervectors"
    trains_exclusively = True

    @property
    def uses(self) -> MethodClasses:
        settings = self.config[DomainSettings]
        scorer_name = self.config[GeneralSettings].scorer
        if settings.adapts_plda and scorer_name != "plda":
            raise SpkidError(
                f"domain.method={settings.method} adapts PLDA, and the scorer is {scorer_name}. Set "
                "scorer=plda, or set domain.method to mean or coral."
            )
        return () if settings.method == "none" else (DomainAdaptation,)

    @property
    def learns(self) -> str:
        return "" if self.settings.learn_from == "none" else "projection"

    @property
    def trains_on(self) -> str:
        return "enrol" if self.settings.learn_from == "enrolled" else "background"

    @property
    def is_cheap(self) -> bool:
        """Supervectors are as large after it as before, unless it has a matrix."""
        return self._reads_supervectors and not (self.settings.uses_pca or self.settings.uses_covariance)

    @property
    def training_memory_bytes(self) -> int:
        """A full sample, its deviations if a matrix is trained, the axes and the covariance matrices."""
        settings = self.settings
        dim = estimate_embedding_dim(self.config)
        if dim is None:
            return super().training_memory_bytes
        sample_rows = settings.utterances * (2 if settings.uses_pca or settings.uses_covariance else 1)
        axis_rows = 2 * (get_max_size(settings.nap) + get_max_size(settings.pca))
        covariance_dim = min(get_max_size(settings.pca) or dim, dim) * settings.uses_covariance
        return 4 * (sample_rows + axis_rows) * dim + estimate_covariance_bytes(covariance_dim)

    @property
    def float16_columns(self) -> tuple[str, ...]:
        """Large embeddings take much disk space, and at unit length their range suits float16."""
        if not self.learns:
            return ()
        is_large = "matrix" not in self.params and self.params["mean"].size > MAX_COVARIANCE_DIM
        return self.writes if is_large and self.settings.unit_length else ()

    def apply(self, batch: Batch) -> Arrays:
        params = cast(ProjectionParams, self.params) if self.learns else IDENTITY_PARAMS
        if DomainAdaptation in self.dependencies:
            batch = self.part(DomainAdaptation).adapt_batch(batch)
        embeddings = self._normalize_embeddings(batch["raw"], params)
        if "nap" in params:
            apply_nap(embeddings, params["nap"], params["nap_strengths"])
        if "matrix" in params:
            embeddings = embeddings @ params["matrix"]
        return {"vectors": normalize_length(embeddings) if self.settings.unit_length else embeddings}

    def get_training_cache_settings(self, data: Data) -> dict[str, Any]:
        return {"accumulated": True} if self._may_accumulate(data) else {}

    def _may_accumulate(self, data: Data) -> bool:
        """Return whether `data` is too large for memory, and its embeddings are not supervectors."""
        return data.count > self.settings.utterances and not self._reads_supervectors

    @property
    def _reads_supervectors(self) -> bool:
        return get_method_class(Vector, self.config[GeneralSettings].vector).is_supervector

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Train each transform on the previous one's output, and return the `ProjectionParams`."""
        if DomainAdaptation in self.dependencies:
            data = data.with_computed_columns(["raw"], self.part(DomainAdaptation).adapt_batch, set())
        if self._may_accumulate(data) and read_embedding_dim(data, "raw") <= MAX_ACCUMULATED_DIM:
            params = self._train_by_accumulation(data, passes)
        else:
            params = passes.run_once(partial(self._train_in_memory, data), resumable=False)
        return {name: array.astype(np.float32) for name, array in params.items()}

    def _train_by_accumulation(self, data: Data, passes: Passes) -> Arrays:
        settings = self.settings
        mean = accumulate_mean(data, "raw", passes)
        variances = accumulate_variances(data, "raw", mean, passes) if settings.standardise else None
        params = self._make_normalization_params(mean, variances)
        data = data.with_computed_columns(["normalized"], partial(self._normalize_batch, params), set())
        self._check_normalized_embeddings(data.spread(MAX_CHECKED_EMBEDDINGS, self.seed).column("normalized"))
        if not (get_max_size(settings.nap) or settings.uses_pca or settings.uses_covariance):
            return cast(Arrays, params)
        statistics = accumulate_speaker_statistics(data, "normalized", passes)
        return passes.run_once(partial(self._train_from_statistics, params, statistics), resumable=False)

    def _train_from_statistics(self, params: ProjectionParams, statistics: SpeakerStatistics) -> Arrays:
        """Return `params` with NAP and the matrix, given the `statistics` of the normalized embeddings."""
        embedding_count = int(statistics.utterance_counts.sum())
        dim = statistics.dim
        if nap_rank := self._choose_nap_rank(embedding_count, len(statistics.utterance_counts), dim):
            axes, variances = compute_covariance_axes(statistics.within_scatter, nap_rank)
            params["nap"] = axes
            params["nap_strengths"] = self._compute_nap_strengths(variances)
            statistics = statistics.apply_transform(apply_nap(np.eye(dim), axes, params["nap_strengths"]))
        transforms = []
        if self.settings.uses_pca:
            pca_rank = self._choose_pca_rank(embedding_count, dim)
            axes, _ = compute_covariance_axes(statistics.total_covariance, pca_rank)
            transforms.append(axes.T)
            statistics = statistics.apply_transform(axes.T)
        if transforms := transforms + self._train_covariance_transforms(statistics):
            params["matrix"] = _multiply_transforms(transforms)
        return cast(Arrays, params)

    def _train_in_memory(self, data: Data) -> Arrays:
        settings = self.settings
        data = data.spread(settings.utterances, self.seed, UTTERANCES_PER_SPEAKER_DRAW)
        # Sorting by speaker lets NAP work in place. Every step avoids a second copy of the embeddings.
        data = data.select(np.concatenate(group_rows(data.column("speaker"))))
        batch_size = SUPERVECTOR_BATCH_SIZE if self._reads_supervectors else EMBEDDING_BATCH_SIZE
        embeddings = read_column_in_blocks(data, "raw", batch_size)
        embedding_count, dim = embeddings.shape
        speaker_rows = group_rows(data.column("speaker"))
        blocks = make_batch_slices(embedding_count, batch_size)

        mean = compute_column_means(embeddings)
        variances = None
        if settings.standardise:
            variances = sum(np.square(embeddings[block] - mean).sum(0) for block in blocks) / embedding_count
        params = self._make_normalization_params(mean, variances)

        def normalize_block(block: slice) -> None:
            embeddings[block] = self._normalize_embeddings(embeddings[block], params)

        list(map_in_threads(normalize_block, blocks))
        self._check_normalized_embeddings(embeddings)

        has_matrix = settings.uses_pca or settings.uses_covariance
        if nap_rank := self._choose_nap_rank(embedding_count, len(speaker_rows), dim):
            axes, strengths = self._train_nap(embeddings, speaker_rows, nap_rank, in_place=not has_matrix)
            params["nap"] = axes
            params["nap_strengths"] = strengths
            if has_matrix:
                nap_blocks = make_batch_slices(embedding_count, EMBEDDING_BATCH_SIZE)
                list(map_in_threads(lambda block: apply_nap(embeddings[block], axes, strengths), nap_blocks))
        if has_matrix:
            params["matrix"] = self._train_matrix(embeddings, speaker_rows)
        return cast(Arrays, params)

    def _make_normalization_params(self, mean: Array, variances: Array | None) -> ProjectionParams:
        """Return the parameters of centering and, given `variances` [D], of standardization."""
        # Domain adaptation has centered the embeddings, and another mean would undo that.
        subtracts_mean = self.settings.centre and DomainAdaptation not in self.dependencies
        params = ProjectionParams(mean=mean * subtracts_mean)
        if variances is not None:
            deviations = np.sqrt(variances)
            # A constant dimension gets the scale 0.
            params["scale"] = 1 / np.where(deviations > 1e-6 * deviations.max(), deviations, np.inf)
        return params

    def _normalize_batch(self, params: ProjectionParams, batch: Batch) -> Arrays:
        return {"normalized": self._normalize_embeddings(batch["raw"], params)}

    def _normalize_embeddings(self, embeddings: Array, params: ProjectionParams) -> Array:
        """Return a copy that is centered, standardized and length-normalized, as the settings ask."""
        embeddings = embeddings - params["mean"]
        if "scale" in params:
            embeddings *= params["scale"]
        return normalize_length(embeddings) if self.settings.unit_length else embeddings

    def _check_normalized_embeddings(self, embeddings: Array) -> None:
        extractor_name = self.config[GeneralSettings].vector
        if self.settings.unit_length:
            # A built-in method may reduce its rank to 1 on a very small corpus.
            if embeddings.shape[1] == 1 and extractor_name not in get_built_in_methods():
                raise SpkidError(
                    f"{extractor_name} gave embeddings of dimension 1, of which length normalization keeps "
                    "only the sign. Return more dimensions, or set projection.unit_length=false."
                )
            return
        peak = compute_peak_magnitudes(embeddings).max()
        if peak and not MIN_BACKEND_MAGNITUDE <= peak <= MAX_BACKEND_MAGNITUDE:
            raise SpkidError(
                f"The embeddings of {extractor_name} reach the back end with a largest absolute value of "
                f"{peak:.3g}, outside {MIN_BACKEND_MAGNITUDE:g} to {MAX_BACKEND_MAGNITUDE:g}. Rescale them, "
                "or set projection.unit_length=true."
            )

    def _choose_nap_rank(self, embedding_count: int, speaker_count: int, dim: int) -> int:
        max_rank = min(embedding_count - speaker_count, dim - 1)
        reason = f"{speaker_count} speakers have {embedding_count} embeddings of dimension {dim}"
        return fit_size(self.settings.nap, max_rank, "projection.nap", reason)

    def _choose_pca_rank(self, embedding_count: int, dim: int) -> int:
        reason = f"there are {embedding_count} embeddings of dimension {dim}"
        return fit_size(self.settings.pca, max(min(embedding_count - 1, dim), 1), "projection.pca", reason)

    def _compute_nap_strengths(self, variances: Array) -> Array:
        """Return the fraction [rank] to remove along the nuisance axes that have these `variances`."""
        strengths = (
            1 - np.sqrt(variances[-1] / variances) if self.settings.soft_nap else np.ones(len(variances))
        )
        return strengths.astype(np.float32)

    def _train_nap(
        self, embeddings: Array, speaker_rows: list[Array], rank: int, in_place: bool
    ) -> tuple[Array, Array]:
        """Return the nuisance axes [rank, D] and their strengths. `in_place` overwrites `embeddings`."""
        # At a high rank, one subspace iteration already captures the directions that matter.
        iteration_count = 1 if rank > 128 else 2
        deviations = subtract_class_means(embeddings, speaker_rows, in_place)
        axes, variances = compute_principal_axes(deviations, rank, self.seed, iteration_count)
        return axes, self._compute_nap_strengths(variances)

    def _train_matrix(self, embeddings: Array, speaker_rows: list[Array]) -> Array:
        """Return the product of PCA, whitening, LDA and WCCN. This centers `embeddings` in place."""
        transforms = []
        subtract_column_means(embeddings)
        if self.settings.uses_pca:
            axes, _ = compute_principal_axes(embeddings, self._choose_pca_rank(*embeddings.shape), self.seed)
            transforms.append(axes.T)
            embeddings = embeddings @ axes.T
        if self.settings.uses_covariance:
            check_covariance_dim(embeddings.shape[1], "Whitening, LDA or WCCN")
            statistics = SpeakerStatistics.from_embeddings(embeddings, speaker_rows)
            transforms += [
                matrix.astype(np.float32) for matrix in self._train_covariance_transforms(statistics)
            ]
        return _multiply_transforms(transforms)

    def _train_covariance_transforms(self, statistics: SpeakerStatistics) -> list[Array]:
        """Return the matrices of whitening, LDA and WCCN, for those that are enabled."""
        settings = self.settings
        speaker_count, dim = statistics.speaker_means.shape
        transforms = []
        if settings.whiten:
            total = shrink_covariance(statistics.total_covariance, WHITENING_SHRINKAGE)
            transforms.append(compute_whitening_matrix(total))
            statistics = statistics.apply_transform(transforms[-1])
        if settings.uses_lda:
            reason = f"there are {speaker_count} speakers and {dim} dimensions"
            rank = fit_size(settings.lda, max(min(speaker_count - 1, dim), 1), "projection.lda", reason)
            transforms.append(fit_lda(statistics, rank, settings.shrinkage))
            statistics = statistics.apply_transform(transforms[-1])
        if settings.wccn:
            within = shrink_covariance(statistics.within_covariance, settings.shrinkage)
            transforms.append(compute_whitening_matrix(within))
        return transforms
