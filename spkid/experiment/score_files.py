"""Loads the inputs of a comparison: finished experiments, and other toolkits' score files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from spkid.arrays import Array
from spkid.core.settings import Config, GeneralSettings
from spkid.errors import SpkidError
from spkid.evaluation.metrics.evaluation import compute_metrics
from spkid.evaluation.metrics.scored_trials import NO_INFO
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.evaluation.report.result import ExperimentResult, combine_list_results
from spkid.experiment.results import load_result
from spkid.formats.trials.labelled_scores import read_labelled_scores
from spkid.formats.trials.merging import name_trial_lists
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.score_sets import read_listed_scores
from spkid.formats.trials.scores import find_trial_indices, has_same_trials

DCF_KEYS = ("p_target", "cost_miss", "cost_false_alarm")


def is_score_file(path: Path) -> bool:
    """Return whether `path` names a score file, which may be a pipe, and not an experiment."""
    return path.exists() and not path.is_dir()


def load_compared_results(
    paths_by_name: Mapping[str, Path], trials_paths: Sequence[Path], config: Config
) -> list[ExperimentResult]:
    """Read each experiment, and evaluate each score file with `config`. The results are in the same order.

    Each score file is evaluated on each of `trials_paths`. Without any, it must have labels.
    """
    score_paths = {name: path for name, path in paths_by_name.items() if is_score_file(path)}
    results = {
        name: load_result(path, name) for name, path in paths_by_name.items() if name not in score_paths
    }
    experiments = [member for result in results.values() for member in result.lists.values() or [result]]
    if not score_paths and (trials_paths or config.user_keys):
        raise SpkidError("--trials and --set apply only to score files, and every input is an experiment.")
    named_lists = {
        name: member.trials for result in results.values() for name, member in result.lists.items()
    }
    scored_lists = _read_scored_lists(list(score_paths.values()), trials_paths, named_lists)
    for name, lists in zip(score_paths, scored_lists):
        results[name] = combine_list_results(
            {key: _evaluate_scores(name, *scored, experiments, config) for key, scored in lists.items()}
        )
    return [results[name] for name in paths_by_name]


def _read_scored_lists(
    score_paths: Sequence[Path], trials_paths: Sequence[Path], named_lists: Mapping[str, Trials]
) -> list[dict[str, tuple[Trials, Array]]]:
    """Return each file's trials and scores by list. A list that is among `named_lists` gets that name."""
    if not trials_paths:
        return [{"": read_labelled_scores(path)} for path in score_paths]
    scored_lists: list[dict[str, tuple[Trials, Array]]] = [{} for _ in score_paths]
    for default_name, trials_path in zip(name_trial_lists(trials_paths), trials_paths):
        trials, score_columns = read_listed_scores(score_paths, trials_path)
        names = (name for name, named_trials in named_lists.items() if has_same_trials(trials, named_trials))
        name = next(names, default_name)
        for lists, scores in zip(scored_lists, score_columns):
            lists[name] = trials, scores
    return scored_lists


def _evaluate_scores(
    name: str, trials: Trials, scores: Array, experiments: Sequence[ExperimentResult], config: Config
) -> ExperimentResult:
    """Evaluate a score file like the first of the `experiments` that has the same trials, if there is one.

    That experiment's speakers and sexes select and resample the same trials, so the two can be paired. Its
    DCF prior and costs apply unless the user has set them in `config`.
    """
    settings = config[EvaluateSettings]
    model_info = NO_INFO
    test_info = NO_INFO
    for experiment in experiments:
        if has_same_trials(trials, experiment.trials):
            scores = scores[find_trial_indices(trials, experiment.trials)]
            trials = experiment.trials
            model_info = experiment.model_info
            test_info = experiment.test_info
            inherited_keys = [key for key in DCF_KEYS if f"evaluate.{key}" not in config.user_keys]
            values = {key: getattr(experiment.dcf_settings, key) for key in inherited_keys}
            settings = config.with_values(EvaluateSettings, **values)[EvaluateSettings]
            break
    seed = config[GeneralSettings].seed
    metrics = compute_metrics(trials, scores, settings, model_info=model_info, test_info=test_info, seed=seed)
    return ExperimentResult(name, metrics, trials, scores, model_info, test_info)
