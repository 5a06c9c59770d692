"""Eigenvoices of the phone HMMs: one subspace by PCA, and one by MLES at each of several ranks."""

from collections.abc import Callable
from typing import Annotated, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch, group_rows
from spkid.core.data import Data
from spkid.core.method import Method
from spkid.core.settings import Section, doc
from spkid.models.linear_transforms import compute_principal_axes
from spkid.models.phones.recognizer import PhoneRecognizer
from spkid.models.sequence.emissions import EmissionModel
from spkid.models.subspace.eigenvoice_training import (
    build_subspace,
    compute_map_offsets,
    run_mles_e_step,
    run_mles_m_step,
)
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates
from spkid.parallel import map_in_threads, sum_arrays

PCA_SUBSPACE_NAME = "pca"
MAX_SPEAKERS = 1000
UTTERANCE_BATCH_SIZE = 64


class PhoneEigenvoiceSettings(Section, frozen=True):
    """For `spkid adapt-phones`: the eigenvoice subspaces. A rank is limited by the number of speakers."""

    trained: Annotated[tuple[int, ...], doc("The ranks at which MLES trains a subspace.")] = (10, 20, 50)
    relevance: Annotated[float, doc("MAP relevance factor of the speaker models for PCA.", gt=0)] = 1.0
    passes: Annotated[int, doc("MLES iterations, starting from PCA.", ge=1, le=100)] = 8
    pull: Annotated[float, doc("Pseudo-counts, in frames, that damp each MLES update.", ge=0)] = 30.0

    def __post_init__(self) -> None:
        if not self.trained or min(self.trained) < 1:
            raise ValueError(f"trained takes one or more ranks, each at least 1, got {list(self.trained)}")


def _accumulate_aligned_batch(emissions: EmissionModel, batch: Batch) -> Arrays:
    frames = np.concatenate(batch["frames"])
    return cast(Arrays, emissions.accumulate_statistics(frames, np.concatenate(batch["alignments"])))


class PhoneEigenvoices(Method[PhoneEigenvoiceSettings]):
    """Trains the subspaces `pca` and `mles-RANK`. The name of each prefixes its arrays."""

    name = "phone-voices"
    Settings = PhoneEigenvoiceSettings
    reads = ("frames", "alignments")
    learns = "voices"
    uses = (PhoneRecognizer,)

    def train(self, data: Data) -> Arrays:
        settings = self.settings
        emissions = self.part(PhoneRecognizer).emissions
        speaker_rows = sorted(group_rows(data.column("speaker")), key=len)[-MAX_SPEAKERS:]
        speakers = [data.select(rows) for rows in speaker_rows]
        ranks = sorted({min(rank, len(speakers) - 1) for rank in settings.trained})
        counts, sums = self._accumulate_speaker_statistics(speakers, lambda _: emissions.means)

        offsets = compute_map_offsets(emissions.means, emissions.variances, counts, sums, settings.relevance)
        center = offsets.mean(0)
        axes, variances = compute_principal_axes(offsets - center, ranks[-1], self.seed)
        scaled_axes = axes * variances[:, None] ** 0.5
        pca_subspace = build_subspace(emissions.means, emissions.variances, center, scaled_axes)

        params = pca_subspace.to_arrays(prefix=f"{PCA_SUBSPACE_NAME}.")
        for rank in ranks:
            subspace = pca_subspace.truncate_rank(rank)
            coordinates = estimate_coordinates(subspace, counts, sums, prior_precision=0)
            for _ in range(settings.passes):
                subspace, coordinates = self._run_mles_iteration(subspace, speakers, coordinates)
            params |= subspace.to_arrays(prefix=f"mles-{rank}.")
        return params

    def load_subspaces(self) -> dict[str, Subspace]:
        """Return the subspaces by name: that of PCA first, then those of MLES by increasing rank."""
        names = {key.partition(".")[0] for key in self.params}
        subspaces = {name: Subspace.from_arrays(self.params, prefix=f"{name}.") for name in names}
        sorted_names = sorted(names, key=lambda name: (name != PCA_SUBSPACE_NAME, subspaces[name].rank))
        return {name: subspaces[name] for name in sorted_names}

    def _accumulate_speaker_statistics(
        self, speakers: list[Data], get_means: Callable[[int], Array]
    ) -> tuple[Array, Array]:
        """Return `counts` [speakers, G] and `sums` [speakers, G, D], under `get_means(speaker index)`."""
        emissions = self.part(PhoneRecognizer).emissions

        def accumulate_speaker(index: int) -> Arrays:
            data = speakers[index]
            speaker_emissions = emissions.with_means(get_means(index))
            batches = map(data.read, data.blocks(UTTERANCE_BATCH_SIZE))
            return sum_arrays(_accumulate_aligned_batch(speaker_emissions, batch) for batch in batches)

        counts = np.empty((len(speakers), len(emissions.means)), np.float32)
        sums = np.empty((len(speakers), *emissions.means.shape), np.float32)
        for index, statistics in enumerate(map_in_threads(accumulate_speaker, range(len(speakers)))):
            counts[index] = statistics["counts"]
            sums[index] = statistics["sums"]
        return counts, sums

    def _run_mles_iteration(
        self, subspace: Subspace, speakers: list[Data], coordinates: Array
    ) -> tuple[Subspace, Array]:
        """Return the updated subspace, and the speakers' coordinates [speakers, E] in it."""
        # PCA compares speakers only Gaussian by Gaussian. MLES gains by recomputing the posteriors within
        # each state under each speaker's adapted means.
        counts, sums = self._accumulate_speaker_statistics(
            speakers, lambda index: subspace.compute_means(coordinates[index])
        )
        updated = run_mles_m_step(subspace, run_mles_e_step(subspace, counts, sums), self.settings.pull)
        return updated, estimate_coordinates(updated, counts, sums, prior_precision=0)
