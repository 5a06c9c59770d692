"""Viterbi decoding of speaker labels.

`spkid.models.sequence.viterbi` has fixed transition scores and imports numba. Here the cost of a speaker
change varies with time, as it is lower at a pause.
"""

import numpy as np

from spkid.arrays import Array
from spkid.inference.hyperparameters import Hyperparameters


def compute_change_costs(pause_seconds: Array, hyperparameters: Hyperparameters) -> Array:
    """Return the cost of a speaker change after each pause. It falls linearly to 0 at the end of a turn."""
    return np.interp(
        pause_seconds, [0, hyperparameters.max_pause_seconds], [hyperparameters.change_penalty, 0]
    )


def decode_viterbi(scores: Array, change_costs: Array) -> Array:
    """Return the labels [steps] that maximize the sum of `scores` [steps, labels] minus the change costs.

    `change_costs` [steps] is the cost of a label that differs from the previous step's.
    """
    path_scores = np.zeros(scores.shape[1])
    previous_scores = np.empty(scores.shape)  # Of the paths before each step, relative to the best.
    for step, (step_scores, change_cost) in enumerate(zip(scores, change_costs.tolist())):
        previous_scores[step] = path_scores - path_scores.max()
        path_scores = np.maximum(previous_scores[step], -change_cost) + step_scores

    labels = np.empty(len(scores), np.int64)
    label = path_scores.argmax()
    for step in reversed(range(len(scores))):
        labels[step] = label
        if previous_scores[step, label] < -change_costs[step]:
            label = previous_scores[step].argmax()
    return labels
