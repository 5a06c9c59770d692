"""Reading manifests."""

import os

import pytest

from spkid.errors import SpkidError
from tests.layouts import generate_noise, write_audio
from tests.limits import run_with_resource_limits

HEADER = "path,speaker,sex,role,start,end"
CLEAN_LINES = ["s0/0.wav,Zoé,f,enrol,0.01,0.09", "s0/1.wav,Zoé,f,test,,", "s1/0.wav,007,m,enrol,,"]
SPREADSHEET_LINES = [
    "My corpus;;;;;;\r",
    ";;;;;;\r",
    "Role; Speaker ID ;GENDER;File path;Start (s);End;\r",
    "Enroll;007;Male;.\\s1\\0.wav;;;\r",
    ";;;;;;\r",
    'TEST;"Zoé";F;s0\\1.wav\r',
    "enrolment;Zoé ;female;s0\\0.wav;0,01;0,09;\r",
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ";\t")
def test_spreadsheet_manifest_matches_clean_manifest(
    write_manifest, load_corpus_at, get_rows, encoding, delimiter
):
    clean = load_corpus_at(write_manifest(*CLEAN_LINES, header=HEADER))
    first, *lines = (line.replace(";", delimiter) for line in SPREADSHEET_LINES)
    saved = load_corpus_at(write_manifest(*lines, header=first, encoding=encoding))
    assert get_rows(saved, *saved.columns) == get_rows(clean, *clean.columns)
    assert get_rows(clean, "utterance", "speaker", "end") == [
        ("s1/0", "007", -1),
        ("s0/0-00000010-00000090", "Zoé", 0.09),
        ("s0/1", "Zoé", -1),
    ]


def test_manifest_preserves_names_and_extra_columns(write_manifest, load_corpus_at, get_rows):
    names = ["007", "1e3", "NA", "no", "عمر", "Jean Luc", "a/b", "<b>", "=1+1"]
    lines = [f"s{n // 4}/{n % 4}.wav,{name},enrol,{name}" for n, name in enumerate(names)]
    corpus = load_corpus_at(write_manifest(*lines, header="path,speaker,role,Mic/Type"))
    assert get_rows(corpus, "speaker", "model", "extra.mic_type") == [(name,) * 3 for name in sorted(names)]


def test_row_errors_reported_together(write_manifest, load_corpus_at):
    lines = [
        "s0/0.wav,a,m,enrol",
        "s0/0.wav,a,m,test",
        "gone.wav,a,m,test",
        "s0/1.wav,a,m,tset",
        "s0/2.wav,,m,test",
    ]
    with pytest.raises(SpkidError) as error:
        load_corpus_at(
            write_manifest(
                *lines,
                "s0/3.wav,a,1,test",
                "s1/0.wav,a,m,test,2,1",
                "s1/1.wav,a,m,test,0,5,1,5",
                header=HEADER,
            )
        )
    messages = [
        "the utterance s0/0 is also",
        "there is no file",
        "the role is 'tset'",
        "the speaker is empty",
    ]
    for line, message in enumerate([*messages, "the sex is '1'", "the segment runs", "more cells"], 3):
        assert f"list.csv, line {line}: {message}" in str(error.value)


@pytest.mark.parametrize(
    "lines, message",
    [
        (["s0/0.wav,a,enrol", "s1/0.wav,b,test"], "line 3: the speaker b is tested but not enrolled"),
        (["s0/0.wav,a,enrol", "s1/0.wav,a,unknown"], "a is enrolled"),
        (["s0/0.wav,a,enrol", "s1/0.wav,a,"], "line 3: no role"),
        ([], "No utterances"),
    ],
)
def test_protocol_errors(write_manifest, load_corpus_at, lines, message):
    with pytest.raises(SpkidError, match=message):
        load_corpus_at(write_manifest(*lines))


@pytest.mark.parametrize(
    "header, message", [("path,who", "no header"), ("path,speaker,Speaker", "two columns")]
)
def test_header_errors(write_manifest, load_corpus_at, header, message):
    with pytest.raises(SpkidError, match=message):
        load_corpus_at(write_manifest("s0/0.wav,a", header=header))


def test_train_role_enrolls_only_tested_speakers(write_manifest, load_corpus_at, get_rows):
    corpus = load_corpus_at(write_manifest("s0/0.wav,a,train", "s0/1.wav,a,test", "s1/0.wav,b,train"))
    assert get_rows(corpus, "speaker", "role") == [("b", "background"), ("a", "enrol"), ("a", "test")]


def test_optimistic_protocol_warnings(write_manifest, load_corpus_at):
    lines = ["s0/0.wav,a,enrol,1", "s0/1.wav,a,test,2", "s1/0.wav,b,enrol,2", "s2/0.wav,c,background,1"]
    assert load_corpus_at(write_manifest(*lines, header="path,speaker,role,session")).warnings == []
    lines += ["s0/2.wav,a,test,1", "s1/1.wav,b,background,3"]
    background, session = load_corpus_at(write_manifest(*lines, header="path,speaker,role,session")).warnings
    assert "background" in background and background.endswith(": b.") and "1 of 2 target" in session


def test_decomposed_file_name_resolved(tmp_path, write_manifest, load_and_validate, get_rows):
    write_audio(tmp_path / "Zoe\u0301.wav", generate_noise(9, 9))
    assert get_rows(load_and_validate(write_manifest("Zoé.wav,Zoe\u0301,enrol")), "utterance", "speaker") == [
        ("Zoé", "Zoé")
    ]


def test_row_digest_depends_only_on_content(tmp_path, write_manifest, load_corpus_at):
    path = write_manifest("s0/0.wav,a,enrol", "s0/1.wav,a,test")
    original_digests = load_corpus_at(path).columns["digest"]
    original_status = os.stat(tmp_path / "s0/1.wav")
    (tmp_path / "s0/0.wav").touch()
    (tmp_path / "s0/1.wav").write_bytes((tmp_path / "s1/1.wav").read_bytes())
    os.utime(tmp_path / "s0/1.wav", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert (load_corpus_at(path).columns["digest"] == original_digests).tolist() == [True, False]


def test_long_manifest_within_memory_limit(write_manifest):
    path = write_manifest(
        *(f"u{n},s0/0.wav,s{n % 999}" for n in range(100_000)), header="utterance,path,speaker"
    )
    code = f"print(len(load_corpus(DataSettings(corpus={str(path)!r}), 0).columns['role']))"
    assert run_with_resource_limits(f"from spkid.corpora import *; {code}", megabytes=250) == "100000"


def test_split_column_assigns_roles(write_manifest, load_corpus_at, get_rows):
    shared_speakers = write_manifest(
        "s0/0.wav,a,train", "s0/1.wav,a,test", "s1/0.wav,b,train", header="path,speaker,Split"
    )
    assert get_rows(load_corpus_at(shared_speakers), "role", "utterance") == [
        ("background", "s1/0"),
        ("enrol", "s0/0"),
        ("test", "s0/1"),
    ]
    disjoint_speakers = write_manifest(
        "s0/0.wav,a,test", "s0/1.wav,a,test", "s1/0.wav,b,train", header="path,speaker,split"
    )
    assert get_rows(load_corpus_at(disjoint_speakers), "role", "speaker") == [
        ("background", "b"),
        ("enrol", "a"),
        ("test", "a"),
    ]
    with_development = write_manifest(
        "s0/0.wav,a,train", "s0/1.wav,a,val", "s0/2.wav,a,test", header="path,speaker,split"
    )
    assert get_rows(load_corpus_at(with_development), "role", "utterance") == [
        ("enrol", "s0/0"),
        ("test", "s0/2"),
    ]
    with pytest.raises(SpkidError, match="split column has other"):
        load_corpus_at(write_manifest("s0/0.wav,a,other", "s0/1.wav,a,test", header="path,speaker,split"))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("offset,duration", "0.5,1.0"),
        ("Start (s),Dur", "0.5,1"),
        ("onset,offset", "0.5,1.5"),
        ("begin_time,end_time,duration", "0.5,1.5,9"),
    ],
)
def test_segment_header_aliases(write_manifest, load_corpus_at, get_rows, header, cells):
    corpus = load_corpus_at(write_manifest(f"s0/0.wav,a,enrol,{cells}", header=f"path,speaker,role,{header}"))
    assert get_rows(corpus, "start", "end") == [(0.5, 1.5)]


@pytest.mark.parametrize(
    ("header", "message"),
    [("start_ms,end_ms", "not in seconds"), ("start,offset", "could be a segment's start")],
)
def test_ambiguous_segment_headers_rejected(write_manifest, load_corpus_at, header, message):
    with pytest.raises(SpkidError, match=message):
        load_corpus_at(write_manifest("s0/0.wav,a,500,1500", header=f"path,speaker,{header}"))


@pytest.mark.parametrize("terminator", ["\n", "\r\n"])
def test_tsv_quotes_literal_unless_enclosing_cell(write_manifest, load_corpus_at, get_rows, terminator):
    texts = ['"Come in, she said.', "Yes", 'Then he left."', '"Come in," she said.', 'A 5" disc', '"Open']
    text_cells = [*texts, '"Two\nlines, ""quoted"""']
    lines = [f"s{n // 4}/{n % 4}.wav\ta\tenrol\t{text}" for n, text in enumerate(text_cells)]
    corpus = load_corpus_at(write_manifest(terminator.join(lines), header="path\tspeaker\trole\ttext"))
    assert [text for (text,) in get_rows(corpus, "text")] == [*texts, 'Two\nlines, "quoted"']


def test_csv_stray_quotes_rejected(write_manifest, load_corpus_at):
    with pytest.raises(SpkidError, match="line 2: a quoted cell"):
        load_corpus_at(
            write_manifest(
                's0/0.wav,a,"Come in', "s0/1.wav,a,Yes", 's0/2.wav,a,He left"', header="path,speaker,text"
            )
        )


def test_csv_quotes_with_commas(write_manifest, load_corpus_at, get_rows):
    header = "path,speaker,text"
    with pytest.raises(SpkidError, match="line 2: a quoted cell"):
        load_corpus_at(
            write_manifest(
                's0/0.wav,a,"Come in, she said.', "s0/1.wav,a,Yes", 's0/2.wav,a,He left."', header=header
            )
        )
    corpus = load_corpus_at(
        write_manifest('s0/0.wav,a,"Yes', 'well, no, maybe"', "s0/1.wav,a,b", header=header)
    )
    assert get_rows(corpus, "text") in (
        [("Yes\nwell, no, maybe",), ("b",)],
        [("b",), ("Yes\nwell, no, maybe",)],
    )


@pytest.mark.parametrize("times", ["segment_start,segment_end", "tmin,tmax", "from,to", "start,finish"])
def test_segment_start_and_end_aliases(write_manifest, load_corpus_at, get_rows, times):
    assert get_rows(
        load_corpus_at(write_manifest("s0/0.wav,a,0.1,0.3", header=f"path,speaker,{times}")), "start", "end"
    ) == [(0.1, 0.3)]


@pytest.mark.parametrize(
    "times", ["offset,duration_ms", "start,num_samples", "start (min),end (min)", "end,duration"]
)
def test_times_in_other_units_rejected(write_manifest, load_corpus_at, times):
    with pytest.raises(SpkidError, match="not in seconds|need a start"):
        load_corpus_at(write_manifest("s0/0.wav,a,0.1,0.3", header=f"path,speaker,{times}"))
