"""The universal background model (UBM) and its training."""

import logging
from functools import cached_property, partial
from typing import Annotated, Literal, cast

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Method, Passes
from spkid.core.sampling import sample_frames
from spkid.core.settings import Config, Section, Size, doc, fit_size, get_max_size
from spkid.models.gmm import em
from spkid.models.gmm.mixture import BaumWelchStatistics, Gmm

log = logging.getLogger(__name__)

UTTERANCE_BATCH_SIZE = 32
TRAINING_CURVE = "curve.UBM log-likelihood per frame"


class UbmSettings(Section, frozen=True):
    """The universal background model (UBM): one Gaussian mixture for all speakers."""

    gaussians: Annotated[Size, doc("Number of components.", ge=1, le=16384)] = "up to 256"
    covariance: Annotated[Literal["diagonal", "full"], doc("Covariance type.")] = "diagonal"
    start: Annotated[Literal["split", "kmeans"], doc("Initialization: binary splits or k-means.")] = "split"
    start_frames: Annotated[int, doc("Frames per component during initialization.", ge=20, le=10000)] = 300
    start_passes: Annotated[int, doc("EM iterations after each split.", ge=1, le=100)] = 4
    passes: Annotated[int, doc("EM iterations over the background.", ge=1, le=1000)] = 3
    hours: Annotated[
        float | None, doc("Maximum hours per EM iteration, sampled evenly over speakers; null for all.", gt=0)
    ] = 2.0
    variance_floor: Annotated[
        float, doc("Variance floor, as a fraction of the global variance.", gt=0, le=1)
    ] = 0.01

    def find_unused_keys(self) -> dict[str, str]:
        return self._mark_unused_if(self.start == "kmeans", "it starts by k-means", "start_passes")


def _accumulate_batch_statistics(gmm: Gmm, config: Config, batch: Batch) -> Arrays:
    frames = np.concatenate(batch["frames"])
    return cast(Arrays, gmm.accumulate_statistics(frames, second_order=True, device=config.device))


def _count_frames(data: Data) -> int:
    return sum(len(frames) for rows in data.blocks(64) for frames in data.read(rows)["frames"])


class Ubm(Method[UbmSettings]):
    """Trains the UBM. A method that lists it in `uses` reads the mixture as `self.part(Ubm).gmm`."""

    name = "ubm"
    Settings = UbmSettings
    learns = "ubm"
    is_shareable = True

    @cached_property
    def gmm(self) -> Gmm:
        """The trained mixture."""
        return Gmm.from_arrays(self.params)

    def compute_log_likelihood_deficit(self, frames: Array) -> float:
        """Return how far the mean log-likelihood of `frames` [T, D] is below that of the training frames."""
        log_likelihoods = self.gmm.compute_log_likelihoods(frames.astype(np.float32))
        return float(self.params[TRAINING_CURVE][-1] - log_likelihoods.mean())

    def _initialize_gmm(self, data: Data) -> Arrays:
        """Return the arrays of the initial mixture, trained on a sample of frames, and its variance floor."""
        settings = self.settings
        requested_components = get_max_size(settings.gaussians)
        sample_size = max(requested_components, em.MIN_SAMPLE_GAUSSIANS) * settings.start_frames
        frames = sample_frames(data, sample_size, self.seed)

        frame_count = len(frames)
        if frame_count < requested_components * em.MIN_FRAMES_PER_GAUSSIAN:
            # The sample has only part of each long utterance, so the corpus may still have enough frames.
            frame_count = _count_frames(data)
        max_components = em.count_supported_gaussians(frame_count)
        reason = f"there are {frame_count:,} frames"
        component_count = fit_size(settings.gaussians, max_components, "ubm.gaussians", reason)

        variance_floor = em.compute_variance_floor(frames, settings.variance_floor)
        if settings.start == "kmeans":
            gmm = em.initialize_by_kmeans(frames, component_count, variance_floor, self.seed)
        else:
            gmm = em.train_by_splitting(
                frames,
                component_count,
                variance_floor,
                settings.start_passes,
                settings.start_frames,
                self.config.device,
            )
        if settings.covariance == "full":
            gmm = em.convert_to_full_covariance(gmm)
        return {**gmm.to_arrays(), "floor": variance_floor}

    def train_in_passes(self, data: Data, passes: Passes) -> Arrays:
        """Initialize the mixture, then run EM on at most `ubm.hours` of `data`."""
        initial_params = passes.run_once(partial(self._initialize_gmm, data))
        gmm = Gmm.from_arrays(initial_params)
        if self.settings.hours is not None:
            fraction = 3600 * self.settings.hours / max(data.column("seconds").sum(), 1)
            data = data.spread(max(round(fraction * data.count), 1), self.seed)
        curve = []
        for iteration in range(1, self.settings.passes + 1):
            blocks = data.blocks(UTTERANCE_BATCH_SIZE)
            totals = passes.total(partial(_accumulate_batch_statistics, gmm, self.config), data, blocks)
            statistics = cast(BaumWelchStatistics, totals)
            curve.append(statistics["log_likelihood"] / statistics["counts"].sum())
            log.debug("train-ubm: pass %d, log-likelihood per frame %.4f", iteration, curve[-1])
            gmm = em.run_m_step(statistics, initial_params["floor"])
        return {**gmm.to_arrays(), TRAINING_CURVE: np.array(curve)}
