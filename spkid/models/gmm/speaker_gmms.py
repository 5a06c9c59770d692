"""Gaussian mixtures that are fitted directly to one speaker or recording, without adapting a UBM."""

from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_batch_slices
from spkid.core.data import Data
from spkid.core.method import MethodClasses, Scorer
from spkid.core.sampling import sample_frames, select_longest_speakers
from spkid.core.settings import Section, Size, doc, fit_size, get_max_size
from spkid.models.gmm import em
from spkid.models.gmm.mixture import CPU_CACHE_ELEMENTS, Gmm, expand_frames, log_sum_exp
from spkid.models.gmm.ubm import Ubm
from spkid.parallel import map_in_threads

MAX_COHORT_SPEAKER_FRAMES = 6000
FRAME_BATCH_SIZE = 512


def fit_gmm(
    frames: Array,
    component_count: int,
    variance_floor: Array,
    iteration_count: int,
    seed: int,
    full_covariance: bool = False,
) -> Gmm:
    """Fit a mixture to `frames` [T, D] by EM, with randomly chosen frames as the initial means.

    A full-covariance mixture starts from the diagonal one, and takes `iteration_count` more iterations.
    """
    means = frames[np.random.default_rng(seed).choice(len(frames), component_count, replace=False)]
    variances = np.tile(np.maximum(frames.var(0, dtype=np.float64), variance_floor), (component_count, 1))
    weights = np.full(component_count, 1 / component_count)
    gmm = em.run_em(Gmm(weights, means, variances), frames, variance_floor, iteration_count)
    if full_covariance:
        gmm = em.run_em(em.convert_to_full_covariance(gmm), frames, variance_floor, iteration_count)
    return gmm


def repeat_components(gmm: Gmm, component_count: int) -> Gmm:
    """Return the same density with `component_count` components, by cyclic copies that divide the weight."""
    sources = np.arange(component_count) % gmm.component_count
    return Gmm((gmm.weights / np.bincount(sources))[sources], gmm.means[sources], gmm.variances[sources])


def compute_mean_log_likelihoods(coefficients: Array, frames: Array, full_covariance: bool) -> Array:
    """Return the log-likelihood per frame [models] of `frames` [T, D] under each model.

    `coefficients` [models, C, terms] stacks the models' transposed `Gmm.coefficients`.
    """
    model_count, component_count, term_count = coefficients.shape
    totals = np.zeros(model_count)
    for frame_block in make_batch_slices(len(frames), FRAME_BATCH_SIZE):
        terms = expand_frames(frames[frame_block], full_covariance)
        model_batch_size = max(CPU_CACHE_ELEMENTS // (component_count * len(terms)), 1)
        for model_block in make_batch_slices(model_count, model_batch_size):
            # With frames on the last axis, the sum over components adds contiguous rows.
            log_joint = coefficients[model_block].reshape(-1, term_count) @ terms.T
            totals[model_block] += log_sum_exp(log_joint.reshape(-1, component_count, len(terms)), 1).sum(1)
    return totals / len(frames)


def _score_utterances(models: Batch, utterances: Array) -> Array:
    """Return the log-likelihood per frame [utterances, models] under the mixture in each row of `models`."""
    gmms = map(Gmm, models["weights"], models["means"], models["variances"])
    coefficients = np.ascontiguousarray([gmm.coefficients.T for gmm in gmms])
    is_full = models["variances"].ndim == 4
    return np.array([compute_mean_log_likelihoods(coefficients, frames, is_full) for frames in utterances])


class SpeakerGmmSettings(Section, frozen=True):
    """A GMM fitted to each speaker's frames, scored by its log-likelihood ratio per frame."""

    gaussians: Annotated[Size, doc("Components of each speaker's mixture.", ge=1, le=1024)] = "up to 64"
    covariance: Annotated[Literal["diagonal", "full"], doc("Covariance type.")] = "diagonal"
    passes: Annotated[int, doc("EM iterations.", ge=1, le=1000)] = 15
    variance_floor: Annotated[
        float, doc("Variance floor, as a fraction of the speaker's overall variance.", gt=0, le=1)
    ] = 0.6
    against: Annotated[
        Literal["ubm", "cohort"], doc("The ratio's denominator: the UBM, or a cohort of background speakers.")
    ] = "ubm"
    cohort: Annotated[Size, doc("Cohort size: the speakers with the most audio.", ge=1, le=1000)] = "up to 40"

    def find_unused_keys(self) -> dict[str, str]:
        return self._mark_unused_if(self.against == "ubm", "gmm.against is ubm", "cohort")


class SpeakerGmmScorer(Scorer[SpeakerGmmSettings]):
    """Models a speaker by a maximum-likelihood mixture, and scores it against the UBM or a cohort."""

    name = "gmm"
    Settings = SpeakerGmmSettings
    random = True

    @property
    def learns(self) -> str:
        return "cohort-gmms" if self.settings.against == "cohort" else ""

    @property
    def uses(self) -> MethodClasses:
        return (Ubm,) if self.settings.against == "ubm" else ()

    def _fit_speaker_gmm(self, frames: Array, speaker: str) -> Arrays:
        """Return a mixture's arrays, padded to the configured size so that all the models stack."""
        settings = self.settings
        is_full = settings.covariance == "full"
        frames_per_gaussian = em.MIN_FRAMES_PER_GAUSSIAN + (2 * frames.shape[1] if is_full else 0)
        max_components = max(len(frames) // frames_per_gaussian, 1)
        reason = f"{speaker} has {len(frames):,} frames"
        component_count = fit_size(settings.gaussians, max_components, "gmm.gaussians", reason)
        variance_floor = em.compute_variance_floor(frames, settings.variance_floor)
        gmm = fit_gmm(frames, component_count, variance_floor, settings.passes, self.seed, is_full)
        return repeat_components(gmm, get_max_size(settings.gaussians)).to_arrays()

    def train(self, data: Data) -> Arrays:
        """Fit the cohort's mixtures, and return their stacked parameters."""
        speakers = data.column("speaker")

        def fit_cohort_speaker(rows: Array) -> Arrays:
            frames = sample_frames(data.select(rows), MAX_COHORT_SPEAKER_FRAMES, self.seed)
            return self._fit_speaker_gmm(frames, speakers[rows[0]])

        speaker_rows = select_longest_speakers(data, self.settings.cohort, "gmm.cohort")
        cohort = list(map_in_threads(fit_cohort_speaker, speaker_rows))
        return {name: np.stack([gmm[name] for gmm in cohort]) for name in cohort[0]}

    def enrol_one(self, utterances: Batch) -> Arrays:
        return self._fit_speaker_gmm(np.concatenate(utterances["frames"]), utterances["speaker"][0])

    def score(self, models: Batch, tests: Batch) -> Array:
        cohort = self.params
        if self.settings.against == "ubm":
            cohort = {name: array[None] for name, array in self.part(Ubm).gmm.to_arrays().items()}
        cohort_scores = _score_utterances(cohort, tests["frames"])
        background_scores = log_sum_exp(cohort_scores) - np.log(cohort_scores.shape[1])
        return _score_utterances(models, tests["frames"]) - background_scores[:, None]
