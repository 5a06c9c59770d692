"""The working-set SVM solver against scikit-learn on the whole problem."""

import numpy as np
import pytest
from sklearn.svm import SVC

from spkid.parallel import use_threads
from spkid.scoring.svm import SvmKernel, solve_svm


@pytest.mark.parametrize(
    ("kernel", "sklearn_options"),
    [
        (SvmKernel("linear"), {"kernel": "linear"}),
        (SvmKernel("polynomial", 3, 2.0), {"kernel": "poly", "degree": 3, "gamma": 0.25, "coef0": 1}),
        (SvmKernel("rbf", width=0.5), {"kernel": "rbf", "gamma": 2}),
    ],
)
def test_solve_svm_matches_sklearn(kernel, sklearn_options):
    embeddings = np.random.default_rng(0).normal(0, 0.07, (1020, 200)).astype(np.float32)
    targets, impostors, tests = np.split(embeddings, [20, 1000])
    excluded_count = 30
    impostor_rows = np.arange(excluded_count, len(impostors))

    target_weights, impostor_weights, bias = solve_svm(
        kernel(targets, targets),
        kernel(targets, impostors),
        kernel(impostors, impostors),
        impostor_rows,
        cost=10,
    )

    training_set = np.vstack([targets, impostors[impostor_rows]])
    is_target = np.arange(len(training_set)) < len(targets)
    reference = SVC(C=10, tol=1e-5, **sklearn_options).fit(training_set, is_target)
    scores = kernel(tests, targets) @ target_weights + kernel(tests, impostors) @ impostor_weights + bias
    np.testing.assert_allclose(scores, reference.decision_function(tests), atol=0.02)
    assert not impostor_weights[:excluded_count].any()


@pytest.mark.parametrize("kind", ["linear", "polynomial", "rbf"])
@pytest.mark.parametrize("row_count", [1, 600])
def test_compute_gram_matrix_matches_whole_product(kind, row_count):
    embeddings = np.random.default_rng(0).normal(0, 0.2, (row_count, 20)).astype(np.float32)
    kernel = SvmKernel(kind)
    with use_threads(2):
        gram = kernel.compute_gram_matrix(embeddings)
    np.testing.assert_allclose(gram, kernel(embeddings, embeddings), rtol=1e-5, atol=1e-5)
