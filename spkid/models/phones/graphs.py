"""Decoding graphs of three-state phone HMMs, the phone bigram, and the edit distance.

Phone p has the states 3p to 3p + 2, and phone 0 is silence. `self_loop_probabilities` has one value for each
state. In a bigram [P + 1, P + 1] of P phones, the last index stands for the start and end of an utterance.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.models.sequence.jit import compile_lazily
from spkid.models.sequence.viterbi import DecodingGraph

STATES_PER_PHONE = 3
SILENCE = 0
OPTIONAL_SILENCE = -1
"""In a transcript, a silence that the alignment may skip. Two are never adjacent."""


class _PhoneArcs(NamedTuple):
    """Transitions between positions in a sequence of phones."""

    sources: Array
    targets: Array
    scores: Array


def expand_to_states(phones: Array) -> Array:
    """Return the HMM states of `phones`, in order. Optional silence has the states of silence."""
    first_states = STATES_PER_PHONE * np.where(phones == OPTIONAL_SILENCE, SILENCE, phones)
    return (first_states[:, None] + np.arange(STATES_PER_PHONE)).ravel()


def collapse_repeats(alignment: Array) -> Array:
    """Return one state for each run of equal states in `alignment` [T]."""
    return alignment[np.diff(alignment, prepend=-1) != 0]


def extract_phones(alignment: Array) -> Array:
    """Return the phone sequence of a state `alignment` [T]."""
    entered_states = collapse_repeats(alignment)
    return entered_states[entered_states % STATES_PER_PHONE == 0] // STATES_PER_PHONE


def _build_graph(
    phones: Array,
    self_loop_probabilities: Array,
    phone_start_scores: Array,
    phone_end_scores: Array,
    phone_arcs: _PhoneArcs,
) -> DecodingGraph:
    """Replace each position of a graph of `phones` by that phone's left-to-right HMM."""
    states = expand_to_states(phones)
    nodes = np.arange(len(states))
    loop_scores = np.log(self_loop_probabilities[states])
    exit_scores = np.log1p(-self_loop_probabilities[states])
    last_offset = STATES_PER_PHONE - 1
    inner_nodes = nodes[nodes % STATES_PER_PHONE < last_offset]
    exit_nodes = STATES_PER_PHONE * phone_arcs.sources + last_offset
    entry_nodes = STATES_PER_PHONE * phone_arcs.targets

    start_scores, end_scores = np.full((2, len(states)), -np.inf)
    start_scores[::STATES_PER_PHONE] = phone_start_scores
    end_scores[last_offset::STATES_PER_PHONE] = phone_end_scores
    # The arcs are the self-loops, then those within a phone, then those between phones.
    between_scores = exit_scores[exit_nodes] + phone_arcs.scores
    return DecodingGraph.from_arcs(
        states,
        start_scores,
        end_scores,
        arc_sources=np.concatenate([nodes, inner_nodes, exit_nodes]),
        arc_targets=np.concatenate([nodes, inner_nodes + 1, entry_nodes]),
        arc_scores=np.concatenate([loop_scores, exit_scores[inner_nodes], between_scores]),
    )


def build_transcript_graph(phones: Array, self_loop_probabilities: Array) -> DecodingGraph:
    """Return the graph for forced alignment: `phones` in order, with an arc past each optional silence."""
    is_optional = phones == OPTIONAL_SILENCE
    step_sources = np.arange(len(phones) - 1)
    skip_sources = np.flatnonzero(is_optional[1:-1])
    sources = np.concatenate([step_sources, skip_sources])
    targets = np.concatenate([step_sources + 1, skip_sources + 2])
    start_scores, end_scores = np.full((2, len(phones)), -np.inf)
    start_scores[: 1 + is_optional[0]] = 0
    end_scores[-1 - is_optional[-1] :] = 0
    phone_arcs = _PhoneArcs(sources, targets, np.zeros(len(sources)))
    return _build_graph(phones, self_loop_probabilities, start_scores, end_scores, phone_arcs)


def build_phone_loop_graph(
    bigram: Array, self_loop_probabilities: Array, bigram_weight: float, insertion_penalty: float
) -> DecodingGraph:
    """Return the graph for recognition, in which any phone can follow any other.

    Each phone scores `bigram_weight` times its bigram log-probability, minus `insertion_penalty`.
    """
    scores = bigram_weight * np.log(bigram) - insertion_penalty
    phone_count = len(bigram) - 1
    sources, targets = np.indices((phone_count, phone_count)).reshape(2, -1)
    phone_arcs = _PhoneArcs(sources, targets, scores[sources, targets])
    phones = np.arange(phone_count)
    return _build_graph(phones, self_loop_probabilities, scores[-1, :-1], scores[:-1, -1], phone_arcs)


def count_bigrams(sequences: Iterable[Array], phone_count: int) -> Array:
    """Return how often each phone follows each other, as [previous, next], including utterance boundaries."""
    boundary = phone_count
    counts = np.zeros((phone_count + 1, phone_count + 1))
    for phones in sequences:
        np.add.at(counts, (np.append(boundary, phones), np.append(phones, boundary)), 1)
    return counts


def estimate_bigram(counts: Array) -> Array:
    """Return the probabilities [previous, next] for `counts`, by Witten-Bell interpolation with unigrams."""
    unigram_counts = counts.sum(0) + 1
    unigram = unigram_counts / unigram_counts.sum()
    successor_counts = np.maximum(np.count_nonzero(counts, axis=1), 1)[:, None]
    return (counts + successor_counts * unigram) / (counts.sum(1, keepdims=True) + successor_counts)


@compile_lazily
def compute_edit_distance(reference: Array, hypothesis: Array) -> int:
    """Return the Levenshtein distance: the minimum number of substitutions, deletions and insertions."""
    costs = np.arange(len(hypothesis) + 1)
    for row in range(len(reference)):
        diagonal = costs[0]
        costs[0] = row + 1
        for column in range(len(hypothesis)):
            above = costs[column + 1]
            substitution_cost = diagonal + (reference[row] != hypothesis[column])
            costs[column + 1] = min(substitution_cost, above + 1, costs[column] + 1)
            diagonal = above
    return costs[-1]
