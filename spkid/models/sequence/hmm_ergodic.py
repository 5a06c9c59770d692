"""An ergodic HMM, in which any state can follow any other, for text-independent scoring."""

from functools import cached_property, partial
from typing import Annotated, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch, group_rows
from spkid.core.data import Data
from spkid.core.method import Passes, Scorer
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section, Size, doc, fit_size, get_max_size
from spkid.models.gmm import em
from spkid.models.gmm.adaptation import map_adapt_means
from spkid.models.gmm.gmm_ubm import average_frame_scores
from spkid.models.gmm.mixture import BaumWelchStatistics, Gmm
from spkid.models.sequence.emissions import EmissionModel
from spkid.models.sequence.viterbi import DecodingGraph
from spkid.ragged_offsets import RaggedOffsets

INITIAL_FRAMES_PER_GAUSSIAN = 300
INITIAL_EM_ITERATIONS = 4
VARIANCE_FLOOR_RATIO = 0.01
UTTERANCE_BATCH_SIZE = 32


class ErgodicHmmSettings(Section, frozen=True):
    """The likelihood ratio of a speaker's adapted ergodic HMM against the background's, on its alignment."""

    states: Annotated[Size, doc("HMM states: broad acoustic classes.", ge=1, le=256)] = "up to 8"
    gaussians: Annotated[Size, doc("Maximum Gaussians per state.", ge=1, le=1024)] = "up to 32"
    passes: Annotated[int, doc("Viterbi training iterations.", ge=1, le=100)] = 4
    utterances: Annotated[int, doc("Maximum training utterances, sampled evenly over speakers.", ge=1)] = 1000
    relevance: Annotated[float, doc("MAP relevance factor, in frames.", gt=0)] = 4.0


class ErgodicHmmStatistics(BaumWelchStatistics):
    """The accumulators of one iteration of Viterbi training."""

    moves: Array
    """The transition counts [from state, to state]."""


def _align_utterances(emissions: EmissionModel, transitions: Array, utterances: Array) -> list[Array]:
    """Return each utterance's Viterbi alignment [T], which may start and end in any state."""
    any_state = np.ones(len(transitions))
    graph = DecodingGraph.from_transition_matrix(any_state, transitions, any_state)
    return [path.nodes for path in emissions.decode_utterances(graph, utterances)]


def _accumulate_batch(emissions: EmissionModel, transitions: Array, batch: Batch) -> Arrays:
    """Return the `ErgodicHmmStatistics` of a batch."""
    alignments = _align_utterances(emissions, transitions, batch["frames"])
    transition_counts = np.zeros(transitions.shape)
    for alignment in alignments:
        np.add.at(transition_counts, (alignment[:-1], alignment[1:]), 1)
    frames = np.concatenate(batch["frames"])
    statistics = emissions.accumulate_statistics(frames, np.concatenate(alignments), second_order=True)
    return cast(Arrays, ErgodicHmmStatistics(**statistics, moves=transition_counts))


class ErgodicHmmScorer(Scorer[ErgodicHmmSettings]):
    """Models a speaker as the background HMM with MAP-adapted means."""

    name = "hmm-ergodic"
    Settings = ErgodicHmmSettings
    learns = "hmm"

    @cached_property
    def _emissions(self) -> EmissionModel:
        return EmissionModel.from_arrays(self.params)

    def _initialize_emissions(self, data: Data) -> Arrays:
        """Partition the frames by a mixture with a component for each state, and fit a GMM to each part."""
        settings = self.settings
        requested_gaussians = get_max_size(settings.states) * get_max_size(settings.gaussians)
        frames = sample_frames(data, requested_gaussians * INITIAL_FRAMES_PER_GAUSSIAN, self.seed)
        max_gaussians = em.count_supported_gaussians(len(frames))
        reason = f"there are {len(frames):,} frames"
        state_count = fit_size(settings.states, max_gaussians, f"{self.name}.states", reason)
        mixture_size = fit_size(
            settings.gaussians, max_gaussians // state_count, f"{self.name}.gaussians", reason
        )
        variance_floor = em.compute_variance_floor(frames, VARIANCE_FLOOR_RATIO)

        def train_gmm(frames: Array, component_count: int) -> Gmm:
            return em.train_by_splitting(
                frames, component_count, variance_floor, INITIAL_EM_ITERATIONS, INITIAL_FRAMES_PER_GAUSSIAN
            )

        frame_states = train_gmm(frames, state_count).compute_log_joint(frames).argmax(1)
        gmms = [
            train_gmm(frames[rows], min(mixture_size, em.count_supported_gaussians(len(rows))))
            for rows in group_rows(frame_states)
        ]
        return {**EmissionModel.from_gmms(gmms).to_arrays(), "floor": variance_floor}

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Train the background HMM by Viterbi training, with add-one smoothing of the transitions."""
        initial_params = passes.run_once(partial(self._initialize_emissions, data))
        emissions = EmissionModel.from_arrays(initial_params)
        state_count, mixture_size = emissions.weights.shape
        transitions = np.full((state_count, state_count), 1 / state_count)
        data = data.spread(self.settings.utterances, self.seed)
        blocks = data.blocks(UTTERANCE_BATCH_SIZE)
        curve = []
        for _ in range(self.settings.passes):
            totals = passes.total(partial(_accumulate_batch, emissions, transitions), data, blocks)
            statistics = cast(ErgodicHmmStatistics, totals)
            curve.append(statistics["log_likelihood"] / statistics["counts"].sum())
            emissions = emissions.run_m_step(statistics, initial_params["floor"], mixture_size)
            smoothed_counts = statistics["moves"] + 1
            transitions = smoothed_counts / smoothed_counts.sum(1, keepdims=True)
        return {
            **emissions.to_arrays(),
            "transitions": transitions,
            "curve.HMM log-likelihood per frame": np.array(curve),
        }

    def _align_frames(self, utterances: Array) -> tuple[Array, Array]:
        """Return the concatenated frames [T, D], and their alignment [T] under the background HMM."""
        alignments = _align_utterances(self._emissions, self.params["transitions"], utterances)
        return np.concatenate(utterances), np.concatenate(alignments)

    def enrol_one(self, utterances: Batch) -> Arrays:
        background = self._emissions
        statistics = background.accumulate_statistics(*self._align_frames(utterances["frames"]))
        relevance = self.settings.relevance
        means = map_adapt_means(background.means, statistics["counts"], statistics["sums"], relevance)
        return {"means": means.astype(np.float32)}

    def score(self, models: Batch, tests: Batch) -> Array:
        background = self._emissions
        model_count = len(models["means"])
        frames, alignment = self._align_frames(tests["frames"])
        frame_llrs = np.empty((len(frames), model_count), np.float32)
        for rows in group_rows(alignment):
            state = alignment[rows[0]]
            gaussians = background.get_gaussian_slice(state)
            # One product scores this state in every model: index 0 is the background, then the speakers.
            state_models = EmissionModel(
                np.tile(background.weights[state], (1 + model_count, 1)),
                np.concatenate([background.means[gaussians], *models["means"][:, gaussians]]),
                np.tile(background.variances[gaussians], (1 + model_count, 1)),
            )
            log_likelihoods = state_models.compute_log_likelihoods(frames[rows])
            frame_llrs[rows] = log_likelihoods[:, 1:] - log_likelihoods[:, :1]
        return average_frame_scores(frame_llrs, RaggedOffsets.from_arrays(tests["frames"]))
