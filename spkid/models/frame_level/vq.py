"""Vector quantization (VQ) with a codebook for each speaker (Soong, Rosenberg, Rabiner and Juang, 1985)."""

from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section, Size, doc, fit_size, get_max_size
from spkid.models.frame_level.codebook import (
    compute_distance_coefficients,
    compute_distortions,
    train_codebook,
)
from spkid.models.frame_level.standardization import FrameStandardizer

MIN_FRAMES_PER_CODEWORD = 4
MAX_BACKGROUND_FRAMES = 50_000


class VqSettings(Section, frozen=True):
    """Vector quantization: the distortion under the background's codebook, minus that under a speaker's."""

    codewords: Annotated[Size, doc("Codebook size.", ge=1, le=4096)] = "up to 128"


class VqScorer(Scorer[VqSettings]):
    """Models the background and each speaker by a k-means codebook of standardized frames."""

    name = "vq"
    Settings = VqSettings
    learns = "codebook"
    random = True

    def _train_padded_codebook(self, frames: Array, source_name: str) -> Array:
        """Return a codebook that repeats up to the configured size, which changes no distortion."""
        max_codewords = max(len(frames) // MIN_FRAMES_PER_CODEWORD, 1)
        reason = f"{source_name} has {len(frames):,} frames"
        codeword_count = fit_size(self.settings.codewords, max_codewords, "vq.codewords", reason)
        codebook = train_codebook(frames, codeword_count, self.seed)
        return np.resize(codebook, (get_max_size(self.settings.codewords), frames.shape[1]))

    def train(self, data: Data) -> Arrays:
        frames = sample_frames(data, MAX_BACKGROUND_FRAMES, self.seed)
        standardizer = FrameStandardizer.from_frames(frames)
        codebook = self._train_padded_codebook(
            standardizer.standardize_frames(frames), "the background sample"
        )
        return {**standardizer.to_arrays(), "codebook": codebook}

    def enrol_one(self, utterances: Batch) -> Arrays:
        standardizer = FrameStandardizer.from_arrays(self.params)
        frames = standardizer.standardize_frames(np.concatenate(utterances["frames"]))
        return {"codebook": self._train_padded_codebook(frames, utterances["speaker"][0])}

    def score(self, models: Batch, tests: Batch) -> Array:
        standardizer = FrameStandardizer.from_arrays(self.params)
        # The background is codebook 0.
        codebooks = np.concatenate([self.params["codebook"][None], models["codebook"]])
        coefficients = compute_distance_coefficients(codebooks)
        test_frames = map(standardizer.standardize_frames, tests["frames"])
        distortions = np.array([compute_distortions(coefficients, frames) for frames in test_frames])
        return distortions[:, :1] - distortions[:, 1:]
