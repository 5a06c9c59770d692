"""A trial list in memory."""

from dataclasses import dataclass

import numpy as np

from spkid.arrays import Array


@dataclass(frozen=True, eq=False)
class Trials:
    """Distinct pairs of an enrolled model and a test utterance. Archives store the fields by name."""

    models: Array
    """The distinct names of the models."""
    tests: Array
    """The distinct names of the tests."""
    model_index: Array
    """Each trial's index in `models`."""
    test_index: Array
    """Each trial's index in `tests`."""
    target: Array
    """For each trial, whether the model and the test are of the same speaker."""

    def __len__(self) -> int:
        return len(self.target)

    def select(self, selection: Array) -> tuple[Trials, Array, Array]:
        """Return the trials in `selection`, a mask or indices, with only the models and tests that they use.

        The other two results are the indices of those in `models` and in `tests`.
        """
        used_models, model_index = np.unique(self.model_index[selection], return_inverse=True)
        used_tests, test_index = np.unique(self.test_index[selection], return_inverse=True)
        names = self.models[used_models], self.tests[used_tests]
        return Trials(*names, model_index, test_index, self.target[selection]), used_models, used_tests

    def format_trial(self, trial: int) -> str:
        """Return the names of the model and the test of the trial at index `trial`, for a message."""
        return f"{self.models[self.model_index[trial]]} {self.tests[self.test_index[trial]]}"

    def compute_pair_keys(self) -> Array:
        """Return `model_index * len(tests) + test_index` as int64, which identifies each trial."""
        return self.model_index.astype(np.int64) * len(self.tests) + self.test_index
