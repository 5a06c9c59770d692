"""Closed-set and open-set identification metrics."""

from typing import NamedTuple

import numpy as np

from spkid.arrays import Array
from spkid.formats.trials.pairs import Trials


class OpenSetCurve(NamedTuple):
    """Element n of each array is for n false alarms among unknown speakers' tests. Rates are fractions."""

    false_alarm_rates: Array
    identification_rates: Array
    """The detection and identification rate of the enrolled speakers' tests."""
    thresholds: Array
    """The score that the best model must exceed."""


class IdentificationRanks:
    """The result of identification, for trials in which each test is scored against every model.

    Each attribute has one element for each test:
        target_scores: The highest score of the test's target trials, or -inf if it has none.
        best_scores: The highest score of all its trials.
        is_enrolled: Whether it has a target trial.
        ranks: The rank of its target model, from 1. A tie with a non-target model counts as an error.
        is_correct: Whether it is enrolled and has rank 1.
        true_models: The index of its target model, or -1.
        predicted_models: The index of the best-scoring model.
    """

    def __init__(self, trials: Trials, scores: Array) -> None:
        tests = trials.test_index
        is_target = trials.target
        test_count = len(trials.tests)
        self.target_scores = np.full(test_count, -np.inf, scores.dtype)
        np.maximum.at(self.target_scores, tests[is_target], scores[is_target])
        self.best_scores = np.full(test_count, -np.inf, scores.dtype)
        np.maximum.at(self.best_scores, tests, scores)
        self.is_enrolled = self.target_scores > -np.inf
        outranks_target = ~is_target & (scores >= self.target_scores[tests])
        self.ranks = 1 + np.bincount(tests[outranks_target], minlength=test_count)
        self.is_correct = self.is_enrolled & (self.ranks == 1)

        self.true_models = np.full(test_count, -1)
        self.true_models[tests[is_target]] = trials.model_index[is_target]
        self.predicted_models = self.true_models.copy()
        is_best_nontarget = ~is_target & (scores == self.best_scores[tests])
        self.predicted_models[tests[is_best_nontarget]] = trials.model_index[is_best_nontarget]

    def count_by_group(self, test_groups: Array, group_count: int) -> tuple[Array, Array]:
        """Return each group's count of correct tests and of enrolled tests, from each test's group index."""
        correct_counts = np.bincount(test_groups, self.is_correct, group_count)
        return correct_counts, np.bincount(test_groups, self.is_enrolled, group_count)

    def compute_top_n_accuracies(self, max_rank: int) -> Array:
        """Return the fraction of the enrolled speakers' tests with a rank of at most 1, 2 ... `max_rank`."""
        ranks = self.ranks[self.is_enrolled]
        return np.bincount(ranks, minlength=max_rank + 1)[1 : max_rank + 1].cumsum() / len(ranks)

    def compute_open_set_curve(self) -> OpenSetCurve:
        """Return the open-set ROC. There must be a test of a speaker who is not enrolled."""
        unknown_scores = np.sort(self.best_scores[~self.is_enrolled])[::-1]
        thresholds = np.append(unknown_scores, -np.inf)
        correct_scores = np.sort(self.target_scores[self.is_correct])
        identified_counts = len(correct_scores) - np.searchsorted(correct_scores, thresholds, side="right")
        return OpenSetCurve(
            false_alarm_rates=np.arange(len(thresholds)) / len(unknown_scores),
            identification_rates=identified_counts / self.is_enrolled.sum(),
            thresholds=thresholds,
        )
