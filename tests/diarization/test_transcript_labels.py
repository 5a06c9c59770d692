"""Speakers on a transcript, through the API and the commands."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.simulate import RATE, synthesize_voice
from spkid import Speakers, Turn, label_transcript, read_transcript, write_transcript

SPANS = st.tuples(st.integers(0, 30), st.integers(1, 8)).map(lambda pair: (pair[0], sum(pair)))


def make_item(start, end, **fields):
    return {"start": start, "end": end, "text": "", **fields}


def get_speakers(items):
    return [item["speaker"] for item in items]


@given(st.lists(st.tuples(SPANS, st.sampled_from("ABC")), min_size=1, max_size=6), SPANS)
def test_label_transcript_picks_longest_overlap_or_nearest(labelled_spans, span):
    turns = [Turn(*turn_span, speaker) for turn_span, speaker in labelled_spans]

    def compute_rank(speaker):
        speaker_turns = [turn for turn in turns if turn.speaker == speaker]
        overlap = sum(
            any(turn.start <= second < turn.end for turn in speaker_turns) for second in range(*span)
        )
        return overlap or max(min(turn.end, span[1]) - max(turn.start, span[0]) for turn in speaker_turns)

    (speaker,) = get_speakers(label_transcript({"segments": [make_item(*span)]}, turns)["segments"])
    assert compute_rank(speaker) == max(compute_rank(turn.speaker) for turn in turns)


def test_label_transcript_untimed_and_tied_words():
    words = [{"word": "1"}, make_item(0, 1), {"word": "2"}, make_item(2.2, 2.7), make_item(5, 5)]
    transcript = json.loads(json.dumps({"segments": [make_item(0, 9, words=words)], "word_segments": words}))
    labelled = label_transcript(transcript, [Turn(0, 3, "A"), Turn(2, 9, "B")])
    assert get_speakers(labelled["segments"]) == ["B"]
    assert get_speakers(labelled["segments"][0]["words"]) == list("AAABB")
    assert get_speakers(labelled["word_segments"]) == list("AAABB")
    assert "speaker" not in json.dumps(transcript)


def test_label_transcript_without_turns_or_segments():
    assert get_speakers(label_transcript({"segments": [make_item(0, 1)]}, [])["segments"]) == ["unknown"]
    assert label_transcript({"segments": []}, [Turn(0, 1, "A")]) == {"segments": []}


@pytest.fixture
def transcript_path(dialogue_path):
    words = [{"word": " Ready?", "start": 2, "end": 3}, {"word": " <Yes>.", "start": 7, "end": 8.5}]
    segments = [make_item(2, 8.5, text=" Ready? <Yes>.", words=words), make_item(12, 13, text=" Good.")]
    Path("talk.json").write_text(json.dumps({"segments": segments}))
    return Path("talk.json")


def test_diarize_command_labels_transcript(spkid, model, transcript_path):
    command = "diarize", model, "talk.wav", "--num-speakers", 2, "--transcript", transcript_path
    assert "7.00      8.50  [speaker2]: <Yes>.\n" in spkid(*command).stdout
    result = json.loads(spkid(*command, "--captions", "a.json", "--captions", "a.vtt", "--json").stdout)[
        "talk"
    ]
    expected = label_transcript(read_transcript(transcript_path), [Turn(**turn) for turn in result["turns"]])
    assert result["transcript"] == read_transcript("a.json") == expected
    assert Path("a.vtt").read_text().splitlines()[3::3] == [
        "[speaker1]: Ready?",
        "[speaker2]: &lt;Yes&gt;.",
        "[speaker1]: Good.",
    ]


def test_track_command_labels_transcript(spkid, model, transcript_path):
    Speakers(model, "team.db").enrol("Ann", *[(synthesize_voice(12, 0, take, 6), RATE) for take in range(3)])
    options = "--speakers", "team.db", "--num-speakers", 2, "--transcript", "{name}.json"
    output = spkid("track", model, "talk.wav", *options, "--captions", "a.srt", "--json").stdout
    (name,) = (
        turn["speaker"] for turn in json.loads(output)["talk"]["turns"] if turn["start"] < 12 < turn["end"]
    )
    assert Path("a.srt").read_text().splitlines()[-2] == f"[{name}]: Good."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--transcript {name}.json --captions talk.json --overwrite", "also an input"),
        ("other.wav --transcript talk.json", "its own file for --transcript"),
        ("other.wav --transcript {name}.json", "Cannot read other.json"),
        ("--captions a.json", "with --transcript in .json"),
    ],
)
def test_diarize_command_rejects_transcript_options(spkid, model, transcript_path, options, message):
    shutil.copy("talk.wav", "other.wav")
    original = transcript_path.read_bytes()
    assert message in spkid("diarize", model, "talk.wav", *options.split(), status=2).stderr
    assert transcript_path.read_bytes() == original


def test_label_transcript_replaces_generated_label_and_warns_of_late_segment(tmp_path, caplog):
    segments = [
        {"start": 0, "end": 1, "text": "[speaker1]: Hello"},
        {"start": 600, "end": 601, "text": "[Bo]: Bye"},
    ]
    write_transcript(tmp_path / "out.srt", label_transcript({"segments": segments}, [(0, 2, "Ann")]))
    lines = (tmp_path / "out.srt").read_text().splitlines()
    assert {"[Ann]: Hello", "[Ann]: [Bo]: Bye"} <= set(lines)
    assert "1 segments of the transcript start after the last turn" in caplog.text
