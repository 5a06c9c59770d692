"""The command `evaluate`, for an experiment, a score file or RTTM files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from spkid.cli import options
from spkid.cli.output import print_metrics, print_result
from spkid.cli.overwrite import OverwritePolicy
from spkid.cli.stages import open_experiment
from spkid.errors import SpkidError

if TYPE_CHECKING:
    from spkid.evaluation.metrics.diarization import DiarizationMetrics
    from spkid.evaluation.metrics.schema import Metrics

FILE_OR_DIRECTORY = click.Path(path_type=Path)


@click.command()
@options.optional_exp
@click.option("--scores", type=options.FILE, help="A score file; with --exp, a scores archive.")
@click.option(
    "--trials", "trial_list", type=options.FILE, help="The trial list, unless the scores carry their labels."
)
@click.option("--det", type=options.FILE, help="Draw its DET curve in this PNG, PDF or SVG file.")
@options.overwrite
@click.option("--threshold", type=float, help="Count the false accepts and false rejects at this score.")
@click.option(
    "--rttm", type=FILE_OR_DIRECTORY, multiple=True, help="The hypothesis: RTTM, or a directory of it."
)
@click.option("--reference", type=FILE_OR_DIRECTORY, multiple=True, help="The reference, in the same form.")
@click.option(
    "--uem", type=FILE_OR_DIRECTORY, multiple=True, help="Score only the regions that this UEM lists."
)
@click.option("--skip-overlap", is_flag=True, help="Leave overlapped speech out.")
@click.option(
    "--collar",
    type=click.FloatRange(0, 60),
    default=0.25,
    show_default=True,
    help="Seconds left unscored on each side of a reference boundary.",
)
@click.option(
    "--speakers",
    "store",
    type=options.FILE,
    metavar="STORE",
    help="Measure `track`: these speakers' names must agree.",
)
@options.config
@options.execution
@options.as_json
def evaluate(
    exp: Path | None,
    scores: Path | None,
    trial_list: Path | None,
    det: Path | None,
    overwrite: bool,
    threshold: float | None,
    rttm: tuple[Path, ...],
    reference: tuple[Path, ...],
    uem: tuple[Path, ...],
    skip_overlap: bool,
    collar: float,
    store: Path | None,
    config: str | None,
    overrides: tuple[str, ...],
    jobs: int | None,
    as_json: bool,
    **shorthands: Any,
) -> None:
    """Measure TIC, EER and minDCF, or the diarization error rate.

    \b
    Examples:
      spkid evaluate --exp exp/first
      spkid evaluate --scores scores.txt --trials trials.txt --json
      spkid evaluate --rttm found.rttm --reference true.rttm
    """
    all_overrides = options.collect_overrides(overrides, shorthands)
    if threshold is not None:
        all_overrides.append(f"evaluate.threshold={threshold}")
    if overwrite and not det:
        raise click.UsageError("--overwrite applies only to --det.")
    has_collar = click.get_current_context().get_parameter_source("collar") != ParameterSource.DEFAULT
    has_rttm_options = rttm or reference or store or uem or skip_overlap or has_collar
    if rttm and reference and not (exp or scores or trial_list or det or all_overrides or config):
        from spkid.evaluation.metrics.rttm_scoring import evaluate_rttm
        from spkid.inference.speaker_store import Store

        enrolled = [speaker.name for speaker in Store(store).speakers()] if store else None
        metrics = evaluate_rttm(
            reference, rttm, collar, enrolled=enrolled, skip_overlap=skip_overlap, uem=uem
        )
        print_result(metrics, _format_diarization_metrics(metrics, is_tracking=bool(store)), as_json)
    elif exp and not (trial_list or det or has_rttm_options):
        if scores:
            all_overrides.append(f"storage.archives.scores={scores}")
        experiment = open_experiment(exp, config, all_overrides, jobs)
        experiment.run_stage("evaluate")
        print_metrics(experiment.read_metrics(), as_json)
    elif scores and not (exp or has_rttm_options):
        print_metrics(
            _evaluate_score_file(scores, trial_list, det, overwrite, config, all_overrides, jobs), as_json
        )
    else:
        raise click.UsageError(
            "Give --exp, or --scores, or --rttm and --reference, each with only its own options."
        )


def _format_diarization_metrics(metrics: DiarizationMetrics, is_tracking: bool) -> str:
    """Summarize the result of `evaluate_rttm`, or raise `SpkidError` if its rates are undefined."""
    if metrics["jaccard"] is None:
        raise SpkidError(
            "The reference has no speech in the time that is scored, so there is no rate to give."
        )
    rates = {
        f"{metrics['measure']} error".capitalize(): metrics["error"],
        "Missed speech": metrics["missed"],
        "False alarm": metrics["false_alarm"],
        "Confusion": metrics["confusion"],
        "Jaccard error": metrics["jaccard"],
    }
    lines = [f"{title:21} {rate:6.2f}%" for title, rate in rates.items()]
    lines.append(
        f"Of {metrics['speech']:,.1f} s of speech, with a collar of {metrics['collar']:g} s on each side"
    )
    if not is_tracking:
        lines.append(
            f"The number of speakers is right in {metrics['right_counts']} "
            f"of {len(metrics['recordings'])} recordings"
        )
    return "\n".join(lines)


def _evaluate_score_file(
    score_path: Path,
    trial_list: Path | None,
    det_path: Path | None,
    overwrite: bool,
    config: str | None,
    overrides: list[str],
    jobs: int | None,
) -> Metrics:
    """Return the metrics of the scores in `score_path`, and draw their DET curve if there is a `det_path`."""
    from spkid.config.load import load_config
    from spkid.config.unused_keys import warn_about_unused_sections
    from spkid.core.settings import GeneralSettings
    from spkid.evaluation.metrics.evaluation import compute_metrics
    from spkid.evaluation.metrics.settings import EvaluateSettings
    from spkid.formats.trials.labelled_scores import read_labelled_scores
    from spkid.formats.trials.scores import read_scored_trials
    from spkid.parallel import use_threads

    policy = OverwritePolicy([score_path, trial_list, config], overwrite)
    if det_path:
        policy.check_image_output(det_path)
    settings = load_config(config or options.DEFAULT_CONFIG, overrides)
    if not config:
        warn_about_unused_sections(settings, ("evaluate", "seed"))
    with use_threads(jobs):
        trials, scores = (
            read_scored_trials(score_path, trial_list) if trial_list else read_labelled_scores(score_path)
        )
        metrics = compute_metrics(
            trials, scores, settings[EvaluateSettings], seed=settings[GeneralSettings].seed
        )
    if det_path:
        from spkid.evaluation.report.page import write_det_plot

        with policy.record_output(det_path):
            write_det_plot(det_path, trials, scores)
    return metrics
