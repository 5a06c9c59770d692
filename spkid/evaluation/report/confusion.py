"""The confusion matrix of closed-set identification."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from spkid.arrays import Array, encode_labels
from spkid.evaluation.metrics.identification import IdentificationRanks
from spkid.formats.table import write_table

MAX_DISPLAYED_MODELS = 30
MAX_DENSE_CSV_MODELS = 1000


@dataclass(frozen=True)
class ConfusionMatrix:
    """Test counts by true model (rows) and predicted model (columns), for the models in `names`.

    Unless `is_complete`, the last column counts the predictions of all other models.
    """

    names: list[str]
    counts: Array
    is_complete: bool

    @cached_property
    def row_fractions(self) -> Array:
        """Each count as a fraction of its true model's tests."""
        return self.counts / np.maximum(self.counts.sum(1, keepdims=True), 1)


def compute_confusion_matrix(model_names: Array, identification: IdentificationRanks) -> ConfusionMatrix:
    """Return the matrix to display. Of many models, it has only those in the most frequent errors."""
    model_count = len(model_names)
    true_models = identification.true_models[identification.is_enrolled]
    predicted_models = identification.predicted_models[identification.is_enrolled]
    if model_count > MAX_DISPLAYED_MODELS:
        displayed_models = _select_confused_models(true_models, predicted_models, model_count)
    else:
        displayed_models = list(range(model_count))
    displayed_models.sort(key=model_names.__getitem__)

    size = len(displayed_models)
    matrix_indices = np.full(model_count, size)  # The last row and column are for all the other models.
    matrix_indices[displayed_models] = np.arange(size)
    counts = np.zeros((size + 1, size + 1), int)
    np.add.at(counts, (matrix_indices[true_models], matrix_indices[predicted_models]), 1)
    is_complete = size == model_count
    column_count = size if is_complete else size + 1
    return ConfusionMatrix(model_names[displayed_models].tolist(), counts[:size, :column_count], is_complete)


def write_confusion_csv(path: Path, model_names: Array, identification: IdentificationRanks) -> None:
    """Write the counts of all models: as a matrix or, for many models, as a list of the nonzero cells."""
    sorted_names, ranks = encode_labels(model_names)
    names = sorted_names.tolist()
    true_models = ranks[identification.true_models[identification.is_enrolled]]
    predicted_models = ranks[identification.predicted_models[identification.is_enrolled]]
    counts = Counter(zip(true_models.tolist(), predicted_models.tolist()))
    if len(names) > MAX_DENSE_CSV_MODELS:
        header = ["speaker", "taken_for", "tests"]
        rows = [[names[row], names[column], counts[row, column]] for row, column in sorted(counts)]
    else:
        header = ["speaker", *names]
        columns = range(len(names))
        rows = [[name, *(counts[row, column] for column in columns)] for row, name in enumerate(names)]
    write_table(path, [header, *rows])


def _select_confused_models(true_models: Array, predicted_models: Array, model_count: int) -> list[int]:
    """Return the indices of up to `MAX_DISPLAYED_MODELS` models, from the most frequently confused pairs."""
    error_keys = (true_models * model_count + predicted_models)[true_models != predicted_models]
    pair_keys, counts = np.unique(error_keys, return_counts=True)
    frequent_keys = pair_keys[np.argsort(-counts, kind="stable")[: MAX_DISPLAYED_MODELS**2]]
    models = np.ravel(np.divmod(frequent_keys, model_count), order="F")
    return list(dict.fromkeys(models.tolist()))[:MAX_DISPLAYED_MODELS]
