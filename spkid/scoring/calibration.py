"""Calibration and fusion: logistic regression from one or more systems' scores to a log-likelihood ratio.

Quality measures of the test are side information. They change both the offset and each system's weight.
"""

from typing import TypedDict, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch

OUTLIER_EM_ITERATIONS = 6
MIN_SLOPE = 0.1
"""The minimum increase of the log-likelihood ratio when every score rises by one standard deviation."""
DECISION_TARGET_PRIOR = 0.01
"""It fits the calibration of decisions best near the default false-accept rate."""
DECISION_PENALTY = 1e-5


class InputStatistics(TypedDict):
    """The statistics of the training trials that standardize the regression's inputs."""

    score_mean: Array
    """[systems]"""
    score_deviation: Array
    """[systems]"""
    quality_range: Array
    """The minimum and the maximum [2, measures]."""
    quality_mean: Array
    """[measures]"""
    quality_deviation: Array
    """[measures]"""


class CalibrationParams(InputStatistics):
    """A trained calibration, under the names that archives and model files use."""

    weights: Array
    """[(1 + systems) × (1 + measures)]; the first is the offset."""
    outliers: Array
    """The fraction of target trials that score like impostor trials, as a scalar."""


def train_calibration(
    scores: Array,
    quality: Array,
    is_target: Array,
    penalty: float,
    outlier_fraction: float = 0,
    target_prior: float = 0.5,
) -> Arrays:
    """Fit a calibration, and return the arrays of its `CalibrationParams`.

    Args:
        scores: [trials, systems].
        quality: The quality measures [trials, measures] of each trial's test.
        is_target: [trials].
        penalty: The strength of the L2 regularization.
        outlier_fraction: The fraction of target trials that are assumed to score like impostor trials, as
            after a wrong label or a very different session. EM reduces their weight, so that they do not
            lower the slope for the others.
        target_prior: The total weight of the target trials. A low one favours the fit at few false accepts.
    """
    scores = scores.astype(np.float64)
    quality = quality.astype(np.float64)
    system_count = scores.shape[1]
    statistics = InputStatistics(
        score_mean=scores.mean(0),
        score_deviation=np.maximum(scores.std(0), 1e-9),
        quality_range=np.stack([quality.min(0), quality.max(0)]),
        quality_mean=quality.mean(0),
        quality_deviation=np.maximum(quality.std(0), 1e-3),
    )
    features = _compute_features(scores, quality, statistics)
    weights = _fit_logistic_regression(features[:, 1:], is_target, penalty, outlier_fraction, target_prior)
    weights = weights.reshape(1 + system_count, -1)
    if _compute_min_slope(weights, statistics) < MIN_SLOPE:
        # Such uninformative trials could reverse the ranking. Use equal weights and no quality terms.
        mean_scores = features.reshape(-1, *weights.shape)[:, 1:, :1].mean(1)
        offset, slope = _fit_logistic_regression(
            mean_scores, is_target, penalty, outlier_fraction, target_prior
        )
        weights = np.zeros_like(weights)
        weights[0, 0] = offset
        weights[1:, 0] = max(slope, MIN_SLOPE) / system_count
    params = CalibrationParams(**statistics, weights=weights.ravel(), outliers=np.array(outlier_fraction))
    return cast(Arrays, params)


def train_decision_calibration(
    scores: Array, quality: Array, is_target: Array, outlier_fraction: float = 0
) -> Arrays:
    """Fit the calibration of a model's decisions, shipped, exported or tuned, as `train_calibration` does.

    Outlying target trials are down-weighted in training, but put no floor under the ratios.
    """
    params = train_calibration(
        scores, quality, is_target, DECISION_PENALTY, outlier_fraction, DECISION_TARGET_PRIOR
    )
    return params | {"outliers": np.array(0.0)}


def apply_calibration(scores: Array, quality: Array | None, params: CalibrationParams | Batch) -> Array:
    """Fuse and calibrate `scores` [..., systems], and return float32 log-likelihood ratios [...].

    `quality` [..., measures] broadcasts with `scores`; None stands for the training trials' mean quality.
    `params` may be an archive or any other mapping that has the keys of `CalibrationParams`.
    """
    calibration = cast(CalibrationParams, params)
    if quality is None:
        quality = calibration["quality_mean"]
    llrs = _compute_features(scores, quality, calibration) @ calibration["weights"]
    return _mix_in_outliers(llrs, float(calibration["outliers"])).astype(np.float32)


def _prepend_ones(values: Array) -> Array:
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


def _standardize_quality(quality: Array, statistics: InputStatistics) -> Array:
    # Clipping keeps the linear model from extrapolating beyond the training trials.
    clipped = quality.clip(*statistics["quality_range"])
    return (clipped - statistics["quality_mean"]) / statistics["quality_deviation"]


def _compute_features(scores: Array, quality: Array, statistics: InputStatistics) -> Array:
    """Return the flattened outer product of the standardized [1, scores] and [1, quality]."""
    score_terms = _prepend_ones((scores - statistics["score_mean"]) / statistics["score_deviation"])
    quality_terms = _prepend_ones(_standardize_quality(quality, statistics))
    products = score_terms[..., :, None] * quality_terms[..., None, :]
    return products.reshape(*products.shape[:-2], -1)


def _fit_logistic_regression(
    features: Array, is_target: Array, penalty: float, outlier_fraction: float, target_prior: float
) -> Array:
    """Return the offset, followed by a weight for each column of `features`."""
    from sklearn.linear_model import LogisticRegression

    impostor_count = (~is_target).sum()
    # A small set of trials may be separable, so it gets stronger regularization.
    alpha = (penalty + 0.1 / min(is_target.sum(), impostor_count)) * 4 * target_prior * (1 - target_prior)
    prior_log_odds = np.log(target_prior / (1 - target_prior))
    regression = LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-8)
    inlier_posteriors = np.ones(len(is_target))
    for _ in range(OUTLIER_EM_ITERATIONS if outlier_fraction else 1):
        target_weights = inlier_posteriors / inlier_posteriors[is_target].sum()
        trial_weights = np.where(
            is_target, target_prior * target_weights, (1 - target_prior) / impostor_count
        )
        llrs = regression.fit(features, is_target, trial_weights).decision_function(features) - prior_log_odds
        inlier_llrs = llrs + np.log1p(-outlier_fraction)
        inlier_posteriors = np.exp(inlier_llrs - _mix_in_outliers(llrs, outlier_fraction))
    return np.r_[regression.intercept_ - prior_log_odds, regression.coef_[0]]


def _compute_min_slope(weights: Array, statistics: InputStatistics) -> float:
    """Return the slope that `MIN_SLOPE` bounds, at the quality where it is smallest."""
    slopes = weights[1:].sum(0)
    quality_extremes = _standardize_quality(statistics["quality_range"], statistics)
    return float(slopes[0] + (quality_extremes * slopes[1:]).min(0).sum())


def _mix_in_outliers(llrs: Array, outlier_fraction: float) -> Array:
    """Return the log-likelihood ratios of a target model that has outliers, whose own ratio is 1.

    The result is at least log(`outlier_fraction`): no score excludes a target trial that is an outlier.
    """
    if not outlier_fraction:
        return llrs
    return np.logaddexp(llrs + np.log1p(-outlier_fraction), np.log(outlier_fraction))
