"""Speaker adaptation of the phone recognizer by each method, and the phone errors that result."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Annotated, NamedTuple

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_text_column
from spkid.core.method import Method
from spkid.core.settings import Section, doc
from spkid.features.settings import FeatureSettings
from spkid.models.gmm.adaptation import map_adapt_means
from spkid.models.gmm.mllr import MllrEstimator
from spkid.models.phones import graphs
from spkid.models.phones.eigenvoices import PCA_SUBSPACE_NAME, PhoneEigenvoices
from spkid.models.phones.recognizer import PhoneRecognizer
from spkid.models.phones.transcripts import PHONE_SETS
from spkid.models.sequence.emissions import EmissionModel
from spkid.models.sequence.viterbi import DecodingGraph
from spkid.models.subspace.linear_subspace import Subspace, estimate_coordinates

type MeanEstimator = Callable[[Array, Array], Array]
"""Maps `counts` [1, G] and `sums` [1, G, D] to the adapted means [1, G, D]."""
ONE_SENTENCE = 0.0
"""The value of `seconds` that stands for adaptation on one sentence."""


class PhoneAdaptationSettings(Section, frozen=True):
    """For `spkid adapt-phones`: the adaptation to each speaker, and the test."""

    sentence: Annotated[
        float, doc("Adapt on the enrollment utterance whose duration is nearest to this, in seconds.", gt=0)
    ] = 5.0
    seconds: Annotated[
        tuple[float, ...], doc("The durations of adaptation speech that the plot compares, in seconds.")
    ] = (1.0, 3.0, 10.0, 30.0)
    test_seconds: Annotated[float, doc("Approximate seconds of test speech per speaker.", gt=0)] = 90.0
    voices: Annotated[tuple[int, ...], doc("The ranks that each subspace is truncated to.")] = (5, 10, 20, 50)
    prior: Annotated[float, doc("Prior precision of the coordinates; 0 is plain MLED.", ge=0)] = 5.0
    relevance: Annotated[float, doc("MAP relevance factor, in frames.", gt=0)] = 10.0
    mllr_prior: Annotated[float, doc("Pseudo-counts that shrink MLLR toward the identity.", ge=0)] = 500.0
    passes: Annotated[int, doc("Adaptation iterations, each on new posteriors.", ge=1, le=20)] = 3
    bigram_weight: Annotated[float, doc("Language model weight of the phone bigram.", ge=0)] = 7.0
    penalty: Annotated[float, doc("Phone insertion penalty.")] = -4.0

    def __post_init__(self) -> None:
        for value in (*self.seconds, *self.voices):
            if not 0 < value < 1e6:
                raise ValueError(f"seconds and voices take numbers above 0 and below 1,000,000, got {value}")


class AdaptationCondition(NamedTuple):
    """One way to adapt to a speaker. The field names are columns of the archive of errors."""

    method: str
    voices: int
    """The number of eigenvoices; 0 for a method without them."""
    supervised: bool
    seconds: float
    """The requested duration of adaptation speech, or `ONE_SENTENCE`."""
    used: float
    """The actual duration, in seconds."""


def _adapt_by_mled(subspace: Subspace, prior_precision: float, counts: Array, sums: Array) -> Array:
    return subspace.compute_means(estimate_coordinates(subspace, counts, sums, prior_precision))


class PhoneAdaptationEvaluator(Method[PhoneAdaptationSettings]):
    """Adapts the recognizer to a speaker in each condition, and counts its errors on that speaker's tests."""

    name = "phone-adaptation"
    Settings = PhoneAdaptationSettings
    uses = (PhoneRecognizer, PhoneEigenvoices)

    def count_errors(self, enrollment: Batch, tests: Batch) -> Arrays:
        """Return a row for each condition, for the one speaker of `enrollment` and `tests`.

        The columns are `speaker`, the fields of `AdaptationCondition`, the edit distance `errors`, and the
        number of reference `phones`.
        """
        references = [self._fold_for_scoring(phones) for phones in tests["phones"]]
        conditions = []
        error_counts = []
        for condition, emissions in self._iterate_adapted_models(enrollment):
            alignments = self._decode_phone_loop(emissions, tests["frames"])
            hypotheses = [self._fold_for_scoring(graphs.extract_phones(states)) for states in alignments]
            conditions.append(condition)
            error_counts.append(sum(map(graphs.compute_edit_distance, references, hypotheses)))
        methods, ranks, supervised, requested_seconds, used_seconds = zip(*conditions)
        return {
            "speaker": make_text_column([enrollment["speaker"][0]] * len(conditions)),
            "method": make_text_column(methods),
            "voices": np.array(ranks),
            "supervised": np.array(supervised),
            "seconds": np.array(requested_seconds),
            "used": np.array(used_seconds),
            "errors": np.array(error_counts),
            "phones": np.full(len(conditions), sum(map(len, references))),
        }

    @cached_property
    def _phone_loop(self) -> DecodingGraph:
        recognizer = self.part(PhoneRecognizer)
        return graphs.build_phone_loop_graph(
            recognizer.params["bigram"],
            recognizer.self_loop_probabilities,
            self.settings.bigram_weight,
            self.settings.penalty,
        )

    @cached_property
    def _mean_estimators(self) -> dict[tuple[str, int], MeanEstimator]:
        """Each adaptation method by its name and number of eigenvoices. The largest MLES subspace is last."""
        settings = self.settings
        recognizer = self.part(PhoneRecognizer)
        unadapted = recognizer.emissions
        occupancy_fractions = recognizer.params["counts"] / recognizer.params["counts"].sum()
        mllr = MllrEstimator(
            unadapted.means,
            unadapted.variances,
            classes=np.zeros(len(unadapted.means), int),
            block_count=1 + self.config[FeatureSettings].deltas,
            prior_counts=settings.mllr_prior * occupancy_fractions,
        )

        def adapt_by_mllr_map(counts: Array, sums: Array) -> Array:
            return map_adapt_means(mllr.adapt_means(counts, sums), counts, sums, settings.relevance)

        estimators: dict[tuple[str, int], MeanEstimator] = {
            ("map", 0): partial(map_adapt_means, unadapted.means, relevance=settings.relevance),
            ("mllr", 0): mllr.adapt_means,
            ("mllr-map", 0): adapt_by_mllr_map,
        }
        for name, subspace in self.part(PhoneEigenvoices).load_subspaces().items():
            ranks = {min(rank, subspace.rank) for rank in (*settings.voices, subspace.rank)}
            for rank in sorted(ranks):
                estimators[name, rank] = partial(_adapt_by_mled, subspace.truncate_rank(rank), settings.prior)
        return estimators

    def _decode_phone_loop(self, emissions: EmissionModel, utterances: Array) -> list[Array]:
        """Return each utterance's state alignment. In the phone loop, a node's index is its state's."""
        return [path.nodes for path in emissions.decode_utterances(self._phone_loop, utterances)]

    def _fold_for_scoring(self, phones: Array) -> Array:
        """Map phones to their scoring classes, and drop those that are not scored."""
        scoring_classes = PHONE_SETS[self.part(PhoneRecognizer).settings.labels].scoring_classes
        classes = scoring_classes[phones[phones != graphs.OPTIONAL_SILENCE]]
        return classes[classes >= 0]

    def _adapt_emissions(
        self, estimate_means: MeanEstimator, frames: Array, alignment: Array
    ) -> EmissionModel:
        """Adapt the means on a fixed state alignment, with new posteriors within each state every time."""
        emissions = self.part(PhoneRecognizer).emissions
        for _ in range(self.settings.passes):
            statistics = emissions.accumulate_statistics(frames, alignment)
            counts = statistics["counts"][None].astype(np.float32)
            sums = statistics["sums"][None].astype(np.float32)
            emissions = emissions.with_means(estimate_means(counts, sums)[0])
        return emissions

    def _select_adaptation_frames(self, utterances: Array, hop_seconds: float) -> dict[float, slice]:
        """Return the slice of the concatenated frames for `ONE_SENTENCE` and for each plotted duration."""
        lengths = np.array([len(frames) for frames in utterances])
        sentence_index = abs(lengths * hop_seconds - self.settings.sentence).argmin()
        sentence_start = lengths[:sentence_index].sum()
        frame_slices = {ONE_SENTENCE: slice(sentence_start, sentence_start + lengths[sentence_index])}
        for seconds in self.settings.seconds:
            frame_slices[seconds] = slice(max(round(seconds / hop_seconds), 1))
        return frame_slices

    def _iterate_adapted_models(
        self, enrollment: Batch
    ) -> Iterator[tuple[AdaptationCondition, EmissionModel]]:
        """Yield the unadapted model, then every method on one sentence and a few on each duration."""
        recognizer = self.part(PhoneRecognizer)
        yield AdaptationCondition("none", 0, False, ONE_SENTENCE, 0.0), recognizer.emissions

        hop_seconds = self.config[FeatureSettings].hop
        frames = np.concatenate(enrollment["frames"])
        frame_slices = self._select_adaptation_frames(enrollment["frames"], hop_seconds)
        all_methods = list(self._mean_estimators)
        mles_name, max_rank = all_methods[-1]
        plotted_methods = [("map", 0), ("mllr-map", 0), (PCA_SUBSPACE_NAME, max_rank), (mles_name, max_rank)]
        for supervised in (True, False):
            if supervised:
                alignment = np.concatenate(recognizer.align_batch(enrollment))
            else:
                alignment = np.concatenate(
                    self._decode_phone_loop(recognizer.emissions, enrollment["frames"])
                )
            for seconds, frame_slice in frame_slices.items():
                used_seconds = len(alignment[frame_slice]) * hop_seconds
                for name, rank in all_methods if seconds == ONE_SENTENCE else plotted_methods:
                    estimator = self._mean_estimators[name, rank]
                    emissions = self._adapt_emissions(estimator, frames[frame_slice], alignment[frame_slice])
                    yield AdaptationCondition(name, rank, supervised, float(seconds), used_seconds), emissions
