"""Speaker-independent monophone HMMs, by Viterbi training from a flat start."""

import logging
from functools import cached_property, partial
from typing import Annotated, Literal, NamedTuple, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch, ragged
from spkid.core.data import Data
from spkid.core.method import Method, NoSettings, Passes, Step
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.models.gmm import em
from spkid.models.gmm.mixture import BaumWelchStatistics
from spkid.models.phones import graphs
from spkid.models.phones.graphs import OPTIONAL_SILENCE, STATES_PER_PHONE
from spkid.models.phones.transcripts import PHONE_SETS
from spkid.models.sequence.emissions import EmissionModel, align_uniformly

log = logging.getLogger(__name__)

FLAT_START_FRAMES = 50_000
FLAT_START_ITERATIONS = 10
ITERATIONS_PER_SPLIT = 3
MINUTES_PER_GAUSSIAN = 5
"""While the mixtures grow, an iteration uses this much speech for each Gaussian of a state."""
MIN_ITERATION_MINUTES = 20
VARIANCE_FLOOR_RATIO = 0.01
UTTERANCE_BATCH_SIZE = 32


class PhoneSettings(Section, frozen=True):
    """For `spkid adapt-phones`: context-independent (monophone) HMMs of three states."""

    labels: Annotated[
        Literal["auto", "cmudict", "timit"],
        doc("Source of the phone labels. auto: TIMIT's .PHN files if there are any, else the words."),
    ] = "auto"
    gaussians: Annotated[int, doc("Maximum Gaussians per state.", ge=1, le=256)] = 16
    passes: Annotated[int, doc("Final training iterations, over all the background.", ge=1, le=100)] = 1


class PhoneHmmStatistics(BaumWelchStatistics):
    """The accumulators of one iteration of Viterbi training."""

    visits: Array
    """The number of times that each state is entered [S]."""
    pairs: Array
    """The phone bigram counts."""


class _TrainingIteration(NamedTuple):
    mixture_size: int
    speech_minutes: float


def force_align(emissions: EmissionModel, self_loop_probabilities: Array, batch: Batch) -> list[Array]:
    """Return each utterance's state alignment [T] to its transcript, the column `phones`."""
    alignments = []
    utterance_scores = emissions.compute_utterance_log_likelihoods(batch["frames"])
    for utterance, transcript, log_likelihoods in zip(batch["utterance"], batch["phones"], utterance_scores):
        graph = graphs.build_transcript_graph(transcript, self_loop_probabilities)
        path = graph.decode_viterbi(log_likelihoods)
        if path.score == -np.inf:
            raise SpkidError(
                f"{utterance} has {len(log_likelihoods)} frames, too few for the phones of its transcript. "
                "Check the transcript, and that features.vad is null."
            )
        alignments.append(graph.node_states[path.nodes].astype(np.int16))
    return alignments


def _align_flat_start(batch: Batch) -> list[Array]:
    """Return alignments of equal state durations, with optional silence only at the two ends."""
    alignments = []
    for transcript, frames in zip(batch["phones"], batch["frames"]):
        is_included = transcript != OPTIONAL_SILENCE
        is_included[[0, -1]] = True
        states = graphs.expand_to_states(transcript[is_included])
        alignments.append(states[align_uniformly(len(states), len(frames))])
    return alignments


def _accumulate_batch(
    emissions: EmissionModel, self_loop_probabilities: Array | None, batch: Batch
) -> Arrays:
    """Return the `PhoneHmmStatistics` of a batch. The first iteration has no `self_loop_probabilities`."""
    if self_loop_probabilities is None:
        alignments = _align_flat_start(batch)
    else:
        alignments = force_align(emissions, self_loop_probabilities, batch)
    state_count = len(emissions.weights)
    frame_states = np.concatenate(alignments)
    statistics = PhoneHmmStatistics(
        **emissions.accumulate_statistics(np.concatenate(batch["frames"]), frame_states, second_order=True),
        visits=np.bincount(graphs.collapse_repeats(frame_states), minlength=state_count),
        pairs=graphs.count_bigrams(map(graphs.extract_phones, alignments), state_count // STATES_PER_PHONE),
    )
    return cast(Arrays, statistics)


class PhoneRecognizer(Method[PhoneSettings]):
    """Trains the phone HMMs and the phone bigram."""

    name = "phones"
    Settings = PhoneSettings
    learns = "phone-models"

    @cached_property
    def emissions(self) -> EmissionModel:
        """The speaker-independent emission densities."""
        return EmissionModel.from_arrays(self.params)

    @property
    def self_loop_probabilities(self) -> Array:
        """Each state's probability of repeating [S]."""
        return self.params["stay"]

    def align_batch(self, batch: Batch) -> list[Array]:
        """Return each utterance's forced alignment [T] under the trained model."""
        return force_align(self.emissions, self.self_loop_probabilities, batch)

    def _initialize_flat_start(self, data: Data) -> Arrays:
        """Return the arrays of a model with the global Gaussian in every state, and its variance floor."""
        frames = sample_frames(data, FLAT_START_FRAMES, self.seed)
        variance_floor = em.compute_variance_floor(frames, VARIANCE_FLOOR_RATIO)
        state_count = STATES_PER_PHONE * len(PHONE_SETS[self.settings.labels].phones)
        emissions = EmissionModel.from_gmms([em.fit_single_gaussian(frames, variance_floor)] * state_count)
        return {**emissions.to_arrays(), "floor": variance_floor}

    def _make_schedule(self) -> list[_TrainingIteration]:
        """Double the mixtures on growing samples of the speech, then iterate over all of it."""
        final_size = self.settings.gaussians
        sizes = [1] * FLAT_START_ITERATIONS
        while sizes[-1] < final_size:
            sizes += [min(2 * sizes[-1], final_size)] * ITERATIONS_PER_SPLIT
        schedule = [
            _TrainingIteration(size, max(MIN_ITERATION_MINUTES, MINUTES_PER_GAUSSIAN * size))
            for size in sizes
        ]
        return schedule + [_TrainingIteration(final_size, np.inf)] * self.settings.passes

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Return the emission arrays, the self-loop probabilities `stay`, `counts` [G] and `bigram`."""
        initial_params = passes.run_once(partial(self._initialize_flat_start, data))
        emissions = EmissionModel.from_arrays(initial_params)
        self_loop_probabilities = None
        schedule = self._make_schedule()
        utterances_per_minute = 60 / data.column("seconds").mean()
        curve = []
        for number, iteration in enumerate(schedule, 1):
            sample_size = int(min(iteration.speech_minutes * utterances_per_minute + 1, data.count))
            sample = data.spread(sample_size, self.seed + number)
            accumulate = partial(_accumulate_batch, emissions, self_loop_probabilities)
            totals = passes.total(accumulate, sample, sample.blocks(UTTERANCE_BATCH_SIZE))
            statistics = cast(PhoneHmmStatistics, totals)
            curve.append(statistics["log_likelihood"] / statistics["counts"].sum())
            log.info("phones: pass %d of %d, log-likelihood per frame %.3f", number, len(schedule), curve[-1])

            state_occupancies = statistics["counts"].reshape(emissions.weights.shape).sum(1)
            self_loop_probabilities = (state_occupancies - statistics["visits"] + 1) / (state_occupancies + 2)
            next_iteration = schedule[min(number, len(schedule) - 1)]
            emissions = emissions.run_m_step(statistics, initial_params["floor"], next_iteration.mixture_size)
        return {
            **emissions.to_arrays(),
            "stay": np.asarray(self_loop_probabilities),
            "counts": (state_occupancies[:, None] * emissions.weights).ravel(),
            "bigram": graphs.estimate_bigram(statistics["pairs"]),
            "curve.Phone HMM log-likelihood per frame": np.array(curve),
        }


class ForcedAlignmentStep(Step[NoSettings]):
    """Writes `alignments`: the HMM state of each frame, given the transcript."""

    name = "phone-alignment"
    writes = ("alignments",)
    uses = (PhoneRecognizer,)

    def apply(self, batch: Batch) -> Arrays:
        return {"alignments": ragged(self.part(PhoneRecognizer).align_batch(batch))}
