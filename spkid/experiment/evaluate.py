"""Joins an experiment's scores with the corpus's labels, for the metrics and the report."""

import json
import platform
from pathlib import Path
from typing import Any, cast

import numpy as np

from spkid import __version__
from spkid.arrays import Array, Arrays, make_text_column
from spkid.core.data import Data
from spkid.evaluation.metrics.schema import Metrics, WrongTextMetrics
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.evaluation.report.result import ExperimentResult
from spkid.experiment.planning.scoring import find_row_indices, read_trial_scores
from spkid.experiment.prepared_corpus import PreparedCorpus
from spkid.formats.archive import Archive
from spkid.formats.trials.pairs import Trials

REPORTED_LIBRARIES = ("numpy", "scipy", "scikit-learn", "h5py", "soundfile", "soxr")
TEST_METADATA_COLUMNS = ("speaker", "sex", "role", "seconds", "session", "text", "path")


def load_trials_and_scores(corpus: PreparedCorpus, scores: Archive) -> tuple[Trials, Array]:
    """Return the labelled trials of the archive `scores`, and their scores [trials]."""
    test_speakers = corpus.get_role("test", labelled=True).data.column("speaker")
    return read_trial_scores(scores, corpus.trials, test_speakers)


def list_test_metadata_columns(tests: Data) -> list[str]:
    """Return the columns of `tests` that the metrics can be broken down by. 0 seconds is unknown."""
    names = [name for name in tests.sources if name in TEST_METADATA_COLUMNS or name.startswith("extra.")]
    return [name for name in names if name != "seconds" or tests.column(name).all()]


def needs_extra_columns(settings: EvaluateSettings) -> bool:
    """Return whether `settings.by` names a column that not every corpus has."""
    return not {*TEST_METADATA_COLUMNS, "duration"}.issuperset(map(str.casefold, settings.by))


def make_result(name: str, corpus: PreparedCorpus, scores: Archive, config_text: str) -> ExperimentResult:
    """Return the scored trials with their metadata. The metrics and timings are still empty."""
    from importlib.metadata import version

    trials, trial_scores = load_trials_and_scores(corpus, scores)
    model_info, test_info = _read_trial_metadata(corpus, trials)
    versions = {"spkid": __version__, "Python": platform.python_version()}
    versions |= {library: version(library) for library in REPORTED_LIBRARIES}
    metrics = cast(Metrics, {})
    return ExperimentResult(
        name, metrics, trials, trial_scores, model_info, test_info, config=config_text, versions=versions
    )


def compute_wrong_text_metrics(result: ExperimentResult, wrong_text_scores: Array) -> WrongTextMetrics:
    """Compare the target trials of `result` with the same trials when the claimed text is wrong.

    `wrong_text_scores` [trials] are in the order of `result.trials`.
    """
    from spkid.evaluation.metrics.evaluation import compute_metrics

    is_target = result.trials.target
    target_count = int(is_target.sum())
    scores = np.concatenate([result.scores[is_target], wrong_text_scores[is_target]])
    indices = np.arange(2 * target_count, dtype=np.int32)
    model_names = make_text_column(["speaker"])
    test_names = make_text_column(map(str, indices))
    trials = Trials(model_names, test_names, np.zeros_like(indices), indices, indices < target_count)
    threshold = result.metrics["at_threshold"]["threshold"]
    metrics = compute_metrics(trials, scores, EvaluateSettings(threshold=threshold, bootstrap=0))
    return WrongTextMetrics(
        eer=metrics["eer"],
        trials=target_count,
        accepted_at_threshold=metrics["at_threshold"]["false_accept_rate"],
    )


def write_json(path: Path, content: Any) -> None:
    """Write `content` as indented UTF-8 JSON. NaN is an error."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def _read_trial_metadata(corpus: PreparedCorpus, trials: Trials) -> tuple[Arrays, Arrays]:
    """Return columns with one row per model of `trials`, and columns with one row per test."""
    enrollment = corpus.get_role("enrol").data
    tests = corpus.get_role("test", labelled=True).data
    models = enrollment.read(find_row_indices(trials.models, enrollment.column("model")).astype(np.int64))
    test_rows = find_row_indices(trials.tests, tests.column("utterance"))
    # Every trial of a user's list is evaluated, even a cross-sex one.
    model_columns = ("speaker",) if corpus.trials else ("speaker", "sex")
    model_info = {name: models[name] for name in model_columns}
    test_info = {name: tests.column(name)[test_rows] for name in list_test_metadata_columns(tests)}
    if corpus.trials:
        del test_info["role"]
    return model_info, test_info
