"""Tracking that keeps the speakers who are not enrolled apart."""

import json

import pytest

from spkid import Speakers, Turn, evaluate_turns, track
from tests.diarization.dialogues import (
    THRESHOLD,
    get_label_at,
    simulate_dialogue,
    simulate_enrollment,
    write_dialogue,
)


@pytest.mark.parametrize(
    ("host", "expected"),
    [("Ann", ["unknown1", "Ann", "unknown2"]), ("unknown1", ["unknown2", "unknown1", "unknown3"])],
)
def test_track_separate_unknown_numbers_other_speakers(model, host, expected):
    speakers = Speakers(model, ":memory:")
    speakers.enrol(host, simulate_enrollment(12))
    audio, _ = simulate_dialogue([13, 12, 19])
    turns = track(speakers, audio, num_speakers=3, threshold=THRESHOLD, separate_unknown=True)
    assert [get_label_at(turns, seconds) for seconds in range(2, 30, 5)] == 2 * expected


def test_track_command_separate_unknown_labels_transcript(spkid, model, tmp_path):
    Speakers(model, tmp_path / "team.db").enrol("Ann", simulate_enrollment(12))
    write_dialogue(tmp_path / "talk.wav", [13, 12, 19])
    segments = [{"start": start, "end": start + 2, "text": "Hello."} for start in (1, 6, 11)]
    (tmp_path / "talk.json").write_text(json.dumps({"segments": segments}))
    options = "--speakers", tmp_path / "team.db", "--transcript", tmp_path / "talk.json", "--num-speakers=3"
    options += "--threshold", THRESHOLD, "--separate-unknown", "--json"
    output = spkid("track", model, tmp_path / "talk.wav", *options).stdout
    actual = [segment["speaker"] for segment in json.loads(output)["talk"]["transcript"]["segments"]]
    assert actual == ["unknown1", "Ann", "unknown2"]


@pytest.mark.parametrize(
    ("label", "expected_error"), [("unknown", 0), ("unknown2", 0), ("unknown1", 50), ("speaker2", 50)]
)
def test_evaluate_turns_accepts_numbered_unknown_unless_enrolled(label, expected_error):
    reference = {"talk": [Turn(0, 10, "Ann"), Turn(10, 20, "guest")]}
    hypothesis = {"talk": [Turn(0, 10, "Ann"), Turn(10, 20, label)]}
    metrics = evaluate_turns(reference, hypothesis, enrolled=["Ann", "unknown1"])
    assert metrics["error"] == pytest.approx(expected_error)
