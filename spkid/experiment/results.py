"""Writes and reads an experiment's result files: scores, metrics, timings and the report."""

import json
import time
from dataclasses import replace
from pathlib import Path

from spkid.arrays import Arrays
from spkid.config.dump import format_config
from spkid.core.settings import Config, GeneralSettings
from spkid.engine.graph import Graph
from spkid.errors import SpkidError
from spkid.evaluation.metrics.schema import Metrics
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.evaluation.report.result import ExperimentResult, combine_list_results
from spkid.experiment.directory import CONFIG_FILE, ExperimentDirectory
from spkid.experiment.evaluate import (
    compute_wrong_text_metrics,
    load_trials_and_scores,
    make_result,
    write_json,
)
from spkid.experiment.plan import Plan
from spkid.experiment.prepared_corpus import PreparedCorpus
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_json_key
from spkid.stage_names import STAGES

EVALUATION_VERSION = 1
"""Part of the key of the files that `evaluate` publishes."""
CURVE_PREFIX = "curve."
RESULT_LAZY_IMPORTS = (
    "pyarrow.compute",
    "spkid.evaluation.report.page",
    "matplotlib.figure",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
    "jinja2",
)
"""The slow modules that writing the result files imports."""


def compute_result_keys(plan: Plan, config: Config) -> dict[str, str]:
    """Return the keys of the files that the stages `score` and `evaluate` publish."""
    # The report includes the config. `is_evaluated` relies on the order of the three parts.
    config_key = compute_json_key(EVALUATION_VERSION, format_config(config))
    evaluation_key = f"{plan.corpus.origin['key']} {plan.scores.key} {config_key}"
    return {"score": plan.scores.key, "evaluate": evaluation_key}


def is_evaluated(directory: ExperimentDirectory, corpus_key: str, scores_key: str) -> bool:
    """Return whether the published metrics come from the corpus and score archives with these keys."""
    return directory.get_published_key("evaluate").startswith(f"{corpus_key} {scores_key} ")


def load_result(path: Path, name: str) -> ExperimentResult:
    """Read the finished experiment in the directory `path`, and call it `name`. Its corpus is not needed."""
    directory = ExperimentDirectory(path)
    if not (directory.get_published_key("evaluate") and (path / "metrics.json").exists()):
        raise SpkidError(f"{path} is not a finished experiment. Run it first.")
    corpus = PreparedCorpus(Archive(path / "corpus.h5"))
    scores = Archive(path / "scores.h5")
    if not (scores.path.exists() and is_evaluated(directory, corpus.origin["key"], scores.origin["key"])):
        raise SpkidError(f"{path} has changed since it was evaluated. Run `spkid evaluate --exp {path}`.")
    result = make_result(name, corpus, scores, (path / CONFIG_FILE).read_text("utf-8"))
    result.timings = json.loads((path / "timings.json").read_bytes())
    metrics = json.loads((path / "metrics.json").read_bytes())
    list_results = _split_by_trial_list(result, corpus)
    for list_name, list_result in list_results.items():
        list_result.metrics = metrics["lists"][list_name] if list_name else metrics
    return combine_list_results(list_results)


def _split_by_trial_list(result: ExperimentResult, corpus: PreparedCorpus) -> dict[str, ExperimentResult]:
    """Return the trials of each list by its name. Unless there are several, `result` has the empty name."""
    indices_by_name = corpus.trial_list_indices
    return {name: result.select_trials(indices) for name, indices in indices_by_name.items()} or {"": result}


def write_score_file(plan: Plan, output_directory: Path) -> None:
    """Write `scores.txt`."""
    from spkid.formats.trials.scores import write_scores

    trials, scores = load_trials_and_scores(plan.corpus, plan.graph.get_archive(plan.scores))
    write_scores(output_directory / "scores.txt", trials, scores)


def write_evaluation(plan: Plan, config: Config, name: str, output_directory: Path) -> None:
    """Compute the metrics, and write them with the timings and the report, whose title is `name`."""
    from spkid.evaluation.report.page import write_report

    start_time = time.perf_counter()
    graph = plan.graph
    result = make_result(name, plan.corpus, graph.get_archive(plan.scores), format_config(config))
    result.description = config[GeneralSettings].description
    list_results = _split_by_trial_list(result, plan.corpus)
    for list_name, list_result in list_results.items():
        list_result.metrics = _compute_list_metrics(plan, config, list_result, list_name)
    result = combine_list_results(list_results)
    result.timings, result.training_curves = _read_build_records(graph)
    result.timings["evaluate"] = round(time.perf_counter() - start_time, 3)
    write_report(output_directory, result)
    # Unlike the report, timings.json can include the time to write the report.
    result.timings["evaluate"] = round(time.perf_counter() - start_time, 3)
    write_json(output_directory / "metrics.json", result.metrics)
    write_json(output_directory / "timings.json", result.timings)


def _compute_list_metrics(plan: Plan, config: Config, result: ExperimentResult, list_name: str) -> Metrics:
    """Return the metrics of `result`, which has the trials of the list `list_name`, or all if it is empty."""
    from spkid.evaluation.metrics.evaluation import compute_metrics

    graph = plan.graph
    metrics = compute_metrics(
        result.trials,
        result.scores,
        config[EvaluateSettings],
        model_info=result.model_info,
        test_info=result.test_info,
        calibrated=bool(plan.calibration) or plan.system_set.systems[0].is_calibrated,
        seed=config[GeneralSettings].seed,
    )
    if plan.wrong_text_scores:
        _, scores = load_trials_and_scores(plan.corpus, graph.get_archive(plan.wrong_text_scores))
        scores = scores[plan.corpus.trial_list_indices.get(list_name, slice(None))]
        metrics["wrong_text"] = compute_wrong_text_metrics(replace(result, metrics=metrics), scores)
    metrics["warnings"] = list(plan.corpus.origin["warnings"])
    metrics["left_out"] = plan.corpus.origin["left_out"]
    if plan.calibration:
        metrics["warnings"] += graph.get_archive(plan.calibration).origin["made_with"]["cautions"]
    return metrics


def _read_build_records(graph: Graph) -> tuple[dict[str, float], Arrays]:
    """Return the seconds per stage, in whichever run built its archives, and the training curves by title."""
    seconds_by_stage: dict[str, float] = {}
    curves = {}
    for node in dict.fromkeys(graph.nodes.values()):
        if not graph.get_path(node).exists():
            continue
        archive = graph.get_archive(node)
        seconds_by_stage[node.stage] = seconds_by_stage.get(node.stage, 0) + archive.origin["seconds"]
        system_name = graph.get_name(node).rpartition(".")[0]
        for column in archive:
            if column.startswith(CURVE_PREFIX) and not system_name.startswith("fold"):
                title = column.removeprefix(CURVE_PREFIX) + (f" ({system_name})" if system_name else "")
                curves[title] = archive[column]
    timings = {stage: round(seconds_by_stage[stage], 3) for stage in STAGES if stage in seconds_by_stage}
    return timings, curves
