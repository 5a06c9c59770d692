"""Codebook training and the VQ scorer."""

import numpy as np
import pytest
from scipy.cluster.vq import vq

from spkid.errors import SpkidError
from spkid.models.frame_level.codebook import train_codebook
from tests.in_memory import TrainedSystem


def compute_distortion(frames, codebook):
    _, distances = vq(frames, codebook)
    return distances.mean()


def test_vq_score_matches_scipy_distortion_difference():
    trained = TrainedSystem("vq", "vq.codewords=up to 200")

    params = trained.system.scorer.params
    frames = (trained.tests["frames"][0] - params["mean"]) * params["scale"]
    speaker_distortions = np.array(
        [compute_distortion(frames, codebook) for codebook in trained.models["codebook"]]
    )
    expected = compute_distortion(frames, params["codebook"]) - speaker_distortions
    np.testing.assert_allclose(trained.scores[0], expected, atol=1e-4)
    trained.assert_identifies_all()
    trained.assert_trials_independent()


@pytest.mark.filterwarnings("error")
def test_train_codebook_repeats_codewords_for_few_distinct_frames():
    distinct_frames = np.float32([[0, 1], [2, 3]])
    codebook = train_codebook(distinct_frames.repeat(20, axis=0), codeword_count=5, seed=0)
    np.testing.assert_allclose(np.unique(codebook, axis=0), distinct_frames, atol=1e-6)


def test_vq_rejects_too_many_codewords():
    with pytest.raises(SpkidError, match="The largest that works is 150"):
        TrainedSystem("vq", "vq.codewords=200")
