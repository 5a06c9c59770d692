"""Viterbi decoding over a sparse graph of HMM states."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.models.sequence.jit import compile_lazily


class ViterbiPath(NamedTuple):
    """The best path through a graph."""

    score: float
    """Its total log-probability. If no path fits the frames, this is -inf and `nodes` is meaningless."""
    nodes: Array
    """The node of each frame [T]."""


@dataclass(frozen=True)
class DecodingGraph:
    """Nodes that each emit from one HMM state, and their arcs, sorted by target node.

    Scores are log-probabilities, and -inf forbids a choice.
    """

    node_states: Array
    """The state that each node emits from [nodes]."""
    start_scores: Array
    """[nodes]"""
    end_scores: Array
    """[nodes]"""
    arc_offsets: Array
    """[nodes + 1]: the arcs into node n are those from `arc_offsets[n]` to `arc_offsets[n + 1]`."""
    arc_sources: Array
    """[arcs]"""
    arc_scores: Array
    """[arcs]"""

    @classmethod
    def from_arcs(
        cls,
        node_states: Array,
        start_scores: Array,
        end_scores: Array,
        arc_sources: Array,
        arc_targets: Array,
        arc_scores: Array,
    ) -> DecodingGraph:
        """Build the graph from arcs in any order."""
        order = np.argsort(arc_targets, kind="stable")
        arc_offsets = np.searchsorted(arc_targets[order], np.arange(len(node_states) + 1))
        return cls(
            node_states.astype(np.uint32),
            start_scores.astype(np.float64),
            end_scores.astype(np.float64),
            arc_offsets.astype(np.uint32),
            arc_sources[order].astype(np.uint32),
            arc_scores[order].astype(np.float64),
        )

    @classmethod
    def from_transition_matrix(
        cls, start_probabilities: Array, transitions: Array, end_probabilities: Array
    ) -> DecodingGraph:
        """Build one node for each of S states, from the probabilities [S], [from, to] and [S]."""
        sources, targets = np.nonzero(transitions)
        with np.errstate(divide="ignore"):
            start_scores = np.log(start_probabilities)
            end_scores = np.log(end_probabilities)
        arc_scores = np.log(transitions[sources, targets])
        return cls.from_arcs(
            np.arange(len(transitions)), start_scores, end_scores, sources, targets, arc_scores
        )

    @classmethod
    def make_left_to_right(cls, state_count: int) -> DecodingGraph:
        """Build a graph that visits every state in order.

        All the paths of one length are equally likely, so every arc has the score 0.
        """
        identity = np.eye(state_count)
        return cls.from_transition_matrix(identity[0], identity + np.eye(state_count, k=1), identity[-1])

    def decode_viterbi(self, log_likelihoods: Array) -> ViterbiPath:
        """Return the best path for the states' `log_likelihoods` [T, S]."""
        score, nodes = _run_viterbi(
            np.ascontiguousarray(log_likelihoods, np.float32),
            self.node_states,
            self.start_scores,
            self.end_scores,
            self.arc_offsets,
            self.arc_sources,
            self.arc_scores,
        )
        return ViterbiPath(score, nodes)


@compile_lazily
def _run_viterbi(
    log_likelihoods: Array,
    node_states: Array,
    start_scores: Array,
    end_scores: Array,
    arc_offsets: Array,
    arc_sources: Array,
    arc_scores: Array,
) -> tuple[float, Array]:
    frame_count = len(log_likelihoods)
    node_count = len(node_states)
    trellis = np.empty((frame_count, node_count))
    for node in range(node_count):
        trellis[0, node] = start_scores[node] + log_likelihoods[0, node_states[node]]
    for frame in range(1, frame_count):
        previous_scores = trellis[frame - 1]
        frame_log_likelihoods = log_likelihoods[frame]
        for node in range(node_count):
            best_score = -np.inf
            for arc in range(arc_offsets[node], arc_offsets[node + 1]):
                best_score = max(best_score, previous_scores[arc_sources[arc]] + arc_scores[arc])
            trellis[frame, node] = best_score + frame_log_likelihoods[node_states[node]]

    path = np.zeros(frame_count, np.int64)
    path_score = -np.inf
    for node in range(node_count):
        score = trellis[-1, node] + end_scores[node]
        if score > path_score:
            path[-1] = node
            path_score = score

    # Recomputing the best arc along the best path is cheaper than storing a back pointer for every node.
    for frame in range(frame_count - 2, -1, -1):
        next_node = path[frame + 1]
        best_score = -np.inf
        for arc in range(arc_offsets[next_node], arc_offsets[next_node + 1]):
            score = trellis[frame, arc_sources[arc]] + arc_scores[arc]
            if score > best_score:
                path[frame] = arc_sources[arc]
                best_score = score
    return path_score, path
