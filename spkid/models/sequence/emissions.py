"""The emission densities of a hidden Markov model: a diagonal Gaussian mixture for each state.

The S states have M Gaussians each. All G = S × M are indexed state by state, so that their statistics have
the shape of one large mixture's, and the same functions adapt them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices
from spkid.models.gmm import em
from spkid.models.gmm.mixture import (
    CPU_CACHE_ELEMENTS,
    BaumWelchStatistics,
    Gmm,
    expand_frames,
    log_sum_exp,
    split_moments,
)
from spkid.models.sequence.jit import compile_lazily
from spkid.models.sequence.viterbi import DecodingGraph, ViterbiPath
from spkid.ragged_offsets import concatenate_with_offsets

MIN_POSTERIOR = 1e-6
"""Smaller posteriors are pruned from the statistics."""
MIN_BLOCK_FRAMES = 128


@dataclass(frozen=True)
class EmissionModel:
    """The Gaussian mixtures of all the states. Gaussians of weight 0 pad the smaller mixtures."""

    weights: Array
    """[S, M]"""
    means: Array
    """[G, D]"""
    variances: Array
    """[G, D]"""

    @classmethod
    def from_arrays(cls, arrays: Batch) -> EmissionModel:
        """Read the arrays that `to_arrays` names, and ignore any others."""
        return cls(arrays["weights"], arrays["means"], arrays["variances"])

    @classmethod
    def from_gmms(cls, gmms: Sequence[Gmm]) -> EmissionModel:
        """Make one state from each diagonal mixture."""
        mixture_size = max(gmm.component_count for gmm in gmms)
        indices = np.arange(mixture_size)
        return cls(
            np.stack([np.pad(gmm.weights, (0, mixture_size - gmm.component_count)) for gmm in gmms]),
            np.concatenate([gmm.means.take(indices, 0, mode="wrap") for gmm in gmms]),
            np.concatenate([gmm.variances.take(indices, 0, mode="wrap") for gmm in gmms]),
        )

    def to_arrays(self) -> Arrays:
        """Return the parameters under the names that archives use."""
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    def with_means(self, means: Array) -> EmissionModel:
        """Return a copy with other `means` [G, D]."""
        return EmissionModel(self.weights, means, self.variances)

    def get_gaussian_slice(self, state: int) -> slice:
        """Return the indices of one state's M Gaussians among all G."""
        mixture_size = self.weights.shape[1]
        return slice(state * mixture_size, (state + 1) * mixture_size)

    @cached_property
    def _coefficients(self) -> Array:
        """`Gmm.coefficients` as [S, M, terms]."""
        coefficients = Gmm(self.weights.ravel(), self.means, self.variances).coefficients
        return np.ascontiguousarray(coefficients.T).reshape(*self.weights.shape, -1)

    def compute_log_likelihoods(self, frames: Array) -> Array:
        """Return the log-likelihood [T, S] of each of `frames` [T, D] in each state."""
        state_count, mixture_size = self.weights.shape
        gaussian_count = self.weights.size
        # With states on the last axis, the sum over a mixture adds contiguous rows.
        coefficients = self._coefficients.transpose(2, 1, 0).reshape(-1, gaussian_count)
        log_likelihoods = np.empty((len(frames), state_count), np.float32)
        block_size = max(CPU_CACHE_ELEMENTS // gaussian_count, MIN_BLOCK_FRAMES)
        for block in make_batch_slices(len(frames), block_size):
            log_joint = expand_frames(frames[block], full_covariance=False) @ coefficients
            log_likelihoods[block] = log_sum_exp(log_joint.reshape(-1, mixture_size, state_count), 1)
        return log_likelihoods

    def compute_utterance_log_likelihoods(self, utterances: Sequence[Array] | Array) -> list[Array]:
        """Return `compute_log_likelihoods` of each utterance, from one call on all their frames."""
        frames, offsets = concatenate_with_offsets(utterances)
        return offsets.split(self.compute_log_likelihoods(frames))

    def decode_utterances(
        self, graph: DecodingGraph, utterances: Sequence[Array] | Array
    ) -> list[ViterbiPath]:
        """Return the best path through `graph` for each utterance's frames [T, D]."""
        return list(map(graph.decode_viterbi, self.compute_utterance_log_likelihoods(utterances)))

    def accumulate_statistics(
        self, frames: Array, alignment: Array, second_order: bool = False
    ) -> BaumWelchStatistics:
        """Return the statistics of all G Gaussians, given the state `alignment` [T] of `frames` [T, D]."""
        dim = self.means.shape[1]
        moments = np.zeros((*self.weights.shape, 1 + dim * (2 if second_order else 1)))
        terms = expand_frames(frames, full_covariance=False)
        log_likelihood = _accumulate_moments(terms, alignment.astype(np.int64), self._coefficients, moments)
        statistics = split_moments(moments.reshape(len(self.means), -1), dim, full_covariance=False)
        statistics["log_likelihood"] = np.array(log_likelihood)
        return statistics

    def run_m_step(
        self, statistics: BaumWelchStatistics, variance_floor: Array, max_mixture_size: int
    ) -> EmissionModel:
        """Return the maximum-likelihood model for second-order `statistics`.

        Each mixture is split up to `max_mixture_size` Gaussians, as far as its frames support. A state with
        too few frames for one Gaussian is left unchanged.
        """
        gmms = []
        for state, weights in enumerate(self.weights):
            gaussians = np.flatnonzero(weights) + self.get_gaussian_slice(state).start
            counts = statistics["counts"][gaussians]
            frame_count = counts.sum()
            if frame_count < em.MIN_FRAMES_PER_GAUSSIAN:
                gmms.append(Gmm(weights[weights != 0], self.means[gaussians], self.variances[gaussians]))
                continue
            state_statistics = BaumWelchStatistics(
                counts=counts, sums=statistics["sums"][gaussians], squares=statistics["squares"][gaussians]
            )
            gmm = em.run_m_step(state_statistics, variance_floor)
            mixture_size = min(max_mixture_size, int(frame_count / em.MIN_FRAMES_PER_GAUSSIAN))
            gmms.append(em.split_components(gmm, mixture_size))
        return EmissionModel.from_gmms(gmms)


@compile_lazily
def _accumulate_moments(terms: Array, alignment: Array, coefficients: Array, moments: Array) -> float:
    """Add each frame's posterior-weighted terms to `moments` [S, M, terms]. Return the log-likelihood."""
    mixture_size, term_count = coefficients.shape[1:]
    joint = np.empty(mixture_size, np.float32)
    log_likelihood = 0.0
    for frame in range(len(terms)):
        state = alignment[frame]
        frame_terms = terms[frame]
        max_log_joint = np.float32(-np.inf)
        for gaussian in range(mixture_size):
            log_joint = np.float32(0)
            for term in range(term_count):
                log_joint += coefficients[state, gaussian, term] * frame_terms[term]
            joint[gaussian] = log_joint
            max_log_joint = max(max_log_joint, log_joint)
        total = 0.0
        for gaussian in range(mixture_size):
            joint[gaussian] = np.exp(joint[gaussian] - max_log_joint)
            total += joint[gaussian]
        log_likelihood += max_log_joint + np.log(total)
        for gaussian in range(mixture_size):
            posterior = joint[gaussian] / total
            if posterior > MIN_POSTERIOR:
                for term in range(moments.shape[2]):
                    moments[state, gaussian, term] += posterior * frame_terms[term]
    return log_likelihood


def align_uniformly(state_count: int, frame_count: int) -> Array:
    """Return the flat-start alignment [frame_count], which gives each state in turn an equal duration."""
    return np.arange(frame_count) * state_count // frame_count
