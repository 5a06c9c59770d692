"""Polynomial SVMs that classify frames (Schmidt and Gish, 1996)."""

from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, make_batch_slices
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.errors import SpkidError
from spkid.models.frame_level.classifier import FrameClassifier
from spkid.models.frame_level.codebook import train_codebook
from spkid.parallel import map_in_threads
from spkid.scoring.svm import solve_svm

MAX_TOTAL_CODEWORDS = 8192
"""Over all the speakers. The Gram matrix grows with its square."""
FRAME_BATCH_SIZE = 256
SUPPORT_VECTOR_BATCH_SIZE = 512


class FrameSvmSettings(Section, frozen=True):
    """A one-versus-rest SVM on frames for each speaker. A score is its mean output."""

    degree: Annotated[int, doc("Degree of the kernel (1 + x·y / dimension) ^ degree.", ge=1, le=10)] = 3
    c: Annotated[float, doc("The SVM's C: the cost of a margin violation.", gt=0)] = 1.0
    codewords: Annotated[
        Size, doc("Codebook size: the k-means centroids that represent each speaker's frames.", ge=1)
    ] = "up to 128"


def compute_polynomial_kernel(left: Array, right: Array, degree: int) -> Array:
    """Return (1 + x·y / D) ^ `degree` for the rows of two matrices, as [left rows, right rows]."""
    base = (left / np.float32(left.shape[1])) @ right.T
    base += 1
    power = np.square(base) if degree > 1 else base
    for _ in range(degree - 2):  # Several times faster than np.power.
        power *= base
    return power


class FrameSvmScorer(FrameClassifier[FrameSvmSettings]):
    """Trains every speaker's SVM on the same Gram matrix, that of all the speakers' codewords."""

    name = "frame-svm"
    Settings = FrameSvmSettings

    def _choose_codebook_size(self, speaker_frames: list[Array]) -> int:
        speaker_count = len(speaker_frames)
        if speaker_count > MAX_TOTAL_CODEWORDS:
            raise SpkidError(
                f"frame-svm takes at most {MAX_TOTAL_CODEWORDS:,} speakers, got {speaker_count:,}."
            )
        min_frame_count = min(map(len, speaker_frames))
        max_size = min(MAX_TOTAL_CODEWORDS // speaker_count, min_frame_count)
        reason = (
            f"{speaker_count} speakers share {MAX_TOTAL_CODEWORDS:,} codewords, "
            f"and one has {min_frame_count:,} frames"
        )
        return fit_size(self.settings.codewords, max_size, "frame-svm.codewords", reason)

    def fit_classifier(self, speaker_frames: list[Array]) -> Arrays:
        codebook_size = self._choose_codebook_size(speaker_frames)
        codebooks = map_in_threads(
            lambda frames: train_codebook(frames, codebook_size, self.seed), speaker_frames
        )
        codewords = np.concatenate(list(codebooks))
        gram = compute_polynomial_kernel(codewords, codewords, self.settings.degree)

        def train_speaker_svm(target_rows: slice) -> tuple[Array, float]:
            impostor_rows = np.delete(np.arange(len(gram)), target_rows)
            target_gram = gram[target_rows, target_rows]
            solution = solve_svm(target_gram, gram[target_rows], gram, impostor_rows, self.settings.c)
            weights = solution.impostor_weights  # One for every codeword, with zeros for the speaker's.
            weights[target_rows] = solution.target_weights
            return weights, solution.bias

        speaker_svms = map_in_threads(train_speaker_svm, make_batch_slices(len(gram), codebook_size))
        weights, biases = map(np.array, zip(*speaker_svms))
        is_support_vector = weights.any(0)
        return {
            "support": codewords[is_support_vector],
            "weights": weights[:, is_support_vector],
            "biases": biases,
        }

    def compute_mean_outputs(self, frames: Array) -> Array:
        # An output is linear in the kernel, so the kernel is averaged first, once for all the speakers.
        support_vectors = self.params["support"]
        kernel_sums = np.zeros(len(support_vectors))
        for frame_block in make_batch_slices(len(frames), FRAME_BATCH_SIZE):
            block_frames = frames[frame_block]
            ones = np.ones(len(block_frames), np.float32)
            for support_block in make_batch_slices(len(support_vectors), SUPPORT_VECTOR_BATCH_SIZE):
                kernel = compute_polynomial_kernel(
                    block_frames, support_vectors[support_block], self.settings.degree
                )
                kernel_sums[support_block] += ones @ kernel
        return self.params["weights"] @ (kernel_sums / len(frames)) + self.params["biases"]
