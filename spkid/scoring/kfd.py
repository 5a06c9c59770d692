"""A kernel Fisher discriminant (KFD) for each speaker, against many impostors (Mika et al., 1999).

The direction (S_within + ridge I)⁻¹ (m_target − m_impostors) is also that of the ridge regression of the
labels on the embeddings. The impostors' block of that system is the same for every speaker, so it is inverted
only once.
"""

from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays
from spkid.core.data import Data
from spkid.core.settings import doc
from spkid.scoring.svm import DualSolution, SvmBackend, SvmSettings


def invert_impostor_system(impostor_gram: Array, ridge: float) -> Array:
    """Return the inverse [N + 1, N + 1] of the impostors' equations, of which the last is for the bias."""
    from scipy.linalg import inv

    impostor_count = len(impostor_gram)
    system = np.ones((impostor_count + 1, impostor_count + 1))
    system[:-1, :-1] = impostor_gram
    system[np.diag_indices(impostor_count)] += ridge
    system[-1, -1] = 0
    return inv(system, overwrite_a=True, check_finite=False)


def solve_kfd(
    target_gram: Array, cross_kernel: Array, impostor_inverse: Array, impostor_rows: Array, ridge: float
) -> DualSolution:
    """Solve one speaker's regression on labels of ±1, by the Schur complement of the impostors' block.

    `impostor_inverse` comes from `invert_impostor_system`. The other arrays are those of `solve_svm`.
    """
    target_count, impostor_count = cross_kernel.shape
    border = np.column_stack([cross_kernel, np.ones(target_count)])
    solved_border = impostor_inverse @ border.T
    # Downdate the solution to the system without the excluded impostors.
    excluded_rows = np.setdiff1d(np.arange(impostor_count), impostor_rows)
    excluded_block = impostor_inverse[np.ix_(excluded_rows, excluded_rows)]
    correction = np.linalg.solve(excluded_block, solved_border[excluded_rows])
    solved_border -= impostor_inverse[:, excluded_rows] @ correction

    # With labels of 2 and 0, the impostors' right side is zero. The bias then shifts the labels to ±1.
    schur_complement = target_gram + ridge * np.eye(target_count) - border @ solved_border
    target_weights = np.linalg.solve(schur_complement, np.full(target_count, 2.0))
    impostor_weights_and_bias = -solved_border @ target_weights
    return DualSolution(
        target_weights.astype(np.float32),
        impostor_weights_and_bias[:-1].astype(np.float32),
        bias=float(impostor_weights_and_bias[-1]) - 1,
    )


class KfdSettings(SvmSettings, frozen=True):
    """A kernel Fisher discriminant (KFD) for each speaker."""

    kernel: Annotated[Literal["linear", "polynomial", "rbf"], doc("Kernel; linear is plain LDA.")] = "rbf"
    c: Annotated[
        float, doc("Inverse regularization: 1 / c is added to the within-class scatter's diagonal.", gt=0)
    ] = 1.0
    max_impostors: Annotated[
        int, doc("Maximum impostor embeddings, sampled evenly over speakers.", ge=1, le=8000)
    ] = 5000


class KfdBackend(SvmBackend):
    """Has the models and the scoring of an SVM, and differs only in how it finds the dual weights."""

    name = "kfd"
    Settings = KfdSettings

    def train(self, data: Data) -> Arrays:
        """Return the SVM back end's arrays, with the system's `inverse` replacing `gram`."""
        params = super().train(data)
        params["inverse"] = invert_impostor_system(params.pop("gram"), ridge=1 / self.settings.c)
        return params

    def _solve_dual(self, target_gram: Array, cross_kernel: Array, impostor_rows: Array) -> DualSolution:
        ridge = 1 / self.settings.c
        return solve_kfd(target_gram, cross_kernel, self.params["inverse"], impostor_rows, ridge)
