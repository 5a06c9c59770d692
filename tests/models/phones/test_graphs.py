"""Phone decoding graphs, the bigram and the edit distance."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.models.phones import graphs
from spkid.models.phones.graphs import OPTIONAL_SILENCE, SILENCE

STATE_COUNT = 9
SELF_LOOP_PROBABILITIES = np.full(STATE_COUNT, 0.5)
PHONE_SEQUENCES = st.lists(st.integers(0, 3), max_size=8)


def simulate_log_likelihoods(phones):
    """Return two frames for each state of `phones`, which no other state fits."""
    alignment = graphs.expand_to_states(np.array(phones)).repeat(2)
    return np.where(np.eye(STATE_COUNT)[alignment], 0, -100)


def decode_phones(graph, log_likelihoods):
    path = graph.decode_viterbi(log_likelihoods)
    return graphs.extract_phones(graph.node_states[path.nodes]).tolist()


@given(PHONE_SEQUENCES, PHONE_SEQUENCES)
def test_compute_edit_distance_matches_recursive_definition(reference, hypothesis):
    @cache
    def compute_prefix_distance(i, j):
        if not i or not j:
            return i + j
        return min(
            compute_prefix_distance(i - 1, j) + 1,
            compute_prefix_distance(i, j - 1) + 1,
            compute_prefix_distance(i - 1, j - 1) + (reference[i - 1] != hypothesis[j - 1]),
        )

    distance = graphs.compute_edit_distance(np.array(reference, int), np.array(hypothesis, int))
    assert distance == compute_prefix_distance(len(reference), len(hypothesis))


@pytest.mark.parametrize(("leading", "middle", "trailing"), list(product([[], [SILENCE]], repeat=3)))
def test_transcript_graph_skips_optional_silences(leading, middle, trailing):
    transcript = np.array([OPTIONAL_SILENCE, 1, OPTIONAL_SILENCE, 1, 2, OPTIONAL_SILENCE])
    graph = graphs.build_transcript_graph(transcript, SELF_LOOP_PROBABILITIES)
    phones = [*leading, 1, *middle, 1, 2, *trailing]
    assert decode_phones(graph, simulate_log_likelihoods(phones)) == phones


def test_phone_loop_graph_decodes_any_order_with_bigram_score():
    bigram = np.random.default_rng(0).dirichlet(np.ones(4), 4)
    graph = graphs.build_phone_loop_graph(
        bigram, SELF_LOOP_PROBABILITIES, bigram_weight=2, insertion_penalty=1
    )
    phones = [2, 2, 0, 1]
    log_likelihoods = simulate_log_likelihoods(phones)

    boundary = 3
    language_score = (2 * np.log(bigram[[boundary, *phones], [*phones, boundary]]) - 1).sum()
    transition_score = (len(log_likelihoods) - 1) * np.log(0.5)
    assert decode_phones(graph, log_likelihoods) == phones
    assert graph.decode_viterbi(log_likelihoods).score == pytest.approx(language_score + transition_score)


def test_estimate_bigram_favors_observed_pairs_and_smooths_unobserved():
    bigram = graphs.estimate_bigram(graphs.count_bigrams([np.array([1, 0])] * 5, phone_count=3))

    boundary = 3
    np.testing.assert_allclose(bigram.sum(1), 1)
    assert bigram.min() > 0
    assert bigram.argmax(1)[[boundary, 1, 0]].tolist() == [1, 0, boundary]
