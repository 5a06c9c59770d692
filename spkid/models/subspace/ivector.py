"""The total variability model (Dehak et al., 2011): a `Subspace` with a standard normal prior.

An utterance's i-vector w is the posterior mean of its coordinates. Shapes are those of `linear_subspace`.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices
from spkid.core.data import Data
from spkid.core.method import Passes
from spkid.core.settings import Config, Section, Size, doc, fit_size, get_max_size
from spkid.device import CPU, Device, download_array
from spkid.errors import SpkidError
from spkid.models.gmm.symmetric import invert_packed, make_matrix_blocks, pack_symmetric, unpack_symmetric
from spkid.models.gmm.ubm import Ubm
from spkid.models.linear_transforms import compute_principal_axes, subtract_column_means
from spkid.models.subspace.linear_subspace import (
    Subspace,
    estimate_coordinates,
    solve_in_blocks,
    solve_loading_matrix,
)
from spkid.models.subspace.subspace_extractor import MAX_SUPERVECTOR_ELEMENTS, SubspaceExtractor

log = logging.getLogger(__name__)

PRIOR_PRECISION = 1.0
PCA_UTTERANCES_PER_DIMENSION = 5
UTTERANCE_BATCH_SIZE = 512
COVARIANCES_PER_ITERATION = 500
"""An EM iteration computes about this many posterior covariances, unless the next limit requires more."""
MAX_UTTERANCES_PER_COVARIANCE = 8


class IvectorAccumulators(NamedTuple):
    """The posterior moments of the i-vectors w, summed over utterances."""

    systems: Array
    """Σ counts × E[w wᵀ]: a packed matrix for each Gaussian."""
    targets: Array
    """Σ w × sums [E, G, D]."""
    occupancies: Array
    """Σ w × counts [E, G]."""
    first: Array
    """Σ w [E]."""
    second: Array
    """Σ E[w wᵀ], packed."""
    utterances: Array
    """The utterance count."""
    fit: Array
    """The log-likelihood gain over the subspace's mean."""
    frames: Array
    """The frame count."""


def run_e_step(
    subspace: Subspace, counts: Array, sums: Array, utterances_per_covariance: int = 1, device: Device = CPU
) -> IvectorAccumulators:
    """Accumulate the posterior moments of each row's i-vector. The largest sums stay on `device`.

    A posterior covariance costs five times as much as a mean, and depends only on `counts`. So each group of
    `utterances_per_covariance` utterances of similar length uses the covariance of its median utterance.
    """
    rows_by_length = np.argsort(counts.sum(1), kind="stable")
    row_groups = [
        rows_by_length[block] for block in make_batch_slices(len(counts), utterances_per_covariance)
    ]
    median_rows = device.upload_array(np.array([rows[len(rows) // 2] for rows in row_groups]))
    group_indices = device.upload_array(rows_by_length.argsort() // utterances_per_covariance)
    frame_count = counts.sum(dtype=np.float64)

    counts, sums = map(device.upload_array, (counts, sums))
    precisions, right_sides = subspace.build_normal_equations(counts, sums, device)
    ivectors = solve_in_blocks(precisions, PRIOR_PRECISION, right_sides, device)
    covariances = precisions[median_rows]
    for block in make_matrix_blocks(len(covariances), subspace.rank, device):
        covariances[block] = pack_symmetric(invert_packed(covariances[block], PRIOR_PRECISION))
    second_moments = precisions  # Reuses the buffer.
    for block in make_matrix_blocks(len(ivectors), subspace.rank, device):
        outer_products = pack_symmetric(ivectors[block, :, None] * ivectors[block, None])
        device.xp.add(covariances[group_indices[block]], outer_products, out=second_moments[block])

    return IvectorAccumulators(
        systems=device.keep_or_download(counts.T @ second_moments),
        targets=device.keep_or_download(device.xp.tensordot(ivectors.T, sums, 1)),
        occupancies=download_array(ivectors.T @ counts),
        first=download_array(ivectors.sum(0)),
        second=download_array(second_moments.sum(0)),
        utterances=np.array(len(counts)),
        fit=np.array(
            np.einsum("re,re->", download_array(ivectors), download_array(right_sides), dtype=np.float64) / 2
        ),
        frames=np.array(frame_count),
    )


def run_m_step(subspace: Subspace, accumulators: IvectorAccumulators) -> Subspace:
    """Re-estimate the loading matrix, then restore the standard normal prior by minimum divergence."""

    def center_targets(block: slice) -> Array:
        return (
            accumulators.targets[:, block] - accumulators.occupancies[:, block, None] * subspace.mean[block]
        )

    loading_matrix = solve_loading_matrix(subspace.loading_matrix, accumulators.systems, center_targets)
    center = accumulators.first / accumulators.utterances
    covariance = unpack_symmetric(accumulators.second) / accumulators.utterances - np.outer(center, center)
    updated = Subspace(subspace.mean, loading_matrix, subspace.variances)
    return updated.change_basis(center, np.linalg.cholesky(covariance).T)


def _accumulate_batch(
    subspace: Subspace, utterances_per_covariance: int, config: Config, batch: Batch
) -> Arrays:
    device = config.device
    accumulate = partial(
        run_e_step, subspace, batch["counts"], batch["sums"], utterances_per_covariance, device
    )
    return device.run_batches(accumulate)._asdict()


class IvectorSettings(Section, frozen=True):
    """The i-vector: the posterior mean of an utterance's coordinates in the total variability subspace."""

    rank: Annotated[Size, doc("Dimension of an i-vector.", ge=1, le=1024)] = "up to 200"
    passes: Annotated[int, doc("EM iterations over the background, after PCA.", ge=1, le=100)] = 2


class IvectorExtractor(SubspaceExtractor[IvectorSettings]):
    """Trains the total variability subspace, and uses an utterance's i-vector as its embedding."""

    name = "ivector"
    Settings = IvectorSettings

    @property
    def max_rank(self) -> int:
        return get_max_size(self.settings.rank)

    def count_sample_rows(self, rank: int, supervector_dim: int) -> int:
        max_rows = MAX_SUPERVECTOR_ELEMENTS // supervector_dim
        return max(min(PCA_UTTERANCES_PER_DIMENSION * rank, max_rows), 2 * rank)

    def _initialize_subspace(self, data: Data) -> Arrays:
        supervector_dim = self.part(Ubm).gmm.means.size
        max_rank = max(min(data.count - 1, supervector_dim), 1)
        reason = f"there are {data.count} utterances and the supervector dimension is {supervector_dim}"
        rank = fit_size(self.settings.rank, max_rank, "ivector.rank", reason)
        sample_size = self.count_sample_rows(rank, supervector_dim)
        supervectors = self.compute_supervectors(data.spread(sample_size, self.seed))
        center = subtract_column_means(supervectors)
        axes, variances = compute_principal_axes(supervectors, rank, self.seed, iteration_count=1)
        deviations = np.sqrt(variances, dtype=np.float32)
        return self.build_initial_subspace(center, axes * deviations[:, None]).to_arrays()

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Initialize the subspace by PCA, then run EM."""
        subspace = Subspace.from_arrays(passes.run_once(partial(self._initialize_subspace, data)))
        group_size = int(np.clip(data.count // COVARIANCES_PER_ITERATION, 1, MAX_UTTERANCES_PER_COVARIANCE))
        blocks = data.blocks(UTTERANCE_BATCH_SIZE, by_duration=False)
        curve = []
        for iteration in range(1, self.settings.passes + 1):
            # Computed here by all the threads, and not inside the pass by one while the others wait.
            with suppress(SpkidError):  # Under Slurm, only the jobs may have the GPU.
                self.config.device.run_batches(partial(subspace.get_products, self.config.device))
            totals = passes.total(partial(_accumulate_batch, subspace, group_size, self.config), data, blocks)
            accumulators = IvectorAccumulators(**totals)
            curve.append(accumulators.fit / accumulators.frames)
            log.debug("train-subspace: pass %d, log-likelihood gain per frame %.4f", iteration, curve[-1])
            subspace = run_m_step(subspace, accumulators)
        return {**subspace.to_arrays(), "curve.i-vector log-likelihood gain per frame": np.array(curve)}

    def apply(self, batch: Batch) -> Arrays:
        statistics = batch["counts"], batch["sums"]
        return {
            "raw": estimate_coordinates(
                self.subspace, *statistics, PRIOR_PRECISION, device=self.config.device
            )
        }
