"""The metrics of scored trials, their breakdowns and their confidence intervals."""

import json
from dataclasses import replace

import numpy as np
import pytest

from spkid.errors import SpkidError
from spkid.evaluation.metrics.bootstrap import bootstrap_metrics
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.metrics.evaluation import compute_metrics
from spkid.evaluation.metrics.settings import EvaluateSettings
from tests.scored_trials import make_unlabelled_trials, simulate_result


def get_score_matrices(result):
    shape = len(result.trials.models), -1
    return result.scores.reshape(shape), result.trials.target.reshape(shape)


def test_metrics_match_naive_computation():
    result = simulate_result(threshold=1.0, by=("room",))
    metrics = result.metrics
    scores, target = get_score_matrices(result)
    info = result.test_info
    enrolled = info["role"] == "test"
    is_evaluated = (result.model_info["sex"][:, None] == info["sex"]) & enrolled
    ranks = (scores >= (scores * target).sum(0)).sum(0)
    assert metrics["top_n"] == pytest.approx([100 * np.mean(ranks[enrolled] <= n) for n in range(1, 6)])
    assert (metrics["tic"], metrics["pairs"], metrics["targets"], metrics["nontargets"]) == (
        metrics["top_n"][0],
        "same-sex",
        48,
        48 * 3,
    )
    assert metrics["eer"] == 100 * DetectionScores(scores[is_evaluated], target[is_evaluated]).compute_eer()
    assert metrics["all_pairs"]["nontargets"] == 48 * 7
    assert metrics["at_threshold"]["false_accepts"] == (scores[is_evaluated & ~target] >= 1).sum()
    assert metrics["at_threshold"]["false_rejects"] == (scores[target] < 1).sum()
    bayes_threshold = np.log(99)
    compute_cost = np.mean(scores[target] < bayes_threshold) + 99 * np.mean(
        scores[is_evaluated & ~target] >= bayes_threshold
    )
    assert metrics["actual_dcf"] == pytest.approx(compute_cost)
    assert metrics["per_speaker"]["s0001"]["tic"] == pytest.approx(100 * np.mean(ranks[target[1]] == 1))
    assert (
        metrics["per_speaker"]["s0001"]["false_accepts"]
        == (scores[1, is_evaluated[1] & ~target[1]] >= 1).sum()
    )
    for subset, tests in [
        (metrics["by"]["room"]["hall"], info["extra.Room"] == "hall"),
        (metrics["by"]["sex"]["f"], info["sex"] == "f"),
        (metrics["by"]["duration"]["4 to 8 s"], (info["seconds"] >= 4) & (info["seconds"] < 8)),
    ]:
        assert (
            subset["eer"]
            == 100 * DetectionScores(scores[is_evaluated & tests], target[is_evaluated & tests]).compute_eer()
        )
        assert subset["tic"] == pytest.approx(100 * np.mean(ranks[enrolled & tests] == 1))


def test_open_set_rates_hold_at_thresholds():
    result = simulate_result(unknown_speakers=20)
    scores, target = get_score_matrices(result)
    enrolled = target.any(0)
    points = result.metrics["open_set"]["points"]
    assert [point["false_alarm_rate"] for point in points] == [1, 5, 10]
    for point in points:
        accepted = scores.max(0) > point["threshold"]
        assert accepted[~enrolled].sum() == int(120 * point["false_alarm_rate"] / 100)
        is_correct = accepted & (scores.argmax(0) == target.argmax(0))
        assert point["identified"] == pytest.approx(100 * is_correct[enrolled].mean())


def test_tied_scores_count_as_errors():
    result = simulate_result()
    metrics = compute_metrics(result.trials, np.zeros_like(result.scores), EvaluateSettings())
    assert (metrics["tic"], metrics["eer"], metrics["eer_interval"]) == (0, 50, [50, 50])


def test_metrics_ignore_trial_order():
    result = simulate_result()
    result.scores = result.scores.round()
    assert (
        make_unlabelled_trials(result).metrics
        == make_unlabelled_trials(result, np.random.default_rng(0).permutation(480)).metrics
    )


def test_metrics_without_metadata_and_sparse_trials():
    result = simulate_result(unknown_speakers=0)
    assert make_unlabelled_trials(result).metrics["tic_interval"] == result.metrics["tic_interval"]
    sparse = make_unlabelled_trials(result, slice(0, -7)).metrics
    assert (sparse["tic"], sparse["tic_interval"], sparse["speakers"]) == (None, None, 7)


@pytest.mark.parametrize(
    "speakers, unknown_speakers, nontargets", [(2, 0, 12), (2, 2, 12), (1, 1, 6), (3, 0, 12)]
)
def test_metrics_of_tiny_corpora(speakers, unknown_speakers, nontargets):
    metrics = simulate_result(speakers, unknown_speakers=unknown_speakers, distance=20).metrics
    assert (metrics["tic"], metrics["eer"], metrics["nontargets"], metrics["eer_interval"]) == (
        100,
        0,
        nontargets,
        None,
    )
    json.dumps(metrics, allow_nan=False)


@pytest.mark.parametrize("cost_ratio", [99, 19, 1, 0.1])
def test_bootstrap_draw_matches_repeated_trials(cost_ratio, monkeypatch):
    monkeypatch.setattr("spkid.evaluation.metrics.bootstrap.MAX_DCF_THRESHOLDS", 300)
    result = simulate_result(10, takes=30, unknown_speakers=0)
    scored_trials = result.scored_trials
    trials = result.trials
    draws = bootstrap_metrics(scored_trials, cost_ratio, 5, seed=3)
    rng = np.random.default_rng(3)
    pool = np.argsort(rng.permutation(10))
    for draw, counts in enumerate(rng.multinomial(10, np.full(10, 0.1), 5)[:, pool]):
        model_weights = counts[trials.model_index]
        test_weights = counts[np.arange(300) // 30]
        repeat_counts = (
            np.where(trials.target, model_weights, model_weights * test_weights[trials.test_index])
            * scored_trials.evaluated_trial_mask
        )
        scores = np.repeat(result.scores, repeat_counts).astype(np.float64)
        is_target = np.repeat(trials.target, repeat_counts)
        detection = DetectionScores(scores, is_target)
        assert draws["eer"][draw] == pytest.approx(100 * detection.compute_eer(), abs=0.3)
        assert draws["min_dcf"][draw] == pytest.approx(detection.compute_min_dcf(cost_ratio)[0], abs=1e-6)
        bits = np.log2(1 + np.exp(np.where(is_target, -scores, scores)))
        assert draws["cllr"][draw] == pytest.approx((bits[is_target].mean() + bits[~is_target].mean()) / 2)
        assert draws["tic"][draw] == pytest.approx(
            100 * np.average(scored_trials.identification.is_correct, weights=test_weights)
        )


@pytest.mark.parametrize("cost_ratio", [99, 19, 1])
def test_min_dcf_threshold_limit_preserves_interval(cost_ratio, monkeypatch):
    scored_trials = simulate_result(29, takes=60, unknown_speakers=0, distance=3, bootstrap=0).scored_trials
    draws = bootstrap_metrics(scored_trials, cost_ratio, 300, seed=0)["min_dcf"]
    monkeypatch.setattr("spkid.evaluation.metrics.bootstrap.MAX_DCF_THRESHOLDS", 29 * 60)
    exact_draws = bootstrap_metrics(scored_trials, cost_ratio, 300, seed=0)["min_dcf"]
    assert np.percentile(draws, [2.5, 97.5]) == pytest.approx(
        np.percentile(exact_draws, [2.5, 97.5]), abs=0.005
    )


def test_confidence_interval_coverage():
    runs = [
        simulate_result(30, takes=15, unknown_speakers=0, seed=seed, bootstrap=200).metrics
        for seed in range(60)
    ]
    for key in ("tic", "eer", "min_dcf", "cllr"):
        true_value = np.mean([metrics[key] for metrics in runs])
        lows, highs = np.array([metrics[f"{key}_interval"] for metrics in runs]).T
        assert np.mean((lows <= true_value) & (true_value <= highs)) > 0.85
        assert np.mean(highs - lows) < 1.4 * 3.92 * np.std([metrics[key] for metrics in runs])


def test_min_dcf_interval_without_errors_equals_binomial_bound():
    metrics = simulate_result(20, takes=30, unknown_speakers=0, distance=50).metrics
    assert metrics["min_dcf_interval"] == pytest.approx([0, 99 * (1 - 0.025 ** (1 / metrics["nontargets"]))])


def test_speaker_pooling_preserves_interval():
    metrics = simulate_result(600, takes=1, unknown_speakers=0, distance=3).metrics
    binomial = 3.92 * np.sqrt(metrics["tic"] * (100 - metrics["tic"]) / 600)
    assert np.ptp(metrics["tic_interval"]) == pytest.approx(binomial, rel=0.2)


def test_compute_metrics_errors():
    result = simulate_result()
    settings = EvaluateSettings()
    with pytest.raises(SpkidError, match=r"(?s)room.*\n  rooom"):
        simulate_result(by=("rooom",))
    with pytest.raises(SpkidError, match="None of the 480 trials is a target"):
        compute_metrics(replace(result.trials, target=np.zeros(480, bool)), result.scores, settings)
    result.scores[1] = np.nan
    with pytest.raises(SpkidError, match="s0000 s0000-1 nan"):
        compute_metrics(result.trials, result.scores, settings)


def test_speakers_inferred_from_target_trials():
    result = simulate_result(speakers=12, unknown_speakers=0)
    info = {"model_info": {"speaker": result.trials.models}}
    labelled, unlabelled = (
        compute_metrics(
            result.trials, result.scores, EvaluateSettings(), test_info={"speaker": labels}, **info
        )
        for labels in (result.test_info["speaker"], result.trials.tests)
    )
    assert unlabelled == labelled


@pytest.mark.parametrize(
    ("prior", "miss", "false_alarm"), [(0.01, 1, 1), (0.5, 1, 1), (0.01, 10, 1), (0.9, 1, 3)]
)
def test_dcf_follows_prior_and_costs(prior, miss, false_alarm):
    result = simulate_result(unknown_speakers=0)
    settings = EvaluateSettings(p_target=prior, cost_miss=miss, cost_false_alarm=false_alarm)
    metrics = compute_metrics(result.trials, result.scores, settings)
    scores = result.scores
    target = result.trials.target
    weights = miss * prior, false_alarm * (1 - prior)

    def compute_cost(threshold):
        rates = np.mean(scores[target] < threshold), np.mean(scores[~target] >= threshold)
        return np.dot(weights, rates) / min(weights)

    assert metrics["min_dcf"] == pytest.approx(min(map(compute_cost, [*scores, np.inf])))
    assert metrics["actual_dcf"] == pytest.approx(compute_cost(np.log(weights[1] / weights[0])))
