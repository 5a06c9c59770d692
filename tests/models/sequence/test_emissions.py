"""HMM emission densities and Viterbi decoding."""

import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM

from spkid.models.gmm.mixture import Gmm
from spkid.models.sequence.emissions import EmissionModel
from spkid.models.sequence.viterbi import DecodingGraph

STATE_COUNT = 4
MIXTURE_SIZE = 3
FEATURE_DIM = 5


@pytest.fixture
def emissions():
    rng = np.random.default_rng(0)
    shape = (STATE_COUNT * MIXTURE_SIZE, FEATURE_DIM)
    weights = rng.dirichlet(np.ones(MIXTURE_SIZE), STATE_COUNT)
    return EmissionModel(weights, rng.normal(size=shape), rng.uniform(0.5, 2, shape))


@pytest.fixture
def frames():
    return np.random.default_rng(1).normal(size=(300, FEATURE_DIM)).astype(np.float32)


@pytest.mark.parametrize(
    "topology",
    [np.ones((STATE_COUNT, STATE_COUNT)), np.eye(STATE_COUNT) + np.eye(STATE_COUNT, k=1)],
    ids=["ergodic", "left-to-right"],
)
def test_decode_viterbi_matches_hmmlearn(emissions, frames, topology):
    start_probabilities = topology[0] / topology[0].sum()
    transitions = topology * np.random.default_rng(2).uniform(0.1, 1, topology.shape)
    transitions /= transitions.sum(1, keepdims=True)
    graph = DecodingGraph.from_transition_matrix(start_probabilities, transitions, np.ones(STATE_COUNT))

    path = graph.decode_viterbi(emissions.compute_log_likelihoods(frames))

    reference = GMMHMM(STATE_COUNT, MIXTURE_SIZE)
    reference.startprob_ = start_probabilities
    reference.transmat_ = transitions
    reference.weights_ = emissions.weights
    reference.means_ = emissions.means.reshape(STATE_COUNT, MIXTURE_SIZE, FEATURE_DIM)
    reference.covars_ = emissions.variances.reshape(STATE_COUNT, MIXTURE_SIZE, FEATURE_DIM)
    expected_score, expected_states = reference.decode(frames)
    assert path.score == pytest.approx(expected_score, rel=1e-5)
    np.testing.assert_array_equal(path.nodes, expected_states)


def test_left_to_right_graph_requires_every_state():
    graph = DecodingGraph.make_left_to_right(3)
    log_likelihoods = np.tile([0.0, -5, -9], (5, 1))

    path = graph.decode_viterbi(log_likelihoods)

    assert path.score == -14
    assert path.nodes.tolist() == [0, 0, 0, 1, 2]
    assert graph.decode_viterbi(log_likelihoods[:2]).score == -np.inf


def test_accumulate_statistics_matches_per_state_gmms(emissions, frames):
    alignment = np.random.default_rng(3).integers(STATE_COUNT, size=len(frames))

    statistics = emissions.accumulate_statistics(frames, alignment, second_order=True)

    expected_log_likelihood = 0
    for state in range(STATE_COUNT):
        gaussians = emissions.get_gaussian_slice(state)
        gmm = Gmm(emissions.weights[state], emissions.means[gaussians], emissions.variances[gaussians])
        expected = gmm.accumulate_statistics(frames[alignment == state], second_order=True)
        expected_log_likelihood += expected["log_likelihood"]
        for name in ("counts", "sums", "squares"):
            np.testing.assert_allclose(statistics[name][gaussians], expected[name], atol=1e-3)
    assert statistics["log_likelihood"] == pytest.approx(expected_log_likelihood, rel=1e-5)


def test_run_m_step_splits_only_states_with_enough_frames(emissions, frames):
    alignment = np.repeat([0, 1, 2], [195, 100, 5])
    statistics = emissions.accumulate_statistics(frames, alignment, second_order=True)

    updated = emissions.run_m_step(statistics, np.full(FEATURE_DIM, 0.01), max_mixture_size=8)

    mixture_sizes = np.count_nonzero(updated.weights, axis=1)
    assert mixture_sizes[0] == 8
    assert mixture_sizes[2] == MIXTURE_SIZE
    np.testing.assert_allclose(
        updated.compute_log_likelihoods(frames)[:, 2:],
        emissions.compute_log_likelihoods(frames)[:, 2:],
        rtol=1e-5,
    )
