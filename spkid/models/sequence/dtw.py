"""Dynamic time warping (DTW) with the symmetric step pattern of Sakoe and Chiba (1978)."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch, group_rows, make_batch_slices
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.models.sequence.jit import compile_lazily
from spkid.models.sequence.phrases import check_enrollment_texts, extract_phrases, match_claimed_phrases
from spkid.ragged_offsets import RaggedOffsets

TEMPLATE_BATCH_SIZE = 32
MAX_BLOCK_ELEMENTS = 1 << 18
"""Bounds test frames × template positions × templates in one block of distances."""
MIN_BLOCK_FRAMES = 16
MAX_REFERENCE_FRAMES = 500
"""References are truncated, so that long background recordings do not set the cost of a trial."""


@compile_lazily
def _advance_costs(path_costs: Array, squared_distances: Array) -> None:
    """Update `path_costs` [1 + positions, templates] in place, for each test frame in turn.

    `squared_distances` is [frames, positions, templates]. A cell depends on its neighbors, so the innermost
    loop runs across the templates, which lets it be vectorized.
    """
    frame_count, position_count, template_count = squared_distances.shape
    diagonal = np.empty(template_count, np.float32)
    for frame in range(frame_count):
        for template in range(template_count):
            diagonal[template] = path_costs[0, template]
            path_costs[0, template] = np.inf
        for position in range(position_count):
            left = path_costs[position]
            current = path_costs[position + 1]
            squares = squared_distances[frame, position]
            for template in range(template_count):
                distance = np.sqrt(max(squares[template], np.float32(0)))
                above = current[template]
                current[template] = min(diagonal[template] + distance, min(above, left[template])) + distance
                diagonal[template] = above


def _compute_template_coefficients(templates: Sequence[Array], center: Array) -> Array:
    """Return [−2y, 1, ‖y‖²] for each centered template frame y, as [D + 2, positions × templates].

    Their product with the terms of a test frame x is ‖x − y‖². Shorter templates are padded.
    """
    coefficients = np.ones((max(map(len, templates)), len(templates), len(center) + 2), np.float32)
    for index, template in enumerate(templates):
        centered = template - center
        coefficients[: len(template), index, :-2] = -2 * centered
        coefficients[: len(template), index, -1] = np.einsum("td,td->t", centered, centered)
    return np.ascontiguousarray(coefficients.reshape(-1, coefficients.shape[2]).T)


def _compute_test_terms(frames: Array) -> Array:
    """Return [x, ‖x‖², 1] for each frame x, as float32 [T, D + 2]."""
    ones = np.ones(len(frames), np.float32)
    return np.column_stack([frames, np.einsum("td,td->t", frames, frames), ones]).astype(np.float32)


def compute_dtw_distances(tests: Sequence[Array], templates: Sequence[Array]) -> Array:
    """Return the mean Euclidean distance [tests, templates] between frames along the best warping path.

    Each test and template is a matrix [T, D]. A diagonal step counts twice, so the total weight of every path
    is the sum of the two lengths.
    """
    template_lengths = np.array([len(template) for template in templates])
    indices_by_length = np.argsort(template_lengths, kind="stable")
    # Far from the origin, the expanded squared distance would lose the differences to rounding.
    center = templates[0].mean(0)
    test_terms = [_compute_test_terms(test - center) for test in tests]
    distances = np.empty((len(tests), len(templates)), np.float32)
    for template_block in make_batch_slices(len(templates), TEMPLATE_BATCH_SIZE):
        indices = indices_by_length[template_block]
        lengths = template_lengths[indices]
        max_length = lengths[-1]
        columns = np.arange(len(indices))
        coefficients = _compute_template_coefficients([templates[index] for index in indices], center)
        frame_batch_size = max(MAX_BLOCK_ELEMENTS // coefficients.shape[1], MIN_BLOCK_FRAMES)
        for row, terms in enumerate(test_terms):
            path_costs = np.full((1 + max_length, len(indices)), np.inf, np.float32)
            path_costs[0] = 0
            for frame_block in make_batch_slices(len(terms), frame_batch_size):
                squared_distances = terms[frame_block] @ coefficients
                _advance_costs(path_costs, squared_distances.reshape(-1, max_length, len(indices)))
            distances[row, indices] = path_costs[lengths, columns] / (len(terms) + lengths)
    return distances


def _compute_log_mean_nearest(distances: Array, neighbor_count: int) -> Array:
    """Return the log of the mean of each row's `neighbor_count` smallest distances."""
    return np.log(np.sort(distances, axis=1)[:, :neighbor_count].mean(1) + 1e-3)


class DtwSettings(Section, frozen=True):
    """Dynamic time warping of a test against the speaker's enrollment templates of the claimed text."""

    takes: Annotated[int, doc("Number of the speaker's nearest templates to average.", ge=1)] = 2
    references: Annotated[
        Size, doc("Cohort size: background utterances, of any text, that normalize a score.", ge=1, le=10000)
    ] = "up to 300"
    nearest: Annotated[int, doc("Number of the nearest references to average.", ge=1)] = 10


class DtwScorer(Scorer[DtwSettings]):
    """Text-dependent template matching. A speaker's model is the scaled frames of each utterance."""

    name = "dtw"
    Settings = DtwSettings
    learns = "references"
    uses_text = True
    ragged_columns = ("templates", "lengths", "phrases")

    def train(self, data: Data) -> Arrays:
        """Sample the reference templates, and estimate each feature's scale from them."""
        reason = f"there are {data.count:,} background utterances"
        reference_count = fit_size(self.settings.references, data.count, "dtw.references", reason)
        utterances = data.spread(reference_count, self.seed).column("frames")
        references = [frames[:MAX_REFERENCE_FRAMES] for frames in utterances]
        frames = np.concatenate(references)
        scale = 1 / np.maximum(frames.std(0), 1e-3)
        lengths = RaggedOffsets.from_arrays(references).lengths
        return {"scale": scale, "templates": frames * scale, "lengths": lengths}

    @cached_property
    def _reference_templates(self) -> list[Array]:
        return RaggedOffsets(self.params["lengths"]).split(self.params["templates"])

    def enrol(self, batch: Batch) -> Arrays:
        check_enrollment_texts(batch, self.name)
        return super().enrol(batch)

    def enrol_one(self, utterances: Batch) -> Arrays:
        return {
            "templates": np.concatenate(utterances["frames"]) * self.params["scale"],
            "lengths": RaggedOffsets.from_arrays(utterances["frames"]).lengths,
            "phrases": extract_phrases(utterances),
        }

    def score(self, models: Batch, tests: Batch) -> Array:
        """Return log(distance to the references / distance to the speaker); NaN for a phrase not enrolled."""
        test_frames = [frames * self.params["scale"] for frames in tests["frames"]]
        model_templates = [
            RaggedOffsets(lengths).split(frames)
            for frames, lengths in zip(models["templates"], models["lengths"])
        ]
        speaker_costs = np.full((len(test_frames), len(model_templates)), np.nan, np.float32)
        for test_rows, phrase_indices in match_claimed_phrases(models, tests):
            templates = [
                model_templates[model][index]
                for model, indices in phrase_indices.items()
                for index in indices
            ]
            distances = compute_dtw_distances([test_frames[row] for row in test_rows], templates)
            template_counts = [len(indices) for indices in phrase_indices.values()]
            template_models = np.repeat(list(phrase_indices), template_counts)
            for model, columns in zip(phrase_indices, group_rows(template_models)):
                model_distances = distances[:, columns]
                speaker_costs[test_rows, model] = _compute_log_mean_nearest(
                    model_distances, self.settings.takes
                )
        # The references have any text. Those of the claimed text alone would be as far from a wrong word as
        # the speaker's templates are, so a wrong word would not lower the score.
        reference_distances = compute_dtw_distances(test_frames, self._reference_templates)
        reference_costs = _compute_log_mean_nearest(reference_distances, self.settings.nearest)
        return reference_costs[:, None] - speaker_costs
