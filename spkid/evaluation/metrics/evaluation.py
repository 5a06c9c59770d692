"""Computes the content of metrics.json from scored trials."""

import math

from spkid.arrays import Array, Batch
from spkid.evaluation.metrics.bootstrap import bootstrap_metrics, compute_metric_intervals
from spkid.evaluation.metrics.breakdown import (
    compute_column_breakdowns,
    compute_speaker_metrics,
    compute_verification_metrics,
)
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.metrics.identification import IdentificationRanks
from spkid.evaluation.metrics.schema import (
    DcfMetrics,
    Metrics,
    OpenSetMetrics,
    OpenSetPoint,
    ThresholdMetrics,
)
from spkid.evaluation.metrics.scored_trials import NO_INFO, ScoredTrials
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.formats.trials.pairs import Trials

OPEN_SET_FALSE_ALARM_PERCENTS = (0.1, 1, 5, 10)


def compute_metrics(
    trials: Trials,
    scores: Array,
    settings: EvaluateSettings,
    *,
    model_info: Batch = NO_INFO,
    test_info: Batch = NO_INFO,
    calibrated: bool = False,
    seed: int = 0,
) -> Metrics:
    """Compute the verification and identification metrics, ready for JSON.

    Args:
        trials: The trial list.
        scores: One score for each trial.
        settings: The detection cost, the threshold and the breakdowns.
        model_info: Metadata with one row for each of `trials.models`, as `ScoredTrials` describes.
        test_info: The same for `trials.tests`.
        calibrated: Whether the scores are calibrated log-likelihood ratios. It is only recorded.
        seed: The seed of the bootstrap.
    """
    scored_trials = ScoredTrials(trials, scores, model_info, test_info)
    detection = scored_trials.detection
    identification = scored_trials.identification
    draws = bootstrap_metrics(scored_trials, settings.cost_ratio, settings.bootstrap, seed)
    intervals = compute_metric_intervals(draws, detection, settings.cost_ratio)
    first_prior, *other_priors = settings.p_targets
    dcf = _compute_dcf_metrics(detection, draws, settings, first_prior)
    eer_threshold = detection.compute_eer_threshold()
    threshold = eer_threshold if settings.threshold is None else settings.threshold
    speaker_metrics = compute_speaker_metrics(scored_trials, threshold)

    top_n_accuracies = None
    if identification:
        max_rank = min(settings.top_n, len(trials.models))
        top_n_accuracies = (100 * identification.compute_top_n_accuracies(max_rank)).tolist()
    metrics = Metrics(
        tic=top_n_accuracies[0] if top_n_accuracies else None,
        eer=100 * detection.compute_eer(),
        min_dcf=dcf["min_dcf"],
        targets=detection.target_count,
        nontargets=detection.nontarget_count,
        pairs=scored_trials.pair_selection,
        models=len(trials.models),
        speakers=len(speaker_metrics),
        tests=int(identification.is_enrolled.sum()) if identification else len(trials.tests),
        tic_interval=intervals["tic"],
        eer_interval=intervals["eer"],
        min_dcf_interval=dcf["min_dcf_interval"],
        cllr_interval=intervals["cllr"],
        eer_nearest=100 * detection.compute_nearest_eer(),
        top_n=top_n_accuracies,
        eer_threshold=eer_threshold,
        min_dcf_threshold=dcf["min_dcf_threshold"],
        at_threshold=_compute_threshold_metrics(detection, threshold),
        calibrated=calibrated,
        cllr=detection.compute_cllr(),
        min_cllr=detection.compute_min_cllr(),
        actual_dcf=dcf["actual_dcf"],
        bayes_threshold=dcf["bayes_threshold"],
        p_target=first_prior,
        cost_miss=settings.cost_miss,
        cost_false_alarm=settings.cost_false_alarm,
        all_pairs=compute_verification_metrics(scored_trials, scored_trials.closed_set_mask, settings),
        open_set=_compute_open_set_metrics(identification),
        by=compute_column_breakdowns(scored_trials, settings),
        per_speaker=speaker_metrics,
    )
    for prior in other_priors:
        draws = bootstrap_metrics(scored_trials, settings.compute_cost_ratio(prior), settings.bootstrap, seed)
        metrics.setdefault("dcf", [dcf]).append(_compute_dcf_metrics(detection, draws, settings, prior))
    return metrics


def _compute_dcf_metrics(
    detection: DetectionScores, draws: dict[str, Array], settings: EvaluateSettings, p_target: float
) -> DcfMetrics:
    """Return the costs at `p_target`. `draws` is the result of `bootstrap_metrics` at that prior."""
    cost_ratio = settings.compute_cost_ratio(p_target)
    min_dcf, min_dcf_threshold = detection.compute_min_dcf(cost_ratio)
    bayes_threshold = math.log(cost_ratio)
    return DcfMetrics(
        p_target=p_target,
        min_dcf=min_dcf,
        min_dcf_interval=compute_metric_intervals(draws, detection, cost_ratio)["min_dcf"],
        min_dcf_threshold=min_dcf_threshold,
        actual_dcf=float(detection.compute_dcf(bayes_threshold, cost_ratio)),
        bayes_threshold=bayes_threshold,
    )


def _compute_threshold_metrics(detection: DetectionScores, threshold: float) -> ThresholdMetrics:
    false_rejects, false_accepts = map(int, detection.count_errors(threshold))
    return ThresholdMetrics(
        threshold=threshold,
        false_accepts=false_accepts,
        false_rejects=false_rejects,
        false_accept_rate=100 * false_accepts / detection.nontarget_count,
        false_reject_rate=100 * false_rejects / detection.target_count,
    )


def _compute_open_set_metrics(identification: IdentificationRanks | None) -> OpenSetMetrics | None:
    if identification is None or identification.is_enrolled.all():
        return None
    curve = identification.compute_open_set_curve()
    unknown_test_count = len(curve.thresholds) - 1
    points = []
    for percent in OPEN_SET_FALSE_ALARM_PERCENTS:
        false_alarm_count = int(unknown_test_count * percent / 100)
        # A rate below one test cannot be measured, but the highest rate is always reported.
        if false_alarm_count or percent == max(OPEN_SET_FALSE_ALARM_PERCENTS):
            points.append(
                OpenSetPoint(
                    false_alarm_rate=percent,
                    identified=100 * float(curve.identification_rates[false_alarm_count]),
                    threshold=float(curve.thresholds[false_alarm_count]),
                )
            )
    return OpenSetMetrics(unknown_tests=unknown_test_count, points=points)
