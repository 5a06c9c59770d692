"""The frame-level SVM scorer."""

import numpy as np
import pytest
from sklearn.svm import SVC

from spkid.errors import SpkidError
from spkid.models.frame_level.standardization import FrameStandardizer
from tests.in_memory import DIMS, TrainedSystem

FRAMES_PER_SPEAKER = 600


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 5])
def test_frame_svm_matches_sklearn_with_one_codeword_per_frame(degree):
    overrides = (f"frame-svm.degree={degree}", f"frame-svm.codewords={FRAMES_PER_SPEAKER}")
    trained = TrainedSystem("frame-svm", *overrides, speakers=2)

    scorer = trained.system.scorer
    standardizer = FrameStandardizer.from_arrays(scorer.params)
    training_frames = standardizer.standardize_frames(np.concatenate(trained.enrolled["frames"]))
    reference = SVC(C=scorer.settings.c, kernel="poly", degree=degree, gamma=1 / DIMS, coef0=1)
    reference.fit(training_frames, np.arange(len(training_frames)) < FRAMES_PER_SPEAKER)
    test_frames = map(standardizer.standardize_frames, trained.tests["frames"])
    expected = [reference.decision_function(frames).mean() for frames in test_frames]
    np.testing.assert_allclose(trained.scores[:, 0], expected, atol=5e-3)


def test_frame_svm_identifies_speakers():
    trained = TrainedSystem("frame-svm")
    trained.assert_identifies_all()
    trained.assert_trials_independent()


def test_frame_svm_rejects_too_many_codewords():
    with pytest.raises(SpkidError, match=f"The largest that works is {FRAMES_PER_SPEAKER}"):
        TrainedSystem("frame-svm", f"frame-svm.codewords={FRAMES_PER_SPEAKER + 1}")
