"""The thesis's embedding: the stacked means of a mixture that is fitted to one recording."""

from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.method import Vector
from spkid.core.settings import Section, doc
from spkid.models.gmm.em import compute_variance_floor
from spkid.models.gmm.speaker_gmms import fit_gmm, repeat_components

VARIANCE_FLOOR_RATIO = 0.05


class RecordingGmmSettings(Section, frozen=True):
    """The stacked means of a GMM that EM fits to the utterance alone, with no UBM."""

    gaussians: Annotated[int, doc("Number of components, and so of stacked means.", ge=1, le=4096)] = 8
    least_frames: Annotated[
        int, doc("Minimum frames per component. A shorter recording gets fewer, and its means repeat.", ge=2)
    ] = 4
    passes: Annotated[int, doc("EM iterations.", ge=1, le=1000)] = 8


class RecordingGmmExtractor(Vector[RecordingGmmSettings]):
    """Fits a mixture to each utterance, and flattens its means into an embedding [C × D]."""

    name = "recording-gmm"
    Settings = RecordingGmmSettings
    random = True

    def _extract_embedding(self, frames: Array) -> Array:
        settings = self.settings
        component_count = min(settings.gaussians, max(len(frames) // settings.least_frames, 1))
        variance_floor = compute_variance_floor(frames, VARIANCE_FLOOR_RATIO)
        gmm = fit_gmm(frames, component_count, variance_floor, settings.passes, self.seed)
        return repeat_components(gmm, settings.gaussians).means.ravel()

    def apply(self, batch: Batch) -> Arrays:
        return {"raw": np.array([self._extract_embedding(frames) for frames in batch["frames"]], np.float32)}
