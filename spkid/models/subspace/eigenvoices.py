"""Eigenvoices: an utterance's coordinates in the subspace that the background speakers' models span."""

import logging
import warnings
from functools import partial
from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels, group_rows
from spkid.core.data import Data
from spkid.core.method import Passes
from spkid.core.sampling import UTTERANCES_PER_SPEAKER_DRAW
from spkid.core.settings import Section, Size, doc, fit_size, get_max_size
from spkid.errors import SpkidError
from spkid.models.gmm.adaptation import MeanAdaptation
from spkid.models.gmm.mixture import Gmm
from spkid.models.gmm.ubm import Ubm
from spkid.models.linear_transforms import (
    SpeakerStatistics,
    compute_principal_axes,
    fit_lda,
    subtract_column_means,
)
from spkid.models.subspace.eigenvoice_training import (
    MlesAccumulators,
    align_first_axis,
    run_mles_e_step,
    run_mles_m_step,
)
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates
from spkid.models.subspace.subspace_extractor import MAX_SUPERVECTOR_ELEMENTS, SubspaceExtractor

log = logging.getLogger(__name__)

LDA_SHRINKAGE = 0.1
MIN_SPEAKER_SAMPLE_SIZE = 1100
"""Enough speakers for the largest `eigenvoices.voices`, whatever the size of a supervector."""
SPEAKER_BATCH_SIZE = 64


class EigenvoiceSettings(Section, frozen=True):
    """Eigenvoices: an utterance's coordinates (MLED) in the span of the background speakers' models."""

    voices: Annotated[Size, doc("Number of eigenvoices.", ge=1, le=1024)] = "up to 200"
    basis: Annotated[Literal["pca", "ica", "lda"], doc("Decomposition that gives the eigenvoices.")] = "pca"
    mles: Annotated[int, doc("MLES iterations that re-estimate the subspace; 0 for none.", ge=0, le=100)] = 0
    balance: Annotated[
        Literal["none", "speakers", "sexes"],
        doc("In MLES, what has equal weight: each frame, each speaker, or each sex and its speakers."),
    ] = "speakers"
    sex_sign: Annotated[
        bool, doc("In MLES, constrain the first coordinate to ≥ 0 for men and ≤ 0 for women.")
    ] = False
    prior: Annotated[float, doc("Prior precision of the coordinates; 0 is plain MLED.", ge=0)] = 1.0
    alignments: Annotated[int, doc("MLED iterations, each on a new frame alignment.", ge=1, le=20)] = 1

    def find_unused_keys(self) -> dict[str, str]:
        return self._mark_unused_if(not self.mles, "eigenvoices.mles is 0", "balance", "sex_sign")


def _encode_sex_signs(sexes: Array) -> Array:
    """Return 1 for "m", −1 for "f" and 0 for any other label."""
    return (sexes == "m").astype(np.float32) - (sexes == "f")


class EigenvoiceExtractor(SubspaceExtractor[EigenvoiceSettings]):
    """Trains an eigenvoice space, and uses an utterance's MLED coordinates as its embedding."""

    name = "eigenvoices"
    Settings = EigenvoiceSettings

    @property
    def reads(self) -> tuple[str, ...]:
        return ("counts", "sums", "frames") if self.settings.alignments > 1 else ("counts", "sums")

    @property
    def max_rank(self) -> int:
        return get_max_size(self.settings.voices)

    def count_sample_rows(self, rank: int, supervector_dim: int) -> int:
        return max(MAX_SUPERVECTOR_ELEMENTS // supervector_dim, MIN_SPEAKER_SAMPLE_SIZE)

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Initialize the subspace by PCA, ICA or LDA, then run any MLES iterations."""
        subspace = Subspace.from_arrays(passes.run_once(partial(self._initialize_subspace, data)))
        speakers = data.pool_rows("speaker")
        speakers = speakers.with_columns({"weight": self._compute_speaker_weights(speakers)})
        curve = []
        for iteration in range(1, self.settings.mles + 1):
            blocks = speakers.blocks(SPEAKER_BATCH_SIZE, by_duration="frames" in self.reads)
            totals = passes.total(partial(self._accumulate_mles_batch, subspace), speakers, blocks)
            accumulators = MlesAccumulators(**totals)
            curve.append(accumulators.log_likelihood / accumulators.frames)
            log.debug("train-subspace: MLES pass %d, log-likelihood per frame %.4f", iteration, curve[-1])
            subspace = run_mles_m_step(subspace, accumulators, keep_first=self.settings.sex_sign)
        params = subspace.to_arrays()
        if curve:
            params["curve.MLES log-likelihood per frame"] = np.array(curve)
        return params

    def apply(self, batch: Batch) -> Arrays:
        counts, sums = self._realign_statistics(self.subspace, batch, self.settings.prior)
        return {"raw": estimate_coordinates(self.subspace, counts, sums, self.settings.prior)}

    def _initialize_subspace(self, data: Data) -> Arrays:
        sample_size = self.count_sample_rows(self.max_rank, self.part(Ubm).gmm.means.size)
        speakers = data.pool_rows("speaker").spread(sample_size, self.seed)
        supervectors = self.compute_supervectors(speakers)
        max_rank = min(speakers.count - 1, supervectors.shape[1])
        if not max_rank:
            raise SpkidError(f"Eigenvoices need at least two speakers to train on, got {speakers.count}.")
        reason = f"there are {speakers.count} speakers"
        rank = fit_size(self.settings.voices, max_rank, "eigenvoices.voices", reason)

        center = subtract_column_means(supervectors)
        if self.settings.basis == "lda":
            axes = self._compute_lda_axes(supervectors, data, rank, max_rank)
        elif self.settings.basis == "ica":
            axes = self._compute_ica_axes(supervectors, rank)
        else:
            axes, _ = compute_principal_axes(supervectors, rank, self.seed)

        coordinates = np.linalg.lstsq(axes @ axes.T, axes @ supervectors.T, rcond=1e-6)[0].T
        deviations = np.maximum(coordinates.std(0), 1e-9)
        subspace = self.build_initial_subspace(center, axes * deviations[:, None])
        if self.settings.mles and self.settings.sex_sign:
            signs = _encode_sex_signs(speakers.column("sex"))
            subspace = align_first_axis(subspace, coordinates / deviations, signs)
        return subspace.to_arrays()

    def _compute_lda_axes(self, supervectors: Array, data: Data, rank: int, max_rank: int) -> Array:
        """Return orthonormal axes that span the utterances' linear discriminants, after a PCA reduction."""
        pca_rank = min(max(3 * rank, 200), max_rank)
        pca_axes, _ = compute_principal_axes(supervectors, pca_rank, self.seed)
        utterances = data.spread(
            MAX_SUPERVECTOR_ELEMENTS // supervectors.shape[1], self.seed, UTTERANCES_PER_SPEAKER_DRAW
        )
        points = self.compute_supervectors(utterances) @ pca_axes.T
        speaker_rows = group_rows(utterances.column("speaker"))
        # A speaker with one utterance has no within-speaker variance, and unweighted would take a whole axis.
        statistics = SpeakerStatistics.from_embeddings(points, speaker_rows)
        discriminants = fit_lda(statistics, rank, LDA_SHRINKAGE, weight_by_size=True)
        return np.linalg.qr(discriminants).Q.T.astype(np.float32) @ pca_axes

    def _compute_ica_axes(self, supervectors: Array, rank: int) -> Array:
        from sklearn.decomposition import FastICA

        pca_axes, _ = compute_principal_axes(supervectors, rank, self.seed)
        # Convergence warnings do not matter: every rotation spans the same subspace.
        with warnings.catch_warnings(action="ignore"):
            mixing_matrix = FastICA(random_state=self.seed).fit(supervectors @ pca_axes.T).mixing_
        return mixing_matrix.T.astype(np.float32) @ pca_axes

    def _compute_speaker_weights(self, speakers: Data) -> Array:
        """Return each speaker's weight in MLES, as `eigenvoices.balance` defines it."""
        if self.settings.balance == "none":
            return np.ones(speakers.count)
        seconds = speakers.column("seconds")
        weights = np.median(seconds) / seconds
        if self.settings.balance == "sexes":
            sexes, sex_indices = encode_labels(speakers.column("sex"))
            weights *= speakers.count / len(sexes) / np.bincount(sex_indices)[sex_indices]
        return weights

    def _accumulate_mles_batch(self, subspace: Subspace, batch: Batch) -> Arrays:
        signs = _encode_sex_signs(batch["sex"]) if self.settings.sex_sign else None
        counts, sums = self._realign_statistics(subspace, batch, prior_precision=0)
        return run_mles_e_step(subspace, counts, sums, batch["weight"], signs)._asdict()

    def _realign_statistics(
        self, subspace: Subspace, batch: Batch, prior_precision: float
    ) -> tuple[Array, Array]:
        """Return `counts` and `sums` for the last MLED iteration. Each earlier one realigns the frames."""
        ubm = self.part(Ubm).gmm
        counts = batch["counts"]
        sums = batch["sums"]
        for _ in range(self.settings.alignments - 1):
            coordinates = estimate_coordinates(subspace, counts, sums, prior_precision)
            row_statistics = [
                Gmm(ubm.weights, means, ubm.variances).accumulate_statistics(frames)
                for means, frames in zip(subspace.compute_means(coordinates), batch["frames"])
            ]
            counts = np.array([statistics["counts"] for statistics in row_statistics], np.float32)
            sums = np.array([statistics["sums"] for statistics in row_statistics], np.float32)
        return counts, sums


class MledAdaptation(MeanAdaptation):
    """Eigenvoice adaptation: the adapted means are the point of the subspace at the MLED coordinates."""

    name = "mled"
    uses = (EigenvoiceExtractor,)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.part(EigenvoiceExtractor).reads

    def adapt_means(self, statistics: Batch) -> Array:
        extractor = self.part(EigenvoiceExtractor)
        return extractor.subspace.compute_means(extractor.apply(statistics)["raw"])
