"""The back end that ships for CAM++: the cosine of whitened embeddings, calibrated as a log-likelihood ratio.

recipes/pretrained fits its parameters. The column `heard` is an embedding's speech duration in seconds.
"""

import logging
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from spkid.arrays import Array, Arrays, Batch, encode_labels, group_rows, normalize_length
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.sampling import UTTERANCES_PER_SPEAKER_DRAW
from spkid.core.settings import GeneralSettings, Section, doc
from spkid.errors import SpkidError
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_file_digest
from spkid.models.linear_transforms import (
    compute_class_means,
    compute_whitening_matrix,
    estimate_covariance,
    subtract_class_means,
)
from spkid.models.neural.extractor import DEFAULT_MODEL, Neural, NeuralSettings
from spkid.models.neural.hub import MODEL_DIRECTORY_VARIABLE
from spkid.scoring.calibration import apply_calibration, train_decision_calibration

log = logging.getLogger(__name__)

PRETRAINED_MODEL_PATH = Path(__file__).with_name("pretrained.h5")
RIDGE = 1.0
"""Added to the within-speaker covariance, in units of its mean eigenvalue, as it has only 500 speakers."""
MAX_WEIGHT_SECONDS = 10
"""The speech duration above which a recording's weight in a centroid stops growing."""
MAX_CALIBRATION_SECONDS = 30
"""The speech duration above which the calibration's duration term is constant."""
CALIBRATION_PREFIX = "calibration."

ADAPTATION_OUTLIER_FRACTION = 0.02
"""A user's background may have wrong labels."""
ADAPTATION_WEIGHTS = (0.3, 0.7)
"""The candidate weights of a user's background in the mean and the within-speaker covariance."""
MAX_ADAPTATION_UTTERANCES = 3000
MIN_ADAPTATION_SPEAKERS = 12
MAX_IMPOSTOR_PAIRS = 1e5
"""Impostor trials are sampled from about this many ordered pairs of each fold."""
MIN_BASELINE_ERRORS = 20
MIN_RELATIVE_ERROR_REDUCTION = 0.1


class _AdaptationTrials(NamedTuple):
    """Held-out trials: `cosines` [trials], `quality` [trials, 3] and `is_target` [trials]."""

    cosines: Array
    quality: Array
    is_target: Array


def compute_centroid(embeddings: Array, speech_seconds: Array) -> Array:
    """Return the mean [D] of the length-normalized `embeddings` [N, D], weighted by `speech_seconds` [N]."""
    weights = np.sqrt(np.minimum(speech_seconds, MAX_WEIGHT_SECONDS))
    return np.average(normalize_length(embeddings), 0, weights).astype(np.float32)


def compute_regularized_whitener(within_covariance: Array) -> Array:
    """Return the matrix [D, D] that whitens `within_covariance` [D, D] plus a ridge."""
    dim = len(within_covariance)
    ridge = RIDGE * np.trace(within_covariance) / dim * np.eye(dim)
    return compute_whitening_matrix(within_covariance + ridge).astype(np.float32)


def _project_embeddings(embeddings: Array, mean: Array, whitener: Array) -> Array:
    """Center, whiten and length-normalize `embeddings` [N, D]."""
    return normalize_length((embeddings - mean) @ whitener)


def compute_trial_features(models: Batch, tests: Batch, params: Batch) -> tuple[Array, Array]:
    """Return the cosines [tests, models] and the quality measures [tests, models, 3] of all trials.

    The measures are the sum of the two sides' inverse square-root durations, the inner product of their
    channel factors, and the sum of those factors' squared norms.
    """
    sides = normalize_length(tests["raw"]), models["centroid"]
    test_channels, model_channels = (
        (normalize_length(side) - params["channel_mean"]) @ params["channels"] for side in sides
    )
    duration_terms = [np.minimum(side["heard"], MAX_CALIBRATION_SECONDS) ** -0.5 for side in (tests, models)]
    quality = [
        np.add.outer(*duration_terms),
        test_channels @ model_channels.T,
        np.add.outer(np.square(test_channels).sum(1), np.square(model_channels).sum(1)),
    ]
    projected_tests, projected_models = (
        _project_embeddings(side, params["mean"], params["whitener"]) for side in sides
    )
    return projected_tests @ projected_models.T, np.stack(quality, -1)


def compute_llrs(cosines: Array, quality: Array, params: Batch) -> Array:
    """Convert `cosines` [...] and their `quality` [..., 3] to log-likelihood ratios [...]."""
    calibration = {
        name.removeprefix(CALIBRATION_PREFIX): params[name]
        for name in params
        if name.startswith(CALIBRATION_PREFIX)
    }
    return apply_calibration(cosines[..., None], quality, calibration)


def train_llr_calibration(
    cosines: Array, quality: Array, is_target: Array, outlier_fraction: float = 0
) -> Arrays:
    """Fit the parameters of `compute_llrs` to `cosines` [trials] and `quality` [trials, 3]."""
    calibration = train_decision_calibration(cosines[:, None], quality, is_target, outlier_fraction)
    return {CALIBRATION_PREFIX + name: array for name, array in calibration.items()}


def _adapt_projection(params: Batch, embeddings: Array, speakers: Array, weight: float) -> Arrays:
    """Interpolate the mean and the within-speaker covariance with those of `embeddings`, by `weight`."""
    speaker_rows = group_rows(speakers)
    domain_covariance = estimate_covariance(subtract_class_means(embeddings, speaker_rows))
    domain_mean = compute_class_means(embeddings, speaker_rows).mean(0)
    within_covariance = (1 - weight) * params["within"] + weight * domain_covariance
    mean = (1 - weight) * params["mean"] + weight * domain_mean
    return {**params, "mean": mean, "whitener": compute_regularized_whitener(within_covariance)}


def _select_trials(is_target: Array, is_same_session: Array) -> Array:
    """Return a mask [N, N] of distinct pairs: a sample of the impostors, and the cross-session targets.

    If no target pair crosses sessions, all target pairs are selected.
    """
    mask = np.tri(len(is_target), k=-1, dtype=bool)
    if (is_target & ~is_same_session).any():
        mask &= ~(is_target & is_same_session)
    is_sampled = np.random.default_rng(0).random(mask.shape) < MAX_IMPOSTOR_PAIRS / mask.size
    return mask & (is_target | is_sampled)


def _cross_validate_adaptation(params: Batch, batch: Batch, weight: float) -> _AdaptationTrials:
    """Score the pairs within each half of the speakers, after adapting to the other half by `weight`."""
    embeddings = normalize_length(batch["raw"])
    speakers = encode_labels(batch["speaker"])[1]
    sessions = encode_labels(batch["session"])[1]
    folds = []
    for is_held_out in (speakers % 2 == 0, speakers % 2 == 1):
        adapted_params = _adapt_projection(params, embeddings[~is_held_out], speakers[~is_held_out], weight)
        tests = {"raw": embeddings[is_held_out], "heard": batch["heard"][is_held_out]}
        models = {"centroid": tests["raw"], "heard": tests["heard"]}
        cosines, quality = compute_trial_features(models, tests, adapted_params)
        is_target = np.equal.outer(speakers[is_held_out], speakers[is_held_out])
        mask = _select_trials(is_target, np.equal.outer(sessions[is_held_out], sessions[is_held_out]))
        folds.append((cosines[mask], quality[mask], is_target[mask]))
    return _AdaptationTrials(*map(np.concatenate, zip(*folds)))


def _count_misses_at_eer(trials: _AdaptationTrials) -> int:
    """Return the number of target trials that are rejected at the equal error rate of the cosines."""
    targets = np.sort(trials.cosines[trials.is_target])
    impostors = np.sort(trials.cosines[~trials.is_target])
    miss_rates = np.arange(len(targets)) / len(targets)
    false_accept_rates = 1 - impostors.searchsorted(targets) / len(impostors)
    return int((miss_rates < false_accept_rates).sum())


class PretrainedSettings(Section, frozen=True):
    """The back end that ships for CAM++. Its scores are log-likelihood ratios."""

    adapt: Annotated[
        bool, doc("Domain adaptation to the background, if there is one and it lowers the held-out EER.")
    ] = True


class PretrainedBackend(Scorer[PretrainedSettings]):
    """The scorer `pretrained`. It implements the protocols of `spkid.inference.scorer_capabilities`.

    A speaker model holds only the network's own embeddings, so it stays valid if this back end changes.
    """

    name = "pretrained"
    Settings = PretrainedSettings
    is_calibrated = True
    is_symmetric = True
    settings_without_background = {"adapt": False}
    training_stage = "train-svm"
    trains_exclusively = True

    @property
    def reads(self) -> tuple[str, ...]:
        has_default_network = replace(self.config[NeuralSettings], exact=False) == NeuralSettings()
        if self.config[GeneralSettings].vector != Neural.name or not has_default_network:
            raise SpkidError(
                f"The scorer pretrained is for {DEFAULT_MODEL} with the default `neural` keys; a local copy "
                f"goes in the directory {MODEL_DIRECTORY_VARIABLE}. For anything else, try scorer=cosine."
            )
        return "raw", "heard"

    @property
    def learns(self) -> str:
        return "backend" if self.settings.adapt else ""

    @property
    def embedding_dim(self) -> int:
        return len(self._effective_params["mean"])

    @cached_property
    def _effective_params(self) -> Batch:
        """The trained parameters, or else the shipped ones."""
        return self.params or Archive(PRETRAINED_MODEL_PATH, f"systems/0/{self.name}")

    def get_cache_settings(self) -> dict[str, Any]:
        return {"shipped": compute_file_digest(str(PRETRAINED_MODEL_PATH))}

    def export_params(self) -> Batch:
        return self._effective_params

    def train(self, data: Data) -> Arrays:
        """Return the parameters adapted to `data` if that lowers the held-out EER, else the shipped ones."""
        shipped_params = dict(self._effective_params)
        batch = data.spread(MAX_ADAPTATION_UTTERANCES, self.seed, UTTERANCES_PER_SPEAKER_DRAW).read()
        if sum(len(rows) > 1 for rows in group_rows(batch["speaker"])) < MIN_ADAPTATION_SPEAKERS:
            return shipped_params
        trials = {
            weight: _cross_validate_adaptation(shipped_params, batch, weight)
            for weight in (0, *ADAPTATION_WEIGHTS)
        }
        error_counts = {weight: _count_misses_at_eer(trials[weight]) for weight in trials}
        best_weight = min(ADAPTATION_WEIGHTS, key=error_counts.__getitem__)
        baseline_errors = error_counts[0]
        is_improved = (
            baseline_errors >= MIN_BASELINE_ERRORS
            and error_counts[best_weight] < (1 - MIN_RELATIVE_ERROR_REDUCTION) * baseline_errors
        )
        log.info(
            "The back end is %s: %d held-out errors without adapting, %d with.",
            "adapted to the background" if is_improved else "kept as shipped",
            baseline_errors,
            error_counts[best_weight],
        )
        if not is_improved:
            return shipped_params
        embeddings = normalize_length(batch["raw"])
        adapted_params = _adapt_projection(shipped_params, embeddings, batch["speaker"], best_weight)
        return adapted_params | train_llr_calibration(*trials[best_weight], ADAPTATION_OUTLIER_FRACTION)

    def enrol_one(self, utterances: Batch) -> Arrays:
        return {
            "centroid": compute_centroid(utterances["raw"], utterances["heard"]),
            "heard": utterances["heard"].sum(),
        }

    def score(self, models: Batch, tests: Batch) -> Array:
        cosines, quality = compute_trial_features(models, tests, self._effective_params)
        return compute_llrs(cosines, quality, self._effective_params)

    def get_embeddings(self, batch: Batch) -> Array:
        params = self._effective_params
        return _project_embeddings(
            normalize_length(batch["raw"]), params["embedding_mean"], params["embedding_whitener"]
        )

    def invert_embeddings(self, embeddings: Array, speech_seconds: Array) -> Arrays:
        """Return the unit vectors whose projections have the directions of `embeddings` [N, D]."""
        mean = self._effective_params["embedding_mean"]
        directions = normalize_length(
            np.linalg.solve(self._effective_params["embedding_whitener"].T, embeddings.T).T
        )
        projections = directions @ mean
        distances = np.sqrt(np.square(projections) + 1 - mean @ mean) - projections
        return {"raw": (mean + distances[:, None] * directions).astype(np.float32), "heard": speech_seconds}

    def classify_speech(self, batch: Batch) -> Array:
        """Return whether each row is speech, by a linear classifier on its embedding."""
        coefficients = self._effective_params["speech"]
        return normalize_length(batch["raw"]) @ coefficients[:-1] + coefficients[-1] > 0

    def load_held_out_scores(self) -> Batch:
        """Return the scores of the held-out trials in recipes/pretrained."""
        return Archive(PRETRAINED_MODEL_PATH, "held_out")
