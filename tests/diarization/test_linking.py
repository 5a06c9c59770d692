"""One label for one person across recordings."""

import json
import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

from spkid import Model, SpkidError, Turn, link_speakers, read_rttm, read_vectors
from spkid.diarization import linking
from tests.diarization.dialogues import THRESHOLD, get_label_at, simulate_dialogue, write_dialogue
from tests.runs import read_manifest_rows


def make_random_margins(seed, mean):
    margins = np.random.default_rng(seed).normal(mean, 5, (12, 12))
    return (margins + margins.T) / 2


def list_labels(turns):
    return list(dict.fromkeys(turn.speaker for turn in turns))


@given(st.integers(0, 1000))
def test_cluster_by_margin_matches_sklearn(seed):
    margins = make_random_margins(seed, -1)
    expected = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=100
    ).fit_predict(100 - margins)
    assert adjusted_rand_score(expected, linking.cluster_by_margin(margins, np.arange(12))) == 1


@given(st.integers(0, 1000), st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_cluster_by_margin_never_merges_forbidden_pairs(seed, recording_indices):
    margins = make_random_margins(seed, 100)
    margins[0] = margins[:, 0] = -np.inf
    labels = linking.cluster_by_margin(margins, np.array(recording_indices))
    for first, second in combinations(range(12), 2):
        if first == 0 or recording_indices[first] == recording_indices[second]:
            assert labels[first] != labels[second]


@pytest.fixture(scope="module")
def episodes():
    casts = [12, 13], [19, 12], [13, 19]
    return [simulate_dialogue(cast, 10 * number) for number, cast in enumerate(casts, 1)]


def test_link_speakers_one_label_per_person(model, episodes):
    linked = link_speakers(model, episodes, threshold=THRESHOLD)
    expected = [["speaker1", "speaker2"], ["speaker3", "speaker1"], ["speaker2", "speaker3"]]
    assert list(map(list_labels, linked)) == expected
    assert [turn[:2] for turn in linked[1]] == [turn[:2] for turn in episodes[1][1]]


def test_analyze_speakers_retains_no_audio_or_frames(model, episodes):
    speakers = linking._analyze_speakers(Model(model), 0, *episodes[0], None)
    for speaker in speakers:
        (columns,) = speaker.test_outputs
        assert "vectors" in columns
        assert all(column.dtype != object for column in columns.values())
    assert len(speakers) == 2


@pytest.mark.parametrize(("threshold", "expected_count"), [(-1000, 2), (1000, 4)])
def test_link_speakers_no_merge_within_recording(model, episodes, threshold, expected_count):
    first, second = link_speakers(model, episodes[:2], threshold=threshold)
    assert len(list_labels(first)) == len(list_labels(second)) == 2
    assert len(list_labels(first + second)) == expected_count


def test_link_speakers_without_usable_speech(model, episodes, caplog):
    recordings = [(audio, [*turns, Turn(1, 2, "overlap")]) for audio, turns in episodes[:2]]
    first, second, silent = link_speakers(model, [*recordings, (episodes[2][0], [])], threshold=THRESHOLD)
    assert list_labels(first) == ["speaker1", "speaker2", "speaker3"]
    assert list_labels(second) == ["speaker4", "speaker5", "speaker1"]
    assert silent == []
    assert "is not linked" in caplog.text


def test_link_speakers_far_sets_threshold(model, episodes):
    first, second = link_speakers(model, episodes[1:], far="50%")
    assert get_label_at(first, 2) == get_label_at(second, 7)
    first, second = link_speakers(model, episodes[1:], far=1e-30)
    assert get_label_at(first, 2) != get_label_at(second, 7)


@pytest.mark.parametrize("person_count", [2, 50, 1000])
def test_compute_bayes_threshold_follows_person_count(person_count):
    model = Model("pretrained")
    rng = np.random.default_rng(0)
    is_target = np.arange(200_000) % person_count == 0
    llrs = rng.normal(np.where(is_target, 8, -8), 4)  # These are calibrated: the variance is twice the mean.
    expected = max(math.log(person_count - 1), model.threshold().score)
    assert linking.compute_bayes_threshold(model, llrs) == pytest.approx(expected, abs=0.2)


def test_compute_bayes_threshold_without_recurring_person():
    threshold = linking.compute_bayes_threshold(Model("pretrained"), np.full(3000, -8.0))
    assert threshold == pytest.approx(math.log(3000), abs=0.01)


def test_link_speakers_default_threshold_on_real_speech(real_data, campplus):
    paths_by_speaker = {}
    for row in read_manifest_rows(real_data / "accents.csv"):
        paths_by_speaker.setdefault(row["speaker"], []).append(row["path"])
    speaker_paths = list(paths_by_speaker.values())
    recordings = []
    for take, cast in enumerate([(0, 1), (2, 0)]):
        parts = [soundfile.read(speaker_paths[speaker][take]) for speaker in cast]
        rate = parts[0][1]
        change, end = np.cumsum([len(samples) / rate for samples, _ in parts])
        audio = np.concatenate([samples for samples, _ in parts]), rate
        recordings.append((audio, [Turn(0, change, "A"), Turn(change, end, "B")]))
    actual = list(map(list_labels, link_speakers("pretrained", recordings)))
    assert actual == [["speaker1", "speaker2"], ["speaker3", "speaker1"]]


def test_link_speakers_few_and_too_many_recordings(model, episodes, monkeypatch):
    assert link_speakers(model, []) == []
    assert link_speakers(model, episodes[:1]) == [episodes[0][1]]
    monkeypatch.setattr(linking, "MAX_LINKED_RECORDINGS", 2)
    with pytest.raises(SpkidError, match="At most 2 recordings"):
        link_speakers(model, episodes)


def test_diarize_command_link_applies_to_all_outputs(spkid, model, dialogue_path):
    write_dialogue(Path("next.wav"), [19, 12], first_take=20)
    Path("bad.wav").write_text("not audio")
    for name in ("talk", "bad", "next"):
        Path(f"{name}.json").write_text('{"segments": [{"start": 6, "end": 8, "text": "Hello."}]}')
    result = spkid(
        *("diarize", model, "talk.wav", "bad.wav", "next.wav", "--link", "--num-speakers=2", "--no-overlap"),
        *("--transcript={name}.json", "--rttm=all.rttm", "--embeddings=all.npz", "--talk-time=time.csv"),
        *("--speaker-audio={speaker}/{name}.wav", "--threshold", THRESHOLD, "--json"),
        status=2,
    )
    assert "bad.wav" in result.stderr
    assert json.loads(result.stdout)["next"]["transcript"]["segments"][0]["speaker"] == "speaker1"
    assert get_label_at(read_rttm("all.rttm")["next"], 2) == "speaker3"
    assert set(read_vectors("all.npz")) == {
        "talk/speaker1",
        "talk/speaker2",
        "next/speaker3",
        "next/speaker1",
    }
    assert sorted(path.name for path in Path("speaker1").iterdir()) == ["next.wav", "talk.wav"]
    assert "next,speaker3" in Path("time.csv").read_text()


def test_diarize_command_far_requires_link(spkid, model, dialogue_path):
    assert "need --link" in spkid("diarize", model, "talk.wav", "--far=1%", status=2).stderr
