"""The input of a report."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from spkid.arrays import Array, Batch, select_rows
from spkid.evaluation.metrics.schema import Metrics
from spkid.evaluation.metrics.scored_trials import ScoredTrials
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.formats.trials.pairs import Trials


@dataclass(eq=False)
class ExperimentResult:
    """One experiment or score file. `ScoredTrials` describes `model_info` and `test_info`."""

    name: str
    metrics: Metrics
    trials: Trials
    scores: Array
    model_info: Batch = field(default_factory=dict)
    test_info: Batch = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    """The seconds of each stage."""
    training_curves: dict[str, Array] = field(default_factory=dict)
    """For each title, one value for each training iteration."""
    config: str = ""
    """The complete config, as YAML."""
    description: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of spkid, Python and the libraries."""
    lists: dict[str, ExperimentResult] = field(default_factory=dict)
    """If there are several trial lists, the result of each. The other fields are those of the first."""

    def select_trials(self, indices: Array) -> ExperimentResult:
        """Return a copy with only the trials at `indices`. Its `metrics` are not recomputed."""
        trials, model_rows, test_rows = self.trials.select(indices)
        return replace(
            self,
            trials=trials,
            scores=self.scores[indices],
            model_info=select_rows(self.model_info, model_rows),
            test_info=select_rows(self.test_info, test_rows),
        )

    @cached_property
    def scored_trials(self) -> ScoredTrials:
        """The trials with their scores and metadata."""
        return ScoredTrials(self.trials, self.scores, self.model_info, self.test_info)

    @property
    def dcf_settings(self) -> EvaluateSettings:
        """The priors and the costs behind the DCF in `metrics`. All other keys have their defaults."""
        priors = tuple(dcf["p_target"] for dcf in self.metrics.get("dcf", []))
        return EvaluateSettings(
            p_target=priors or self.metrics["p_target"],
            cost_miss=self.metrics["cost_miss"],
            cost_false_alarm=self.metrics["cost_false_alarm"],
        )

    @property
    def total_seconds(self) -> float | None:
        """The sum of the stages' times, or None if none was recorded."""
        return sum(self.timings.values()) if self.timings else None


def combine_list_results(results: dict[str, ExperimentResult]) -> ExperimentResult:
    """Return one system's result for several trial lists, from its `results` by list name."""
    first, *others = results.values()
    if not others:
        return first
    metrics = first.metrics.copy()
    metrics["lists"] = {name: result.metrics for name, result in results.items()}
    return replace(first, metrics=metrics, lists=results)
