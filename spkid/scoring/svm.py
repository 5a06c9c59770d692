"""A support vector machine (SVM) for each speaker, against a shared set of impostors.

P is the number of the target speaker's enrollment embeddings, and N the number of impostor embeddings.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import ceil
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from spkid.arrays import Array, Arrays, Batch, group_rows, make_batch_slices, ragged
from spkid.core.data import Data
from spkid.core.method import Backend
from spkid.core.sampling import read_column_in_blocks
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.parallel import map_in_threads, map_on_idle_cpus
from spkid.ragged_offsets import RaggedOffsets
from spkid.scoring.distances import compute_squared_distances, compute_squared_norms
from spkid.scoring.normalization import NormSettings, make_cohort_holdout_mask

INITIAL_WORKING_SET_SIZE = 256
EXTRA_WORKING_SET_SIZE = 32
"""The impostors that join the working set beyond the margin violators, which saves an iteration."""
MARGIN_TOLERANCE = 1e-3
MAX_MEDIAN_SAMPLE_SIZE = 300
EMBEDDING_BATCH_SIZE = 64
GRAM_TILE_SIZE = 256


@dataclass(frozen=True)
class SvmKernel:
    """A linear, polynomial or RBF kernel function."""

    kind: str = "linear"
    degree: int = 3
    width: float = 1.0
    """σ in the kernels (1 + x·y / σ²) ^ degree and exp(−‖x − y‖² / 2σ²)."""

    def __call__(self, left: Array, right: Array, right_squared_norms: Array | None = None) -> Array:
        """Return the kernel matrix [left rows, right rows]. RBF can reuse `right_squared_norms`."""
        products = left @ right.T
        if self.kind == "polynomial":
            products /= self.width**2
            products += 1
            return np.power(products, self.degree, out=products)
        if self.kind == "rbf":
            if right_squared_norms is None:
                right_squared_norms = compute_squared_norms(right)
            products -= compute_squared_norms(left)[:, None] / 2
            products -= right_squared_norms / 2
            products /= self.width**2
            return np.exp(products.clip(-80, 0, out=products), out=products)
        return products

    def compute_gram_matrix(self, embeddings: Array) -> Array:
        """Return the kernel [N, N] between the `embeddings` [N, D], from parallel tiles of one triangle."""
        gram = np.empty((len(embeddings), len(embeddings)), embeddings.dtype)

        def fill_tiles(tile: tuple[slice, slice]) -> None:
            rows, columns = tile
            gram[rows, columns] = self(embeddings[rows], embeddings[columns])
            if rows != columns:
                gram[columns, rows] = gram[rows, columns].T

        blocks = make_batch_slices(len(embeddings), GRAM_TILE_SIZE)
        list(map_in_threads(fill_tiles, list(combinations_with_replacement(blocks, 2))))
        return gram


class DualSolution(NamedTuple):
    """One speaker's discriminant: the kernels to the training embeddings times these weights, plus `bias`."""

    target_weights: Array
    """Signed [P]."""
    impostor_weights: Array
    """Signed [N]."""
    bias: float


def estimate_median_distance(embeddings: Array) -> float:
    """Return the median Euclidean distance between pairs, in an evenly spaced sample of `embeddings`."""
    sample = embeddings[:: ceil(len(embeddings) / MAX_MEDIAN_SAMPLE_SIZE)]
    sample = sample - sample.mean(0)
    squared_distances = compute_squared_distances(sample, sample)[np.triu_indices(len(sample), 1)]
    if not len(squared_distances):
        return 1.0
    return float(np.sqrt(max(np.median(squared_distances), 1e-12)))


def solve_svm(
    target_gram: Array, cross_kernel: Array, impostor_gram: Array, impostor_rows: Array, cost: float
) -> DualSolution:
    """Train one speaker's SVM on precomputed kernels.

    Few impostors become support vectors. So the solver gets a working set of the nearest ones, which grows by
    those that violate the margin until none does. The result is the solution of the whole problem.

    Args:
        target_gram: The kernel [P, P] between the speaker's embeddings.
        cross_kernel: The kernel [P, N] between those and the impostors.
        impostor_gram: The kernel [N, N] between the impostors.
        impostor_rows: The indices of the impostors to train against. The others get the weight 0.
        cost: The SVM's C.
    """
    from sklearn.svm import SVC

    target_count = len(target_gram)
    nearest_first = np.argsort(-cross_kernel.mean(0)[impostor_rows], kind="stable")
    working_set = impostor_rows[nearest_first[:INITIAL_WORKING_SET_SIZE]]
    while True:
        working_cross = cross_kernel[:, working_set]
        working_gram = impostor_gram[working_set][:, working_set]
        gram = np.block([[target_gram, working_cross], [working_cross.T, working_gram]]).astype(np.float64)
        svc = SVC(C=cost, kernel="precomputed", tol=MARGIN_TOLERANCE / 10)
        svc.fit(gram, np.arange(len(gram)) < target_count)
        dual_weights = np.zeros(len(gram), np.float32)
        dual_weights[svc.support_] = svc.dual_coef_[0]
        target_weights, working_weights = np.split(dual_weights, [target_count])
        bias = float(svc.intercept_[0])

        is_support = working_weights != 0
        impostor_terms = working_weights[is_support] @ impostor_gram[working_set[is_support]]
        outputs = target_weights @ cross_kernel + impostor_terms + bias
        candidates = np.setdiff1d(impostor_rows, working_set, assume_unique=True)
        candidates = candidates[np.argsort(-outputs[candidates], kind="stable")]
        violator_count = np.count_nonzero(outputs[candidates] > MARGIN_TOLERANCE - 1)
        if not violator_count:
            impostor_weights = np.zeros(len(impostor_gram), np.float32)
            impostor_weights[working_set] = working_weights
            return DualSolution(target_weights, impostor_weights, bias)
        added_count = min(violator_count + EXTRA_WORKING_SET_SIZE, len(working_set))
        working_set = np.concatenate([working_set, candidates[:added_count]])


def _hash_embedding(embedding: Array) -> int:
    return xxh3_64_intdigest(embedding.tobytes())


class SvmSettings(Section, frozen=True):
    """A support vector machine (SVM) for each speaker, against impostors."""

    kernel: Annotated[Literal["linear", "polynomial", "rbf"], doc("Kernel function.")] = "linear"
    c: Annotated[float, doc("The SVM's C: the cost of a margin violation.", gt=0)] = 10.0
    degree: Annotated[int, doc("Degree of the polynomial kernel, (1 + x·y / σ²) ^ degree.", ge=1, le=10)] = 3
    sigma: Annotated[
        float, doc("Kernel width σ, of the polynomial kernel and of the RBF exp(−‖x − y‖² / 2σ²).", gt=0)
    ] = 1.0
    relative_sigma: Annotated[bool, doc("Multiply σ by the median distance between impostors.")] = True
    impostors: Annotated[
        Literal["background", "enrolled"], doc("Impostor set: the background or the other enrolled speakers.")
    ] = "background"
    max_impostors: Annotated[
        int, doc("Maximum impostor embeddings, sampled evenly over speakers.", ge=1, le=50000)
    ] = 5000

    def find_unused_keys(self) -> dict[str, str]:
        unused_keys = self._mark_unused_if(
            self.kernel != "polynomial", "the kernel is not polynomial", "degree"
        )
        is_linear = self.kernel == "linear"
        unused_keys |= self._mark_unused_if(is_linear, "the kernel is linear", "sigma", "relative_sigma")
        return unused_keys


class SvmBackend(Backend[SvmSettings]):
    """Stores the impostors and their Gram matrix in training, and solves each speaker's SVM at enrollment."""

    name = "svm"
    Settings = SvmSettings
    learns = "backend"
    trains_exclusively = True
    is_discriminative = True
    lazy_imports = ("sklearn.svm",)

    def get_cache_settings(self) -> dict[str, Any]:
        """Add whether there is Z-norm, whose cohort is held out of the impostors."""
        return super().get_cache_settings() | {"keeps_cohort_back": self.config[NormSettings].uses_z_norm}

    @property
    def trains_on(self) -> str:
        return "enrol" if self.settings.impostors == "enrolled" else "background"

    def train(self, data: Data) -> Arrays:
        """Return `impostors` [N, D], their `speaker` [N], their `gram` [N, N] and the kernel's `width`."""
        settings = self.settings
        if self.config[NormSettings].uses_z_norm:
            data = data.select(np.flatnonzero(~make_cohort_holdout_mask(data, self.seed)))
        data = data.spread(settings.max_impostors, self.seed)
        impostors = read_column_in_blocks(data, "vectors", EMBEDDING_BATCH_SIZE)
        width = settings.sigma
        if settings.relative_sigma and settings.kernel != "linear":
            width *= estimate_median_distance(impostors)
        return {
            "impostors": impostors,
            "speaker": data.column("speaker"),
            "gram": SvmKernel(settings.kernel, settings.degree, width).compute_gram_matrix(impostors),
            "width": np.array(width),
        }

    def enrol(self, batch: Batch) -> Arrays:
        """Return each model's `bias`, and either its primal `weights` (linear) or its dual form."""
        embeddings = batch["vectors"]
        model_rows = group_rows(batch["model"])
        cross_kernel = self._compute_enrollment_kernel(embeddings, batch["speaker"])

        def solve_model(rows: Array) -> DualSolution:
            impostor_rows = np.flatnonzero(self.params["speaker"] != batch["speaker"][rows[0]])
            if not len(impostor_rows):
                model_name = batch["model"][rows[0]]
                raise SpkidError(f"The SVM of {model_name} needs another speaker to train against.")
            targets = embeddings[rows]
            return self._solve_dual(self._kernel(targets, targets), cross_kernel[rows], impostor_rows)

        solutions = map_on_idle_cpus(solve_model, model_rows)
        biases = np.array([solution.bias for solution in solutions], np.float32)
        target_weights = [solution.target_weights for solution in solutions]
        impostor_weights = np.stack([solution.impostor_weights for solution in solutions])
        if self.settings.kernel == "linear":
            target_terms = np.stack(
                [weights @ embeddings[rows] for weights, rows in zip(target_weights, model_rows)]
            )
            return {"bias": biases, "weights": target_terms + impostor_weights @ self.params["impostors"]}
        return {
            "bias": biases,
            "support": ragged(embeddings[rows] for rows in model_rows),
            "support_weights": ragged(target_weights),
            "impostor_weights": impostor_weights,
        }

    def score(self, models: Batch, tests: Batch) -> Array:
        embeddings = tests["vectors"]
        if self.settings.kernel == "linear":
            return embeddings @ models["weights"].T + models["bias"]
        weighted_kernel = self._kernel(embeddings, np.concatenate(models["support"]))
        weighted_kernel *= np.concatenate(models["support_weights"])
        model_starts = RaggedOffsets.from_arrays(models["support"]).starts
        target_terms = np.add.reduceat(weighted_kernel, model_starts, axis=1)
        impostor_terms = self._compute_impostor_kernel(embeddings) @ models["impostor_weights"].T
        return target_terms + impostor_terms + models["bias"]

    @cached_property
    def _kernel(self) -> SvmKernel:
        return SvmKernel(self.settings.kernel, self.settings.degree, float(self.params["width"]))

    @cached_property
    def _impostor_squared_norms(self) -> Array | None:
        return compute_squared_norms(self.params["impostors"]) if self.settings.kernel == "rbf" else None

    @cached_property
    def _gram_rows_by_hash(self) -> dict[int, int]:
        if "gram" not in self.params:
            return {}
        return {_hash_embedding(embedding): row for row, embedding in enumerate(self.params["impostors"])}

    def _compute_impostor_kernel(self, embeddings: Array) -> Array:
        """Return the kernel [rows, N] between `embeddings` and the impostors."""
        return self._kernel(embeddings, self.params["impostors"], self._impostor_squared_norms)

    def _compute_enrollment_kernel(self, embeddings: Array, speakers: Array) -> Array:
        """Return `_compute_impostor_kernel`, reusing the Gram rows of embeddings that are impostors.

        Most of a T-norm cohort's embeddings are.
        """
        if speakers[0] in self.params["speaker"].tolist():
            gram_rows = [
                self._gram_rows_by_hash.get(_hash_embedding(embedding), -1) for embedding in embeddings
            ]
            is_impostor = np.array(gram_rows) >= 0
            if is_impostor.any():
                kernel = self.params["gram"][gram_rows]
                kernel[~is_impostor] = self._compute_impostor_kernel(embeddings[~is_impostor])
                return kernel
        return self._compute_impostor_kernel(embeddings)

    def _solve_dual(self, target_gram: Array, cross_kernel: Array, impostor_rows: Array) -> DualSolution:
        return solve_svm(target_gram, cross_kernel, self.params["gram"], impostor_rows, self.settings.c)
