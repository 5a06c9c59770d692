"""Reading and exporting Kaldi data directories."""

import shutil
import subprocess

import numpy as np
import pytest

from spkid.errors import SpkidError
from spkid.experiment.export.kaldi_export import write_data_directory
from spkid.formats.kaldi.ark import read_matrix, write_ark
from tests.layouts import generate_noise, write_audio

HEADER = "utterance,path,speaker,role,sex,text,start,end,channel"
WHOLE_FILE_LINES = [
    "z,s0/0.wav,Jean,enrol,m,un",
    "y,it's 8k.flac,Jean Luc,enrol,m,",
    "x,call.wav,Jean,test,m,deux,,,B",
]
SEGMENT_LINES = ["w,call.wav,Zoé,enrol,f,,0.5,1.5,A", "v,call.wav,Zoé,test,f,,1.5,,A"]


@pytest.fixture
def write_tables(tmp_path, write_manifest):
    """A function that writes tables to data/NAME, in a recipe directory that has audio."""
    write_audio(tmp_path / "call.wav", np.c_[generate_noise(5, 0, 2), generate_noise(5, 1, 2)])
    write_audio(tmp_path / "it's 8k.flac", generate_noise(6, 0), 8000)

    def write_files(files, name="set"):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (tmp_path / "data" / name / file).write_text(text)
        return tmp_path / "data" / name

    return write_files


def test_read_data_directory(tmp_path, write_tables, load_and_validate, get_rows):
    files = {
        "wav.scp": "call call.wav\nside sph2pipe -f wav -p -c 2 call.wav |\n",
        "segments": "b side 1 -1\na call 0 0.5 0\n",
        "utt2spk": "b two\na\tone\n",
        "spk2gender": "one f\ntwo m\n",
        "text": "a hello  there\nb\n",
    }
    assert get_rows(
        load_and_validate(write_tables(files)),
        "path",
        "speaker",
        "sex",
        "text",
        "session",
        "seconds",
        "channel",
    ) == [
        (f"{tmp_path}/call.wav", "one", "f", "hello  there", "call", 0.5, 0),
        (f"{tmp_path}/call.wav", "two", "m", "", "side", 1, 1),
    ]


def test_commands_require_allow_commands(tmp_path, write_tables, load_and_validate):
    path = write_tables({"wav.scp": f"a touch {tmp_path}/ran; cat {tmp_path}/call.wav |", "utt2spk": "a one"})
    with pytest.raises(SpkidError, match="--allow-commands"):
        load_and_validate(path)
    assert not (tmp_path / "ran").exists()
    assert load_and_validate(path, allow_commands=True).columns["seconds"].tolist() == [2]


def test_data_directory_errors_reported_together(write_tables, load_corpus_at):
    with pytest.raises(
        SpkidError, match=r"(?s)line 2: a is already.*b is in neither.*no speaker is given for c"
    ):
        load_corpus_at(
            write_tables({"wav.scp": "a call.wav\na call.wav\nc call.wav", "utt2spk": "a one\nb one"})
        )


def test_features_without_audio_in_role_directories(tmp_path, write_tables, load_and_validate, get_rows):
    for take, name in enumerate(["enroll", "test"]):
        write_ark(
            write_tables({"utt2spk": f"{name} one"}, name) / "feats",
            [(name, generate_noise(0, take).reshape(-1, 16))],
        )
    corpus = load_and_validate(tmp_path / "data")
    assert get_rows(corpus, "role", "path", "rate", "seconds") == [("enrol", "", 0, 1), ("test", "", 0, 1)]
    write_ark(tmp_path / "data/test/feats", [("test", generate_noise(0, 0).reshape(-1, 16))])
    with pytest.raises(SpkidError, match="same audio"):
        load_and_validate(tmp_path / "data")


@pytest.mark.parametrize("lines", [WHOLE_FILE_LINES, WHOLE_FILE_LINES + SEGMENT_LINES])
def test_data_directory_export_sorted_round_trip(
    write_tables, write_manifest, load_and_validate, get_rows, lines
):
    corpus = load_and_validate(write_manifest(*lines, header=HEADER))
    data_directory = write_tables({})
    write_data_directory(data_directory, corpus.columns)
    preserved_columns = "speaker", "role", "sex", "text", "path", "start", "end", "channel", "opening"
    assert get_rows(load_and_validate(data_directory), *preserved_columns) == get_rows(
        corpus, *preserved_columns
    )
    pairs = [line.split() for line in (data_directory / "utt2spk").read_bytes().splitlines()]
    assert pairs == sorted(pairs) == sorted(pairs, key=lambda pair: pair[::-1])


@pytest.mark.skipif(
    not all(map(shutil.which, ["compute-mfcc-feats", "ffmpeg"])), reason="needs Kaldi and ffmpeg"
)
@pytest.mark.parametrize("lines", [WHOLE_FILE_LINES, WHOLE_FILE_LINES + SEGMENT_LINES])
def test_data_directory_export_round_trip_through_kaldi(
    write_tables, write_manifest, load_and_validate, get_rows, lines
):
    data_directory = write_tables({})
    write_data_directory(data_directory, load_and_validate(write_manifest(*lines, header=HEADER)).columns)
    audio = (
        "ark:extract-segments scp:wav.scp segments ark:- |" if lines != WHOLE_FILE_LINES else "scp:wav.scp"
    )
    command = ["compute-mfcc-feats", "--sample-frequency=8000", audio, "ark,scp:mfcc.ark,feats.scp"]
    subprocess.run(command, cwd=data_directory, check=True)
    feature_rows = get_rows(load_and_validate(data_directory), "feats", "seconds")
    assert [read_matrix(entry).shape for entry, _ in feature_rows] == [
        (round(100 * seconds) - 2, 13) for _, seconds in feature_rows
    ]
    assert len(feature_rows) == len(lines)
