"""GMM-UBM scoring: log-likelihood ratios of adapted mixtures against the UBM, with top-N selection."""

from itertools import pairwise
from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices, ragged
from spkid.core.method import Scorer
from spkid.core.settings import Section, doc
from spkid.models.gmm.adaptation import AdaptationStep
from spkid.models.gmm.mixture import Gmm, expand_frames, log_sum_exp
from spkid.models.gmm.ubm import Ubm
from spkid.ragged_offsets import RaggedOffsets, concatenate_with_offsets

MAX_BLOCK_ELEMENTS = 1 << 21
"""Bounds frames × selected components × models in one block."""
MIN_BLOCK_FRAMES = 1024
MODEL_BATCH_SIZE = 128


def select_top_components(ubm: Gmm, frames: Array, top_n: int) -> tuple[Array, Array]:
    """Return the indices of each frame's most likely components, and their log(weight × density).

    Both results are [top_n, T].
    """
    components = np.empty((top_n, len(frames)), np.intp)
    top_log_joint = np.empty((top_n, len(frames)), np.float32)
    for block in ubm.make_frame_blocks(len(frames)):
        log_joint = ubm.compute_log_joint(frames[block])
        rows = np.arange(len(log_joint))
        for rank in range(top_n):  # A few calls of argmax are faster than a partition.
            best = log_joint.argmax(1)
            components[rank, block] = best
            top_log_joint[rank, block] = log_joint[rows, best]
            log_joint[rows, best] = -np.inf
    return components, top_log_joint


def compute_frame_llrs(ubm: Gmm, coefficients: Array, frames: Array, top_n: int) -> Array:
    """Return each frame's log-likelihood ratio [T, models] of each adapted model against the UBM.

    `coefficients` [C, terms, models] stacks the models' transposed `Gmm.coefficients`. Only the UBM's `top_n`
    most likely components are evaluated for a frame.
    """
    component_count, _, model_count = coefficients.shape
    top_n = min(top_n, component_count)
    llrs = np.empty((len(frames), model_count), np.float32)
    block_size = max(MAX_BLOCK_ELEMENTS // (top_n * model_count), MIN_BLOCK_FRAMES)
    # A component's log ratio to the UBM's is linear in the terms. With equal variances, x² cancels.
    ubm_coefficients = ubm.coefficients.T[:, :, None]
    linear_count = 1 + ubm.feature_dim
    has_ubm_variances = (coefficients[:, linear_count:] == ubm_coefficients[:, linear_count:]).all()
    term_count = linear_count if has_ubm_variances else None
    differences = coefficients[:, :term_count] - ubm_coefficients[:, :term_count]
    for block in make_batch_slices(len(frames), block_size):
        components, ubm_log_joint = select_top_components(ubm, frames[block], top_n)
        if has_ubm_variances:
            terms = np.column_stack([np.ones(components.shape[1], np.float32), frames[block]])
        else:
            terms = expand_frames(frames[block], ubm.has_full_covariance)
        # Grouping the (rank, frame) pairs by component makes the work one matrix product for each component.
        pair_order = np.argsort(components.ravel().astype(np.min_scalar_type(component_count)), kind="stable")
        group_ends = np.bincount(components.ravel(), minlength=component_count).cumsum()
        frame_order = pair_order % len(terms)
        sorted_ratios = np.empty((components.size, model_count), np.float32)
        for component, (start, end) in enumerate(pairwise([0, *group_ends.tolist()])):
            if start < end:
                component_terms = terms.take(frame_order[start:end], axis=0)
                np.matmul(component_terms, differences[component], out=sorted_ratios[start:end])
        sorted_indices = np.empty_like(pair_order)
        sorted_indices[pair_order] = np.arange(components.size)
        log_ratios = sorted_ratios.take(sorted_indices.reshape(components.shape), axis=0)
        log_posteriors = ubm_log_joint - log_sum_exp(ubm_log_joint, 0)
        log_ratios += log_posteriors[:, :, None]
        llrs[block] = log_sum_exp(log_ratios, 0)
    return llrs


def average_frame_scores(frame_scores: Array, offsets: RaggedOffsets) -> Array:
    """Return each utterance's float64 mean [utterances, models] of `frame_scores` [T, models]."""
    return offsets.compute_sums(frame_scores) / offsets.lengths[:, None]


class GmmUbmSettings(Section, frozen=True):
    """GMM-UBM: the log-likelihood ratio per frame of a speaker's adapted mixture against the UBM."""

    top: Annotated[int, doc("Top-N Gaussian selection: the UBM components scored for a frame.", ge=1)] = 5


class GmmUbmScorer(Scorer[GmmUbmSettings]):
    """Models a speaker as the UBM adapted to all the enrollment frames."""

    name = "gmm-ubm"
    Settings = GmmUbmSettings
    uses = (Ubm, AdaptationStep)

    def enrol_one(self, utterances: Batch) -> Arrays:
        adaptation = self.part(AdaptationStep)
        frames = ragged([np.concatenate(utterances["frames"])])
        statistics = self.part(Ubm).gmm.accumulate_utterance_statistics(frames, "squares" in adaptation.reads)
        adapted = adaptation.apply({"frames": frames, **statistics})
        return {name: column[0] for name, column in adapted.items()}

    def _build_speaker_gmm(self, models: Batch, row: int) -> Gmm:
        """Return the UBM with its adapted parameters replaced by those of one model."""
        adapted = {name: models[name][row] for name in self.part(AdaptationStep).writes}
        return Gmm.from_arrays(self.part(Ubm).gmm.to_arrays() | adapted)

    def score(self, models: Batch, tests: Batch) -> Array:
        ubm = self.part(Ubm).gmm
        frames, offsets = concatenate_with_offsets(tests["frames"])
        scores = []
        for block in make_batch_slices(len(models["means"]), MODEL_BATCH_SIZE):
            speaker_gmms = (self._build_speaker_gmm(models, row) for row in range(block.start, block.stop))
            coefficients = np.stack([gmm.coefficients.T for gmm in speaker_gmms], axis=2)
            frame_llrs = compute_frame_llrs(ubm, coefficients, frames, self.settings.top)
            scores.append(average_frame_scores(frame_llrs, offsets))
        return np.hstack(scores)
