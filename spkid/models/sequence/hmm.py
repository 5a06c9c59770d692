"""A left-to-right HMM for each phrase: the UBM is adapted to the phrase, and then to the speaker."""

from functools import cached_property
from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels, group_rows
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.models.gmm.adaptation import map_adapt_means, map_adapt_weights
from spkid.models.gmm.ubm import Ubm
from spkid.models.sequence.emissions import EmissionModel, align_uniformly
from spkid.models.sequence.phrases import check_enrollment_texts, extract_phrases, match_claimed_phrases
from spkid.models.sequence.viterbi import DecodingGraph
from spkid.parallel import map_in_threads
from spkid.ragged_offsets import concatenate_with_offsets

MIN_SPEAKERS_PER_PHRASE = 3
"""With fewer, a phrase's background model would not be speaker-independent."""
MAX_UTTERANCES_PER_PHRASE = 500


class HmmSettings(Section, frozen=True):
    """The likelihood ratio of the speaker's HMM of the claimed text against the best background model."""

    states: Annotated[int, doc("HMM states per phrase; each has the UBM's Gaussians.", ge=1, le=200)] = 8
    relevance: Annotated[float, doc("MAP relevance factor, in frames.", gt=0)] = 4.0
    passes: Annotated[int, doc("Iterations of Viterbi alignment and MAP adaptation.", ge=1, le=100)] = 3
    text_weight: Annotated[
        float, doc("Weight of the penalty when the claimed text is not the best background model.", ge=0)
    ] = 1.0
    phrases: Annotated[int, doc("Maximum background phrase models: those with most speakers.", ge=0)] = 100


class PhraseHmmScorer(Scorer[HmmSettings]):
    """Text-dependent scoring. A speaker's model is the adapted weights and means of each enrolled phrase."""

    name = "hmm"
    Settings = HmmSettings
    learns = "phrases"
    uses = (Ubm,)
    uses_text = True
    ragged_columns = ("phrases", "weights", "means")

    @cached_property
    def _graph(self) -> DecodingGraph:
        return DecodingGraph.make_left_to_right(self.settings.states)

    @cached_property
    def _flat_start_hmm(self) -> EmissionModel:
        """The UBM in every state."""
        ubm = self.part(Ubm).gmm
        if ubm.has_full_covariance:
            raise SpkidError("hmm needs ubm.covariance=diagonal, got full.")
        return EmissionModel.from_gmms([ubm] * self.settings.states)

    @cached_property
    def _background_hmms(self) -> dict[str, EmissionModel]:
        """The speaker-independent model of each trained phrase."""
        hmms = map(self._build_hmm, self.params["weights"], self.params["means"])
        return dict(zip(self.params["phrases"].tolist(), hmms))

    def train(self, data: Data) -> Arrays:
        """Adapt a speaker-independent HMM to each of the phrases that have the most speakers."""
        row_phrases = extract_phrases(data.read())
        speakers = data.column("speaker")
        phrases, _ = encode_labels(row_phrases)
        phrase_rows = group_rows(row_phrases)
        speaker_counts = np.array([len(set(speakers[rows].tolist())) for rows in phrase_rows])
        speaker_counts[phrases == ""] = 0
        selected = np.argsort(-speaker_counts, kind="stable")[: self.settings.phrases]
        selected = selected[speaker_counts[selected] >= MIN_SPEAKERS_PER_PHRASE]

        def train_phrase_hmm(rows: Array) -> EmissionModel:
            utterances = data.select(rows).spread(MAX_UTTERANCES_PER_PHRASE, self.seed).column("frames")
            return self._adapt_hmm(self._flat_start_hmm, utterances)

        hmms = list(map_in_threads(train_phrase_hmm, [phrase_rows[index] for index in selected]))
        return self._stack_hmms(phrases[selected], hmms)

    def enrol(self, batch: Batch) -> Arrays:
        check_enrollment_texts(batch, self.name)
        return super().enrol(batch)

    def enrol_one(self, utterances: Batch) -> Arrays:
        row_phrases = extract_phrases(utterances)
        phrases, _ = encode_labels(row_phrases)
        hmms = []
        for phrase, rows in zip(phrases.tolist(), group_rows(row_phrases)):
            prior = self._background_hmms.get(phrase, self._flat_start_hmm)
            hmms.append(self._adapt_hmm(prior, utterances["frames"][rows]))
        return self._stack_hmms(phrases, hmms)

    def score(self, models: Batch, tests: Batch) -> Array:
        """Return the log-likelihood ratio per frame; NaN for a phrase that the speaker did not enroll."""
        utterances = self._pad_utterances(tests["frames"])
        speaker_scores = np.full((len(utterances), len(models["phrases"])), np.nan)
        for test_rows, phrase_indices in match_claimed_phrases(models, tests):
            claiming_utterances = [utterances[row] for row in test_rows]
            for model, (index,) in phrase_indices.items():
                hmm = self._build_hmm(models["weights"][model][index], models["means"][model][index])
                speaker_scores[test_rows, model] = self._score_utterances(hmm, claiming_utterances)

        # The denominator is the best of the UBM and all the phrases. Against the claimed phrase's background
        # model alone, a wrong word would not lower the score.
        frames, offsets = concatenate_with_offsets(utterances)
        ubm_scores = offsets.compute_sums(self.part(Ubm).gmm.compute_log_likelihoods(frames))
        phrase_scores = {
            phrase: self._score_utterances(hmm, utterances) for phrase, hmm in self._background_hmms.items()
        }
        best_scores = np.vstack([ubm_scores, *phrase_scores.values()]).max(0)
        for row, phrase in enumerate(extract_phrases(tests).tolist()):
            if phrase in phrase_scores:
                text_mismatch = best_scores[row] - phrase_scores[phrase][row]
                speaker_scores[row] -= self.settings.text_weight * text_mismatch
        return (speaker_scores - best_scores[:, None]) / offsets.lengths[:, None]

    def _build_hmm(self, weights: Array, means: Array) -> EmissionModel:
        return EmissionModel(weights, means, self._flat_start_hmm.variances)

    def _stack_hmms(self, phrases: Array, hmms: list[EmissionModel]) -> Arrays:
        """Return the arrays that store one HMM for each of `phrases`, which may be empty."""
        weights = np.array([hmm.weights for hmm in hmms], np.float32)
        means = np.array([hmm.means for hmm in hmms], np.float32)
        return {
            "phrases": phrases,
            "weights": weights.reshape(-1, *self._flat_start_hmm.weights.shape),
            "means": means.reshape(-1, *self._flat_start_hmm.means.shape),
        }

    def _pad_utterances(self, utterances: Array) -> list[Array]:
        """Repeat frames evenly in any utterance that has too few to visit every state."""
        state_count = self.settings.states
        return [frames[align_uniformly(len(frames), max(len(frames), state_count))] for frames in utterances]

    def _score_utterances(self, hmm: EmissionModel, utterances: list[Array]) -> list[float]:
        return [path.score for path in hmm.decode_utterances(self._graph, utterances)]

    def _adapt_hmm(self, prior: EmissionModel, utterances: Array) -> EmissionModel:
        """Alternate Viterbi alignment with MAP adaptation of the weights and means of `prior`."""
        padded_utterances = self._pad_utterances(utterances)
        relevance = self.settings.relevance
        hmm = prior
        for _ in range(self.settings.passes):
            if hmm is self._flat_start_hmm:
                alignments = [
                    align_uniformly(self.settings.states, len(frames)) for frames in padded_utterances
                ]
            else:
                alignments = [path.nodes for path in hmm.decode_utterances(self._graph, padded_utterances)]
            statistics = hmm.accumulate_statistics(
                np.concatenate(padded_utterances), np.concatenate(alignments)
            )
            counts = statistics["counts"]
            hmm = self._build_hmm(
                map_adapt_weights(prior.weights, counts.reshape(prior.weights.shape), relevance),
                map_adapt_means(prior.means, counts, statistics["sums"], relevance),
            )
        return hmm
