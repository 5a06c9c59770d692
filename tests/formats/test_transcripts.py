"""Reading and writing transcripts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid import SpkidError, read_transcript, write_transcript

SUBRIP = """1
00:00:01,000 --> 00:00:02,500 X1:0
{\\an8}<i>Zoé</i> said
2 < 3 &amp; <so> on

2
01:00:00,250 --> 01:00:01,000
42
"""
WEBVTT = """WEBVTT - a title
Kind: captions

NOTE a comment
on two lines

STYLE
::cue { color: red }

first cue
00:01.000 --> 00:02.500 align:start
<v Ann><c.loud>Zoé</c><00:00:01.500> said
2 < 3 &amp;amp; &lt;so&gt; on

01:00:00.250 --> 01:00:01.000
42
"""
EXPECTED_SEGMENTS = [
    {"start": 1, "end": 2.5, "text": "Zoé said\n2 < 3 &amp; <so> on"},
    {"start": 3600.25, "end": 3601, "text": "42"},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("a.SRT", SUBRIP), ("a.vtt", WEBVTT)], ids=["srt", "vtt"])
def test_read_transcript_subtitles_as_plain_text(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_transcript(tmp_path / name) == {"segments": EXPECTED_SEGMENTS}


@pytest.mark.parametrize(
    ("old", "new"), [("\n\n", "\n"), ("said\n", "said\n\n"), ("\n2\n", "\n"), (",", "."), (",500", ",5")]
)
def test_read_transcript_irregular_subrip(tmp_path, old, new):
    (tmp_path / "a.srt").write_text(SUBRIP.replace(old, new))
    assert read_transcript(tmp_path / "a.srt") == {"segments": EXPECTED_SEGMENTS}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.srt", SUBRIP.replace("250 -->", "250 ->"), "line 7: expected 00:00:01,000"),
        ("a.srt", SUBRIP.replace("01:00:01", "00:00:01"), "line 7: the cue ends before it starts"),
        ("a.vtt", "Hello there.", "line 1: 'Hello there.' is before the first cue"),
        ("a.json", '{"segments": [', "not valid JSON"),
        ("a.json", '{"text": "Hello"}', "missing required field `segments`"),
        ("a.json", '{"segments": [{"start": NaN, "end": 1, "text": ""}]}', r"segments\[0\].start"),
        ("a.tsv", "", "ends in one of .json, .srt, .vtt"),
    ],
)
def test_read_transcript_error_names_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SpkidError, match=message):
        read_transcript(tmp_path / name)


def test_json_round_trip_preserves_other_fields(tmp_path):
    segment = {"id": 0, "start": 0, "end": 1, "text": " Zoé \ud800", "avg_logprob": float("nan")}
    (tmp_path / "a.json").write_text(json.dumps({"language": "fr", "segments": [segment]}))
    write_transcript(tmp_path / "b.json", read_transcript(tmp_path / "a.json"))
    expected = {"language": "fr", "segments": [segment | {"avg_logprob": None}]}
    assert json.loads((tmp_path / "b.json").read_bytes()) == expected


MARKUP = ["<i>", "</b>", "{\\an8}", "&amp;", "<", "-->", " ", "é", "7", "NOTE", "00:01.000 --> 00:02.000"]


@pytest.mark.parametrize("extension", [".srt", ".vtt"])
@given(st.lists(st.lists(st.sampled_from(MARKUP)).map(lambda parts: "".join(parts).strip()), max_size=3))
def test_subtitles_round_trip_markup_characters(tmp_path_factory, extension, lines):
    path = tmp_path_factory.getbasetemp() / f"round-trip{extension}"
    segments = [{"start": 1, "end": 2, "text": "\n".join(["a", *filter(None, lines)])}] * 2
    write_transcript(path, {"segments": segments})
    assert read_transcript(path) == {"segments": segments}


@pytest.mark.parametrize(
    ("parts", "separator"), [(["Well,", "so", "so", "7", "do I."], " "), (["你", "好", "好", "7", "吗"], "")]
)
def test_write_transcript_splits_segment_at_speaker_change(tmp_path, parts, separator):
    words = [
        {"word": separator + part, "start": index, "end": index + 0.5, "speaker": speaker}
        for index, (part, speaker) in enumerate(zip(parts, "AABBB"))
    ]
    del words[3]["start"]
    segment = {"start": 0, "end": 6, "text": separator.join(["", *parts]), "speaker": "B", "words": words}
    write_transcript(tmp_path / "a.txt", {"segments": [segment]})
    assert (tmp_path / "a.txt").read_text().splitlines() == [
        f"0.000\t1.500\t[A]: {separator.join(parts[:2])}",
        f"2.000\t6.000\t[B]: {separator.join(parts[2:])}",
    ]
