"""Scored trials with the metadata of their models and tests: the input of every metric and plot."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Batch, encode_labels
from spkid.errors import SpkidError, format_error_list
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.metrics.identification import IdentificationRanks
from spkid.evaluation.metrics.schema import PairSelection
from spkid.formats.trials.pairs import Trials

NO_INFO: Batch = {}
MAX_EXAMPLES = 5


class TrialSpeakers(NamedTuple):
    """The speakers' sorted names, and the index among them of each model's and each test's speaker."""

    names: Array
    model_speakers: Array
    test_speakers: Array


class ScoredTrials:
    """A trial list with one finite score for each trial.

    Attributes:
        model_info: Optional columns `speaker` and `sex`, with one row for each of `trials.models`.
        test_info: Optional columns such as `speaker`, `sex`, `role` and `seconds`, for `trials.tests`.
        closed_set_mask: The trials whose test does not have the role `unknown`. If that would leave no
            non-target trial, it is all the trials.
        evaluated_trial_mask: The trials of the main metrics: the closed set, without cross-sex pairs.
        pair_selection: Whether any cross-sex pair was removed.
    """

    def __init__(
        self, trials: Trials, scores: Array, model_info: Batch = NO_INFO, test_info: Batch = NO_INFO
    ) -> None:
        _check_scores_finite(trials, scores)
        _check_both_labels(trials)
        self.trials = trials
        self.scores = scores
        self.model_info = model_info
        self.test_info = test_info
        self.closed_set_mask = self._compute_closed_set_mask()
        same_sex_mask = self._compute_same_sex_mask()
        self.evaluated_trial_mask = self.closed_set_mask if same_sex_mask is None else same_sex_mask
        self.pair_selection: PairSelection = "all" if same_sex_mask is None else "same-sex"

    @property
    def nontarget_mask(self) -> Array:
        """The non-target trials among the evaluated ones."""
        return self.evaluated_trial_mask & ~self.trials.target

    @cached_property
    def detection(self) -> DetectionScores:
        """The scores of the evaluated trials."""
        return self.select_detection_scores(self.evaluated_trial_mask)

    @cached_property
    def identification(self) -> IdentificationRanks | None:
        """The rank of each test, or None unless each test is scored against every model."""
        is_complete = len(self.trials) == len(self.trials.models) * len(self.trials.tests)
        return IdentificationRanks(self.trials, self.scores) if is_complete else None

    @cached_property
    def speakers(self) -> TrialSpeakers:
        """The speaker of each model and test. Labels that a target trial connects are one speaker."""
        trials = self.trials
        model_count = len(trials.models)
        names, speakers = self._encode_speaker_labels()
        target_model_speakers = speakers[trials.model_index[trials.target]]
        target_test_speakers = speakers[model_count + trials.test_index[trials.target]]
        if (target_model_speakers != target_test_speakers).any():
            edges = (target_model_speakers, target_test_speakers)
            names, speakers = _merge_connected_speakers(names, speakers, edges, model_count)
        speakers = speakers.astype(np.int32)
        return TrialSpeakers(names, speakers[:model_count], speakers[model_count:])

    def select_detection_scores(self, selection: Array) -> DetectionScores:
        """Return the scores of the trials in `selection`, which is a mask or an array of indices."""
        return DetectionScores(self.scores[selection], self.trials.target[selection])

    def _compute_closed_set_mask(self) -> Array:
        is_target = self.trials.target
        if "role" in self.test_info:
            mask = is_target | (self.test_info["role"] != "unknown")[self.trials.test_index]
            if (mask & ~is_target).any():
                return mask
        return np.ones(len(is_target), bool)

    def _compute_same_sex_mask(self) -> Array | None:
        """Return the closed set without the non-target pairs of two known, different sexes.

        The result is None if that would remove no trial, or every non-target trial.
        """
        if "sex" not in self.model_info or "sex" not in self.test_info:
            return None
        trials = self.trials
        labels, sexes = encode_labels(np.concatenate([self.model_info["sex"], self.test_info["sex"]]))
        sexes = np.where((labels == "")[sexes], -1, sexes).astype(np.int8)
        model_sexes = sexes[trials.model_index]
        test_sexes = sexes[len(trials.models) :][trials.test_index]
        may_be_same_sex = (model_sexes == test_sexes) | (model_sexes < 0) | (test_sexes < 0)
        mask = self.closed_set_mask & (trials.target | may_be_same_sex)
        return mask if (mask & ~trials.target).any() and (mask != self.closed_set_mask).any() else None

    def _encode_speaker_labels(self) -> tuple[Array, Array]:
        """Return the speaker names, and the index among them of each model and then of each test.

        Unless all have a speaker label, each model and each test is a separate speaker.
        """
        labels = [info["speaker"] for info in (self.model_info, self.test_info) if "speaker" in info]
        if len(labels) == 2 and all((column != "").all() for column in labels):
            return encode_labels(np.concatenate(labels))
        names = np.concatenate([self.trials.models, self.trials.tests])
        return names, np.arange(len(names))


def _check_scores_finite(trials: Trials, scores: Array) -> None:
    invalid_trials = np.flatnonzero(~np.isfinite(scores))
    if len(invalid_trials):
        heading = f"{len(invalid_trials):,} scores are not finite numbers, for example:"
        examples = [
            f"{trials.format_trial(trial)} {scores[trial]}" for trial in invalid_trials[:MAX_EXAMPLES]
        ]
        raise SpkidError(format_error_list(heading, examples))


def _check_both_labels(trials: Trials) -> None:
    if trials.target.all() or not trials.target.any():
        missing_label = "non-target" if trials.target.any() else "target"
        raise SpkidError(
            f"None of the {len(trials):,} trials is a {missing_label}, and error rates need both kinds. "
            "Enrol two speakers or more, and give them test utterances."
        )


def _merge_connected_speakers(
    names: Array, speakers: Array, edges: tuple[Array, Array], model_count: int
) -> tuple[Array, Array]:
    """Return `names` and `speakers` with one speaker for each connected component of `edges`.

    `speakers` indexes `names`, for each model and then each test. A component has the first name, in sorted
    order, of those of its models.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(names), len(names)))
    components = connected_components(graph, directed=False)[1][speakers]
    model_name_ranks = encode_labels(names[speakers[:model_count]])[1]
    order = np.concatenate([np.argsort(model_name_ranks), np.arange(model_count, len(speakers))])
    first_members = order[np.unique(components[order], return_index=True)[1]]
    merged_names, component_speakers = encode_labels(names[speakers[first_members]])
    return merged_names, component_speakers[components]
