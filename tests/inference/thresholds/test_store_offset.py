"""The threshold offset from the trials between a store's speakers."""

from itertools import combinations

import numpy as np

from scripts.simulate import RATE, synthesize_voice
from spkid import Speakers
from spkid.inference.thresholds import store_offset


def test_compute_store_offset_pair_scores_match_verify(model, monkeypatch):
    speakers = Speakers(model, ":memory:")
    recordings = {}
    for speaker, count in {12: 1, 13: 4, 14: 1, 15: 2}.items():
        takes = [(synthesize_voice(speaker, 0, take, 6 - take / 2), RATE) for take in range(count)]
        speakers.enrol(str(speaker), takes[::-1])
        recordings[str(speaker)] = takes[: store_offset.MAX_RECORDINGS]
    expected = []
    for test_name, name in sorted(pair[::-1] for pair in combinations(recordings, 2)):
        scores = [speakers.verify(name, audio, threshold=0).score for audio in recordings[test_name]]
        expected.append(speakers.model.score_scale.normalize_scores(np.array(scores)).mean())
    monkeypatch.setattr(store_offset, "compute_threshold_offset", lambda pair_scores: pair_scores)
    actual = store_offset.compute_store_offset(speakers.model, speakers.store)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert len(set(np.round(expected, 2))) > 2
