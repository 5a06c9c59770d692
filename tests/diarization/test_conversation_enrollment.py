"""Enrollment from a segment of a recording, or from a speaker's turns."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from spkid import Speakers, SpkidError, Store, TooLittleSpeech, Turn, cut_speaker_audio, write_rttm
from spkid.diarization import speaker_speech
from tests.diarization.dialogues import RATE, write_dialogue

TURNS = [Turn(0, 5, "host"), Turn(4, 10, "guest"), Turn(10, 15, "host"), Turn(15, 20, "guest")]


def assert_enrolled_on(model, store_path, *sample_arrays):
    expected = Speakers(model, ":memory:")
    expected.enrol("Ann", [(samples, RATE) for samples in sample_arrays])
    np.testing.assert_array_equal(
        Store(store_path).read_enrollment_tables("Ann")[0]["wave_digest"],
        expected.store.read_enrollment_tables("Ann")[0]["wave_digest"],
    )


def read_intervals(path, *intervals):
    samples, _ = soundfile.read(path, dtype="float32")
    return np.concatenate([samples[start * RATE : end * RATE] for start, end in intervals])


def test_cut_speaker_audio_omits_overlap_and_limits_duration(dialogue_path, monkeypatch):
    samples, rate = cut_speaker_audio(dialogue_path, TURNS, "host")
    np.testing.assert_array_equal(samples, read_intervals(dialogue_path, (10, 15), (0, 4)))
    assert rate == RATE
    monkeypatch.setattr(speaker_speech, "MAX_ENROLLMENT_SECONDS", 6)
    samples, _ = cut_speaker_audio(dialogue_path, TURNS, "host")
    np.testing.assert_array_equal(samples, read_intervals(dialogue_path, (10, 15), (0, 1)))


def test_cut_speaker_audio_rejects_unusable_turns(dialogue_path):
    with pytest.raises(TooLittleSpeech, match="no speech without overlap"):
        cut_speaker_audio(dialogue_path, [*TURNS, Turn(1, 3, "other")], "other")
    with pytest.raises(SpkidError, match="did you mean host"):
        cut_speaker_audio(dialogue_path, TURNS, "hots")
    with pytest.raises(SpkidError, match="lasts 20 s, and cannot have a turn from 30"):
        cut_speaker_audio(dialogue_path, [*TURNS, Turn(30, 40, "host")], "host")


@pytest.mark.parametrize("read_audio", [str, Path.read_bytes, soundfile.read])
def test_enrol_uses_only_segment(model, dialogue_path, read_audio):
    speakers = Speakers(model, "team.db")
    assert speakers.enrol("Ann", read_audio(dialogue_path), start=10, end=15).seconds == 5
    assert_enrolled_on(model, "team.db", read_intervals(dialogue_path, (10, 15)))
    assert speakers.enrol("Bob", read_audio(dialogue_path), start=16).seconds == 4
    for start, end in ((15, 30), (25, None), (25, np.inf), (3, np.inf), (-1, 3), (5, 2), (np.nan, 3)):
        with pytest.raises(SpkidError, match="start|no audio from"):
            speakers.enrol("Eve", read_audio(dialogue_path), start=start, end=end)


def test_enrol_command_start_and_end(spkid, model, dialogue_path):
    spkid("enrol", model, "--speakers", "team.db", "Ann", "talk.wav", "--start", 10, "--end", 15)
    assert_enrolled_on(model, "team.db", read_intervals(dialogue_path, (10, 15)))


def test_enrol_command_rttm_selects_label_in_each_recording(spkid, model, dialogue_path):
    write_dialogue(Path("2025/talk.wav"), [12, 19], first_take=20)
    write_dialogue(Path("other.wav"), [19, 13])
    recordings = {"talk": TURNS, "2025/talk": [Turn(0, 5, "host")], "other": [Turn(0, 5, "guest")]}
    write_rttm("all.rttm", recordings)
    options = "enrol", model, "--speakers", "team.db", "--rttm", "all.rttm", "--label", "host", "Ann"
    assert json.loads(spkid(*options, "talk.wav", "other.wav", "--json").stdout)["seconds"] == 9
    spkid(*options, "2025", "--add")
    expected = read_intervals(dialogue_path, (10, 15), (0, 4)), read_intervals("2025/talk.wav", (0, 5))
    assert_enrolled_on(model, "team.db", *expected)


def test_enrol_command_rttm_with_two_channels(spkid, model, dialogue_path):
    samples = read_intervals(dialogue_path, (0, 20))
    soundfile.write("call.wav", np.column_stack([samples[::-1], samples]), RATE)
    Path("call.rttm").write_text(
        "SPEAKER call 1 0 20 <NA> <NA> speaker1 <NA> <NA>\nSPEAKER call 2 10 5 <NA> <NA> speaker1 <NA> <NA>\n"
    )
    options = "enrol", model, "--speakers=team.db", "Ann", "call.wav", "--rttm=call.rttm", "--label=speaker1"
    assert "Give --channel" in spkid(*options, status=2).stderr
    spkid(*options, "--channel", "right")
    assert_enrolled_on(model, "team.db", read_intervals(dialogue_path, (10, 15)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--label=host"], "--rttm and --label together"),
        (["--rttm=talk.rttm"], "--rttm and --label together"),
        (["--rttm=talk.rttm", "--label=host", "--end=3"], "either --rttm"),
        (["--rttm=talk.rttm", "--label=Zoé"], "the choices are brief, guest, host"),
        (["--rttm=talk.rttm", "--label=brief"], "Cannot enrol the turns of brief"),
        (["--rttm=talk.rttm", "--label=host", "other.wav"], "lacks these recordings:\n  other"),
        (["--start=3", "talk.wav"], "exactly one recording"),
    ],
)
def test_enrol_command_rejects_bad_selection(spkid, model, dialogue_path, options, message):
    write_rttm("talk.rttm", {"talk": [*TURNS[:3], Turn(16, 16.2, "brief")]})
    assert (
        message in spkid("enrol", model, "--speakers=team.db", "Ann", "talk.wav", *options, status=2).stderr
    )
    assert not Path("team.db").exists()
