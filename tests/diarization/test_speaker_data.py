"""Talk time, turns without overlap, and each speaker's embedding and audio."""

import csv
import json
import os
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from scripts.simulate import RATE, synthesize_voice
from spkid import (
    Model,
    SpkidError,
    TalkTime,
    Turn,
    embed_speakers,
    measure_talk_time,
    read_vectors,
    remove_overlap,
    write_speaker_audio,
)
from spkid.audio import waveform
from spkid.diarization import pipeline, speaker_data

TURNS = [Turn(0, 4, "A"), Turn(1, 2, "C"), Turn(3, 6, "B"), Turn(7, 9, "A")]
RANDOM_TURNS = st.builds(
    lambda start, seconds, speaker: Turn(start, start + seconds, speaker),
    st.integers(0, 20),
    st.integers(1, 8),
    st.sampled_from("ABC"),
)


def list_seconds(turns):
    return [(second, speaker) for start, end, speaker in turns for second in range(start, end)]


def test_measure_talk_time_counts_overlap_for_each_speaker():
    expected = {"A": TalkTime(6, 0.6, 2), "C": TalkTime(1, 0.1, 1), "B": TalkTime(3, 0.3, 1)}
    assert measure_talk_time(TURNS) == expected
    assert measure_talk_time([]) == {}


def test_remove_overlap_prefers_earlier_turn():
    assert remove_overlap(TURNS[::-1]) == [Turn(0, 4, "A"), Turn(4, 6, "B"), Turn(7, 9, "A")]


@given(st.lists(RANDOM_TURNS))
def test_remove_overlap_covers_speech_once(turns):
    actual = list_seconds(remove_overlap(turns))
    assert set(actual) <= set(list_seconds(turns))
    assert [second for second, _ in actual] == sorted({second for second, _ in list_seconds(turns)})


def test_write_speaker_audio_joins_non_overlapped_samples_across_blocks(tmp_path):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 130 * 8000, np.int16)
    audio = samples / 2**15, 8000
    turns = [Turn(1, 70, "A"), Turn(10, 11, "B"), Turn(125, 140, "A")]
    for speaker, intervals in {"A": [(1, 10), (11, 70), (125, 130)], "B": []}.items():
        write_speaker_audio(tmp_path / "a.wav", audio, turns, speaker)
        expected = np.concatenate([[], *(samples[8000 * start : 8000 * end] for start, end in intervals)])
        actual, rate = soundfile.read(tmp_path / "a.wav", dtype="int16")
        np.testing.assert_array_equal(actual, expected)
        assert rate == 8000
    with pytest.raises(SpkidError, match="No turn has the speaker 'C'"):
        write_speaker_audio(tmp_path / "a.wav", audio, turns, "C")


def test_embed_speakers_uses_longest_non_overlapped_speech(model, monkeypatch):
    monkeypatch.setattr(speaker_data, "MAX_EMBEDDING_SECONDS", 2)
    samples = synthesize_voice(12, 0, 0, 9)
    embeddings = embed_speakers(model, (samples, RATE), TURNS)
    assert list(embeddings) == ["A", "B"]
    for speaker, start in {"A": 7, "B": 4}.items():
        expected = Model(model).embed((samples, RATE), start, start + 2)
        np.testing.assert_allclose(embeddings[speaker], expected, atol=1e-5)


@pytest.mark.parametrize("option", ["--embeddings=a.npz", "--speaker-audio={speaker}.wav"])
def test_diarize_command_decodes_long_recording_once(spkid, model, dialogue_path, monkeypatch, option):
    turns = [Turn(0, 3, "speaker1"), Turn(3, 6, "speaker2"), Turn(6, 10, "speaker3")]
    monkeypatch.setattr(pipeline, "diarize_audio", lambda *arguments: pipeline.Diarization(turns, {}))
    expected = spkid("diarize", model, dialogue_path, option, "--json").stdout
    monkeypatch.setattr(waveform, "MAX_IN_MEMORY_SECONDS", 1)
    monkeypatch.setattr(waveform, "read_blocks", Mock(wraps=waveform.read_blocks))
    assert spkid("diarize", model, dialogue_path, option, "--json").stdout == expected
    assert waveform.read_blocks.call_count == 1


def test_diarize_command_writes_speaker_outputs(spkid, model, dialogue_path, monkeypatch):
    turns = [Turn(0, 6, "speaker1"), Turn(1, 2, "speaker3"), Turn(5, 10, "speaker2")]
    monkeypatch.setattr(pipeline, "diarize_audio", lambda *arguments: pipeline.Diarization(turns, {}))
    options = "--no-overlap --talk-time a.csv --embeddings a.ark --speaker-audio {name}/{speaker}.wav --json"
    for _ in range(2):  # The second run replaces its own output.
        result = json.loads(spkid("diarize", model, dialogue_path, *options.split()).stdout)["talk"]
    assert [Turn(**turn) for turn in result["turns"]] == [Turn(0, 6, "speaker1"), Turn(6, 10, "speaker2")]
    assert list(csv.reader(Path("a.csv").read_text().splitlines())) == [
        ["recording", "speaker", "seconds", "share", "turn_count"],
        ["talk", "speaker1", "6", "0.6", "1"],
        ["talk", "speaker3", "0", "0", "0"],
        ["talk", "speaker2", "4", "0.4", "1"],
    ]
    speakers = result["speakers"]
    assert [soundfile.info(fields["audio"]).duration for fields in speakers.values()] == [4, 0, 4]
    assert speakers["speaker3"]["embedding"] is None
    assert {key: embedding.tolist() for key, embedding in read_vectors("a.scp").items()} == {
        f"talk/{speaker}": speakers[speaker]["embedding"] for speaker in ("speaker1", "speaker2")
    }


def test_diarize_command_writes_speaker_audio_from_pipe(spkid, model, dialogue_path):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[dialogue_path.read_bytes()], daemon=True).start()
    spkid("diarize", model, "pipe", "--num-speakers", 2, "--speaker-audio", "{speaker}.wav")
    assert soundfile.info("speaker2.wav").duration == pytest.approx(10, abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--speaker-audio {speaker}.wav", "speaker2.wav exists"),
        ("speaker2.wav --speaker-audio {name}/../{speaker}.wav", "have one name"),
        ("speaker2.wav --speaker-audio {speaker}.wav", "its own file for --speaker-audio"),
        ("--speaker-audio a.wav", "must contain {speaker}"),
        ("--talk-time a.txt", "must end in .csv or .tsv"),
        ("--embeddings {name}.npz", "hold all the recordings"),
    ],
)
def test_diarize_command_refusal_writes_nothing(spkid, model, dialogue_path, options, message):
    shutil.copy(dialogue_path, "speaker2.wav")
    arguments = "diarize", model, dialogue_path, *options.split(), "--num-speakers", 2, "--rttm", "a.rttm"
    assert message in spkid(*arguments, status=2).stderr
    assert sorted(os.listdir()) == ["speaker2.wav", "talk.wav"]
    assert Path("speaker2.wav").read_bytes() == dialogue_path.read_bytes()


def test_speaker_audio_never_replaces_input(spkid, model, dialogue_path):
    dialogue_path.rename("speaker2.wav")
    options = "--num-speakers", 2, "--speaker-audio", "{speaker}.wav", "--overwrite"
    assert "also an input" in spkid("diarize", model, "speaker2.wav", *options, status=2).stderr
