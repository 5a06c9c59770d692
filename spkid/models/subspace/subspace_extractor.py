"""The base class of the i-vector and eigenvoice extractors."""

from functools import cached_property

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Vector
from spkid.core.sampling import read_column_in_blocks
from spkid.core.settings import Config, Section, get_max_size
from spkid.features.settings import FeatureSettings
from spkid.models.gmm.ubm import Ubm, UbmSettings
from spkid.models.subspace.eigenvoice_training import build_subspace, compute_map_offsets
from spkid.models.subspace.linear_subspace import Subspace

INITIAL_RELEVANCE = 4.0
"""The MAP relevance factor of the supervectors that initialize a subspace."""
MAX_SUPERVECTOR_ELEMENTS = 1 << 26
"""Bounds the total size of those supervectors."""
SUPERVECTOR_BATCH_SIZE = 32


def estimate_supervector_dim(config: Config) -> int:
    """Return about the size of the UBM's means, before it is trained. Prosodic features do not count."""
    features = config[FeatureSettings]
    return get_max_size(config[UbmSettings].gaussians) * features.cepstra * (1 + features.deltas)


class SubspaceExtractor[S: Section](Vector[S]):
    """Uses an utterance's coordinates in a subspace of the UBM's means as its embedding."""

    learns = "subspace"
    trains_exclusively = True
    batch_size = 256
    uses = (Ubm,)

    @property
    def reads(self) -> tuple[str, ...]:
        return ("counts", "sums")

    @cached_property
    def subspace(self) -> Subspace:
        """The trained subspace."""
        return Subspace.from_arrays(self.params)

    @property
    def max_rank(self) -> int:
        """The rank that the settings ask for. A small corpus may get less."""
        raise NotImplementedError

    def count_sample_rows(self, rank: int, supervector_dim: int) -> int:
        """Return the maximum number of supervectors that initialization holds in memory."""
        raise NotImplementedError

    @property
    def training_memory_bytes(self) -> int:
        """The larger of initialization and an EM iteration, without the blocks that each CPU works on."""
        rank = self.max_rank
        supervector_dim = estimate_supervector_dim(self.config)
        loading_bytes = 4 * rank * supervector_dim
        sample_bytes = 4 * self.count_sample_rows(rank, supervector_dim) * supervector_dim
        packed_bytes = 4 * get_max_size(self.config[UbmSettings].gaussians) * rank * (rank + 1) // 2
        # EM holds each matrix as a product and as a float64 sum. Either phase copies the loading matrix too.
        return max(sample_bytes, 3 * (loading_bytes + packed_bytes)) + 4 * loading_bytes

    @cached_property
    def _element_weights(self) -> Array:
        """The factor [C × D] on each supervector element: sqrt(its component's weight / the mean weight)."""
        ubm = self.part(Ubm).gmm
        return np.repeat(np.sqrt(ubm.weights * ubm.component_count), ubm.feature_dim).astype(np.float32)

    def compute_supervectors(self, data: Data) -> Array:
        """Return the weighted MAP offsets [rows, C × D] of `data`, to initialize a subspace from."""
        ubm = self.part(Ubm).gmm

        def compute_batch_offsets(batch: Batch) -> Arrays:
            offsets = compute_map_offsets(
                ubm.means, ubm.diagonal_variances, batch["counts"], batch["sums"], INITIAL_RELEVANCE
            )
            offsets *= self._element_weights
            return {"offsets": offsets}

        data = data.with_computed_columns(["offsets"], compute_batch_offsets, set())
        return read_column_in_blocks(data, "offsets", SUPERVECTOR_BATCH_SIZE)

    def build_initial_subspace(self, center: Array, axes: Array) -> Subspace:
        """Return the subspace through `center` along `axes`, both in the units of `compute_supervectors`."""
        ubm = self.part(Ubm).gmm
        weights = self._element_weights
        return build_subspace(ubm.means, ubm.diagonal_variances, center / weights, axes / weights)
