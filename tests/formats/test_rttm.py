"""RTTM files and captions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.captions import write_captions
from spkid.formats.names import normalize_unicode
from spkid.formats.rttm import Turn, read_rttm, write_rttm

NAMES = st.text(min_size=1).map(normalize_unicode)
TURNS = st.builds(
    lambda start, duration, speaker: Turn(start / 8, (start + duration) / 8, speaker),
    st.integers(0, 9999),
    st.integers(1, 99),
    NAMES,
)


@given(st.dictionaries(NAMES, st.lists(TURNS, min_size=1, max_size=3), max_size=3))
def test_rttm_round_trip(tmp_path_factory, recordings):
    path = tmp_path_factory.mktemp("rttm") / "turns.rttm"
    write_rttm(path, recordings)
    assert read_rttm(path) == recordings


def test_read_rttm_tolerates_other_dialects(tmp_path):
    lines = [
        ";; a comment",
        "SPKR-INFO 007 1 <NA> <NA> <NA> unknown Zoé <NA>",
        "speaker\t007\t1\t1,5\t2\t<NA>\t<NA>\tZoe\u0301\t0.9",
        "",
        "SPEAKER  007 1 4 0 <NA> <NA> NA",
    ]
    (tmp_path / "a.rttm").write_text("\r\n".join(lines), "utf-16")
    assert read_rttm(tmp_path / "a.rttm") == {"007": [Turn(1.5, 3.5, "Zoé")]}


def test_read_rttm_reports_every_invalid_line(tmp_path):
    line_tails = [
        "0 1",
        "0 -1 <NA> <NA> a",
        "nan 1 <NA> <NA> a",
        "0:01 1 <NA> <NA> a",
        "0 1 <NA> <NA> Jean Luc <NA>",
    ]
    (tmp_path / "a.rttm").write_text(
        "".join(f"SPEAKER talk 1 {tail}\n" for tail in line_tails) + "a b target\n"
    )
    with pytest.raises(SpkidError, match="(?s)" + ".*".join(f"line {number}: " for number in range(1, 7))):
        read_rttm(tmp_path / "a.rttm")


@pytest.mark.parametrize(
    ("extension", "expected"),
    [
        (".srt", "1\n00:59:59,999 --> 01:00:00,000\n<\u2060b> & co\n\n"),
        (".vtt", "WEBVTT\n\n00:59:59.999 --> 01:00:00.000\n&lt;b&gt; &amp; co\n\n"),
        (".txt", "3599.999\t3600.000\t<b> & co\n"),
    ],
)
def test_write_captions_escapes_names(tmp_path, extension, expected):
    path = tmp_path / f"a{extension}"
    write_captions(path, [Turn(3599.999, 3599.9999, "<b> &\nco")])
    assert path.read_text() == expected
