"""Trial lists."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.trials import table as trials_table
from spkid.formats.trials.lists import read_trials

EXPECTED = [("Zoé", "007", True), ("Zoé", "NA", False), ("Jean Luc", "007", False)]
KALDI_LIST = "Zoé 007 target\nZoé NA nontarget\nJean%20Luc 007 nontarget\n"
CSV_LIST = "Zoé,007,target\nZoé,NA,nontarget\nJean Luc,007,nontarget\n"


def list_trials(trials):
    columns = trials.models[trials.model_index], trials.tests[trials.test_index], trials.target
    return list(zip(*(column.tolist() for column in columns)))


@pytest.fixture
def read_trial_text(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "trials").write_bytes(text.encode(encoding))
        return list_trials(read_trials(tmp_path / "trials"))

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        KALDI_LIST,
        KALDI_LIST.replace("\n", "\r\n").rstrip(),
        KALDI_LIST.replace("\n", "\r"),
        "\n# My trials\n " + KALDI_LIST.replace(" ", " \t ").replace("\n", " \n\n"),
        KALDI_LIST.replace(" ", "\t", 4),
        KALDI_LIST.replace(" ", "\t"),
        KALDI_LIST + KALDI_LIST,
        "1 Zoé 007\n0 Zoé NA\n0 Jean%20Luc 007\n",
        CSV_LIST,
        CSV_LIST.replace(",", "\t"),
        CSV_LIST.replace(",", ", ").replace("target", "TARGET"),
        "Trials of May;;\n;;\nModel;Test;Label\n" + CSV_LIST.replace(",", ";") + ";;\n",
        'Label,Note,Test,Model ID\nTRUE,"a, b",007,Zoé\nFALSE,,NA,Zoé\nFALSE,,"007","Jean Luc"\n',
        "modelid\tsegmentid\tside\ttargettype\tgender\nZoé\t007\ta\ttarget\tf\nZoé\tNA\ta\tnontarget\tf\n"
        "Jean Luc\t007\ta\tnontarget\tm\n",
    ],
)
def test_read_trials_formats(read_trial_text, text, encoding):
    assert read_trial_text(text, encoding) == EXPECTED


def test_read_trials_adds_side_suffixes(read_trial_text):
    text = "modelid\tsegment\tside\ttargettype\nm\tcall\ta\ttarget\nm\tcall\tB\tnontarget\n"
    assert read_trial_text(text) == [("m", "call-a", True), ("m", "call-b", False)]


def test_read_trials_normalizes_unicode(read_trial_text):
    assert read_trial_text(KALDI_LIST.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1)) == EXPECTED


def test_read_trials_windows_paths(read_trial_text):
    assert read_trial_text("1 a\\1.wav a\\2.wav\n0 a/1.wav b\\1.wav\n")[0] == ("a/1.wav", "a/2.wav", True)


def test_read_trials_names_resembling_labels(read_trial_text):
    assert read_trial_text("1 7 0\n0 7 8\n") == [("7", "0", True), ("7", "8", False)]
    assert read_trial_text("1 7 0\n2 7 1\n") == [("1", "7", False), ("2", "7", True)]
    assert read_trial_text("1 7 target\n0 7 nontarget\n") == [("1", "7", True), ("0", "7", False)]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds no trials"),
        ("model,test,label\n", "holds no trials"),
        ("a b\nc d\n", "line 1: cannot tell the model, test and label in 'a b'"),
        ("a b targt\n" + KALDI_LIST, "line 1: .* 'a b targt'"),
        (KALDI_LIST + "\nJean Luc x target\n", "line 5: 'Jean Luc x target'"),
        (KALDI_LIST + "\na b maybe\nZoé NA target\n", r"(?s)line 5: 'maybe'.*lines 2 and 6: Zoé NA"),
        (CSV_LIST + ",x,target\n", r"(?s)empty.*line 4"),
        (CSV_LIST + '"a,x,target\nb",y,target\n', "line 4: an unclosed quote"),
        ('model,test,label,note\na,x,1,\na,y,0,"oops\nb,y,1,\n', "line 3: an unclosed quote"),
        ("a b target\n", "None of the 1 trials is a non-target"),
        ("1 x 0\n0 y 1\n", "both the first and the last column"),
        ("a" * 200_000, "longer than the limit"),
    ],
    ids=range(12),
)
def test_read_trials_errors(read_trial_text, text, message):
    with pytest.raises(SpkidError, match=message):
        read_trial_text(text)


def test_read_trials_streams_large_file(read_trial_text, monkeypatch):
    monkeypatch.setattr(trials_table, "MAX_DECODED_BYTES", 10)
    monkeypatch.setattr(trials_table, "BLOCK_BYTES", 200)
    expected = [(f"é{n % 7}", f"t{n}", n % 3 == 0) for n in np.random.default_rng(0).permutation(500)]
    text = "".join(f"{model} {test} {int(target)}\r\n" for model, test, target in expected)
    assert read_trial_text(text, "utf-8-sig") == expected
    with pytest.raises(SpkidError, match="line 501"):
        read_trial_text(text + "odd\r\n")
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(SpkidError, match="UTF-8"):
            read_trial_text(text, encoding)
    monkeypatch.setattr(trials_table, "MAX_FILE_BYTES", 100)
    with pytest.raises(SpkidError, match="larger than the limit"):
        read_trial_text(text)


@given(
    st.lists(st.sampled_from([*'ab10 \t,;"#\n\n', " target\n", " 0\n", "model,test,label\n"])).map("".join)
)
def test_read_trials_arbitrary_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("any") / "trials"
    path.write_text(text)
    try:
        assert set(read_trials(path).target) == {True, False}
    except SpkidError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("attack", ["A07", "BC"])
def test_read_trials_removes_spoof_trials(read_trial_text, caplog, separator, attack):
    text = f"m2 t3 {attack} spoof\nm1 t1 bonafide target\nm1 t2 bonafide nontarget\nm1 t4 {attack} spoof\n"
    assert read_trial_text(text.replace(" ", separator)) == [("m1", "t1", True), ("m1", "t2", False)]
    assert "2 spoof trials" in caplog.text


def test_read_trials_line_limit_after_first_lines(read_trial_text):
    with pytest.raises(SpkidError, match="limit of 100,000 characters"):
        read_trial_text(KALDI_LIST * 100 + "a " + "b" * 100_000 + " target\n" + KALDI_LIST)
