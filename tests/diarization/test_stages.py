"""The segmenters, the clustering stage, the resegmenters and Viterbi decoding."""

from itertools import product

import numpy as np
import pytest

from spkid.arrays import normalize_length
from spkid.audio.waveform import Waveform
from spkid.clustering.speaker_count import SpeakerCountRange
from spkid.diarization import neural_segmentation
from spkid.diarization.channels import label_by_channel
from spkid.diarization.clustering import cluster_segments
from spkid.diarization.embedding import hash_features
from spkid.diarization.frame_labels import NO_SPEAKER, FrameLabels, compute_speaker_durations
from spkid.diarization.intervals import split_at_minima
from spkid.diarization.neural_segmentation import TrackSegmentation, apply_hysteresis_threshold
from spkid.diarization.resegmentation import resegment_by_track
from spkid.diarization.vad_segmentation import SpeechFrames, UniformSegmentation
from spkid.diarization.viterbi import compute_change_costs, decode_viterbi
from spkid.inference.hyperparameters import Hyperparameters
from spkid.models.neural.segmentation import CLASS_PERMUTATIONS, HOP_SECONDS, accumulate_window
from tests.clustering.test_linkage import assert_same_partition, generate_neural_embeddings


@pytest.mark.parametrize("seed", range(5))
def test_decode_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores = rng.standard_normal((6, 3))
    change_costs = rng.random(6)

    def score_path(labels):
        return scores[range(6), labels].sum() - change_costs[1:] @ (np.diff(labels) != 0)

    assert tuple(decode_viterbi(scores, change_costs)) == max(product(range(3), repeat=6), key=score_path)


@pytest.mark.parametrize("permutation", CLASS_PERMUTATIONS)
def test_accumulate_window_aligns_tracks(permutation):
    probabilities = np.eye(7)[np.arange(70) // 10]
    totals = np.r_[probabilities[:40], np.zeros((30, 7))]
    accumulate_window(totals, probabilities[:, permutation])
    np.testing.assert_array_equal(totals.argmax(1), probabilities.argmax(1))


@pytest.mark.parametrize(("max_speakers", "expected_durations"), [(9, [10.15, 3.375]), (1, [10.15])])
def test_resegment_by_track_adds_overlap_only_speaker(max_speakers, expected_durations):
    segmentation = TrackSegmentation(
        probabilities=np.eye(7)[np.repeat([1, 4, 1], 200)],
        segments=np.array([[0, 200], [400, 600]]),
        tracks=np.array([0, 0]),
    )
    frame_labels = resegment_by_track(
        segmentation, np.array([0, 0]), SpeakerCountRange(1, max_speakers), Hyperparameters()
    )
    durations = compute_speaker_durations(frame_labels.to_turns(10.15, None, 1))
    assert list(durations.values()) == pytest.approx(expected_durations, abs=0.01)


def test_hysteresis_threshold_requires_peak():
    probabilities = np.array([0.6, 0.65, 0.1, 0.55, 0.9, 0.6, 0.4, 0.6, 0.2, 0.8])
    assert np.flatnonzero(apply_hysteresis_threshold(probabilities, 0.5)).tolist() == [3, 4, 5, 9]


def test_uniform_segmentation_splits_at_longest_pauses():
    pause_seconds = np.zeros(300)
    pause_seconds[[20, 90, 110, 200]] = 0.9, 0.2, 0.5, 0.3
    times = np.cumsum(pause_seconds + 0.01)
    frames = SpeechFrames(times, 0.01, np.zeros((len(times), 2)))
    segmentation = UniformSegmentation.from_frames(np.ones(len(times), bool), frames, segment_seconds=1.2)
    assert segmentation.segments.starts.tolist() == [0, 110, 200]
    assert segmentation.order_segments()[1] == pytest.approx([np.inf, 0.5, 0.3])


@pytest.mark.parametrize(
    ("speech_regions", "expected"),
    [(None, [[0, 70], [70, 150], [150, 200], [260, 300]]), (np.array([[4.0, 9]]), [[235, 300]])],
)
def test_segment_with_network_splits_at_changes_and_low_confidence(monkeypatch, speech_regions, expected):
    probabilities = np.eye(7)[np.repeat([1, 2, 4, 0, 1], [150, 50, 30, 30, 40])] * 0.93 + 0.01
    probabilities[70, :2] = 0.3, 0.65
    monkeypatch.setattr(neural_segmentation, "compute_class_probabilities", lambda _: probabilities)
    segmentation = neural_segmentation.segment_with_network(None, speech_regions, segment_seconds=2)
    assert segmentation.segments.tolist() == expected


@pytest.mark.parametrize(("max_pause_seconds", "expected"), [(1, [4, 3, 0, 0]), (0, [0, 0, 0, 0])])
def test_compute_change_costs_fall_with_pause(max_pause_seconds, expected):
    hyperparameters = Hyperparameters(change_penalty=4, max_pause_seconds=max_pause_seconds)
    assert compute_change_costs(np.array([0, 0.25, 1, np.inf]), hyperparameters).tolist() == expected


def test_to_turns_spans_only_short_silent_pauses():
    labels = np.array([0, -1, 0, 1, 0, -1, -1, 0])[:, None]
    turns = FrameLabels(labels, hop_seconds=1, start_seconds=0).to_turns(8, None, max_pause_seconds=1.5)
    assert sorted(turns) == [(0, 3, "0"), (3, 4, "1"), (4, 5, "0"), (7, 8, "0")]


def cluster_consecutive_segments(embeddings, adapts_plda=False):
    """Cluster `embeddings` as segments of 1.5 s on one track."""
    segments = round(1.5 / HOP_SECONDS) * (np.arange(len(embeddings))[:, None] + [0, 1])
    segmentation = TrackSegmentation(None, segments, np.zeros(len(segments), int))
    return cluster_segments(segmentation, embeddings, SpeakerCountRange(), Hyperparameters(), adapts_plda)


@pytest.mark.parametrize(
    ("segment_counts", "shared_weight"),
    [([1], 0), ([700], 0), ([60, 2], 0), ([60] * 12, 0), ([200, 200], 1.2)],
)
def test_cluster_segments_finds_speakers(segment_counts, shared_weight):
    embeddings, speakers = generate_neural_embeddings(segment_counts, shared_weight)
    order = speakers.argsort()
    assert_same_partition(cluster_consecutive_segments(embeddings[order]), speakers[order])


@pytest.mark.parametrize("segment_counts", [[40], [20, 30, 10]])
def test_cluster_segments_adapts_to_embeddings_with_high_cosines(segment_counts):
    embeddings, speakers = generate_neural_embeddings(segment_counts)
    order = speakers.argsort()
    embeddings = normalize_length(embeddings[order] + 0.3)
    assert not cluster_consecutive_segments(embeddings).any()
    assert_same_partition(cluster_consecutive_segments(embeddings, adapts_plda=True), speakers[order])


def test_hash_features_preserves_cosines():
    vectors = normalize_length(np.random.default_rng(0).standard_normal((8, 9000)) + 0.5)
    hashed = hash_features(vectors, 2048)
    assert hashed.shape == (8, 2048)
    np.testing.assert_allclose(hashed @ hashed.T, vectors @ vectors.T, atol=0.1)


def test_split_at_minima_ignores_marginal_minima():
    values = np.ones(400)
    values[[10, 130, 160, 290]] = 0, 0.1, 0.2, 0.3
    assert split_at_minima(values, 170).tolist() == [[0, 130], [130, 290], [290, 400]]


@pytest.mark.parametrize("count", [1, 9, 10, 11, 1000])
def test_split_at_minima_bounds_lengths_of_constant_values(count):
    lengths = np.diff(split_at_minima(np.zeros(count), 10))
    assert lengths.sum() == count
    assert min(count, 5) <= lengths.min() <= lengths.max() <= 10


@pytest.mark.parametrize(
    ("left_labels", "left_gains", "right_labels", "expected_count", "expected"),
    [
        ([0, 1, 0, 1], [1, 0.5, 1, 0.5], [-1, 0, -1, 0], 2, [[0, -1], [-1, 1], [0, -1], [-1, 1]]),
        ([0, -1, 1, -1], [1, 0, 1, 0], [-1, 0, -1, 0], 3, [[0, -1], [-1, 1], [0, -1], [-1, 1]]),
    ],
    ids=["echo", "two speakers"],
)
def test_label_by_channel_with_second_cluster(
    left_labels, left_gains, right_labels, expected_count, expected
):
    noise = np.random.default_rng(0).standard_normal(32 * 8000).astype(np.float32)
    right_gains = np.not_equal(right_labels, NO_SPEAKER)
    waveforms = [
        Waveform.from_samples(noise * np.repeat(gains, 64000), 8000) for gains in (left_gains, right_gains)
    ]
    channels = [FrameLabels(np.repeat(labels, 80)[:, None], 0.1, 0) for labels in (left_labels, right_labels)]
    frame_labels, cluster_count = label_by_channel(channels, waveforms, None)
    assert frame_labels.labels[40::80].tolist() == expected
    assert cluster_count == expected_count
