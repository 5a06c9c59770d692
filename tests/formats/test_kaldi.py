"""Kaldi's ark and scp files, and wav.scp commands."""

import pickle
import shutil
import struct
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.kaldi.ark import read_matrix, read_vectors, write_ark
from spkid.formats.kaldi.commands import parse_conversion_command
from spkid.formats.names import normalize_unicode

MATRIX = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
VECTOR = st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3)


@given(
    st.dictionaries(
        st.text(st.characters(codec="utf-8"), min_size=1).map(normalize_unicode), VECTOR, min_size=1
    )
)
def test_vectors_round_trip(tmp_path_factory, vectors):
    stem = tmp_path_factory.getbasetemp() / "vectors"
    write_ark(stem, vectors.items())
    for extension in "ark", "scp":
        assert {
            name: vector.tolist() for name, vector in read_vectors(f"{stem}.{extension}").items()
        } == vectors


requires_kaldi = pytest.mark.skipif(not shutil.which("copy-feats"), reason="Kaldi is not on PATH")
ENCODED_MATRICES = {
    "float": (b"\0BFM " + struct.pack("<bibi4f", 4, 2, 4, 2, 1, 2, 3, 4.5), [[1, 2], [3, 4.5]]),
    "double": (b"\0BDM " + struct.pack("<bibi2d", 4, 2, 4, 1, 1, -2), [[1], [-2]]),
    "text": (b" [\n  1 2 \n  3 4.5 ]\n", [[1, 2], [3, 4.5]]),
    "uint16": (b"\0BCM2 " + struct.pack("<ffii4H", -1, 10, 2, 2, 0, 13107, 65535, 0), [[-1, 1], [9, -1]]),
    "uint8": (b"\0BCM3 " + struct.pack("<ffii4B", -1, 10, 2, 2, 0, 51, 255, 0), [[-1, 1], [9, -1]]),
    "quartiles": (
        b"\0BCM "
        + struct.pack("<ffii8H", -1, 65535, 3, 2, 0, 10, 30, 93, 100, 200, 300, 400)
        + bytes([32, 128, 193, 0, 64, 255]),
        [[4, 99], [19, 199], [30, 399]],
    ),
}


def run_kaldi(*arguments):
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


def format_text_matrix(matrix):
    return "[\n" + "\n".join(" ".join(map(str, row)) for row in matrix.tolist()) + " ]\n"


@pytest.mark.parametrize("encoding", ENCODED_MATRICES)
def test_read_matrix_decodes_each_encoding(tmp_path, encoding):
    content, expected = ENCODED_MATRICES[encoding]
    (tmp_path / "a.ark").write_bytes(b"a " + content)
    np.testing.assert_allclose(read_matrix(f"{tmp_path}/a.ark:2"), expected, atol=1e-4)
    np.testing.assert_allclose(read_matrix(f"{tmp_path}/a.ark:2[1:1,0:0]"), [expected[1][:1]], atol=1e-4)


@pytest.mark.parametrize("encoding", ENCODED_MATRICES)
def test_read_matrix_rejects_every_truncation(tmp_path, encoding):
    content = ENCODED_MATRICES[encoding][0].removesuffix(b"\n")
    for length in range(len(content)):
        (tmp_path / "a.mat").write_bytes(content[:length])
        with pytest.raises(SpkidError, match="cut short"):
            read_matrix(f"{tmp_path}/a.mat")


@pytest.mark.parametrize("encoding", ENCODED_MATRICES)
@given(index=st.integers(0, 50), value=st.sampled_from([0, 1, 0x7F, 0x80, 0xFF]))
def test_corrupt_matrix_finite_or_rejected(tmp_path_factory, encoding, index, value):
    content = bytearray(ENCODED_MATRICES[encoding][0])
    content[index % len(content)] = value
    path = tmp_path_factory.getbasetemp() / "corrupt.mat"
    path.write_bytes(content)
    with suppress(SpkidError):
        assert np.isfinite(read_matrix(str(path))).all()


@pytest.mark.parametrize("shape", [(-1, 2), (-1, -2), (2**31 - 1, 2**31 - 1)])
def test_read_matrix_rejects_impossible_shape(tmp_path, shape):
    (tmp_path / "a.mat").write_bytes(b"\0BFM " + struct.pack("<bibi2f", 4, shape[0], 4, shape[1], 1, 2))
    with pytest.raises(SpkidError, match="not a Kaldi matrix"):
        read_matrix(f"{tmp_path}/a.mat")


def test_read_vectors_decodes_double_precision(tmp_path):
    (tmp_path / "a.ark").write_bytes(b"a \0BDV " + struct.pack("<bi2d", 4, 2, 1, -2.5))
    assert read_vectors(tmp_path / "a.ark")["a"].tolist() == [1, -2.5]


def test_write_ark_encodes_float32(tmp_path):
    matrix_bytes, matrix = ENCODED_MATRICES["float"]
    write_ark(tmp_path / "a", [("v", [1, 2]), ("m", np.asfortranarray(matrix))])
    vector_bytes = b"\0BFV " + struct.pack("<bi2f", 4, 2, 1, 2)
    assert (tmp_path / "a.ark").read_bytes() == b"v " + vector_bytes + b"m " + matrix_bytes


@requires_kaldi
@pytest.mark.parametrize(
    "option, specifier, token",
    [
        ("--compress=false", "ark", b"FM "),
        ("--compress=false", "ark,t", b" [\n"),
        ("--compression-method=2", "ark", b"CM "),
        ("--compression-method=3", "ark", b"CM2 "),
        ("--compression-method=5", "ark", b"CM3 "),
    ],
)
def test_read_matrix_matches_kaldi(tmp_path, option, specifier, token):
    matrix = np.random.default_rng(0).normal(size=(300, 5))
    (tmp_path / "in.txt").write_text(f"a {format_text_matrix(-matrix)}b {format_text_matrix(matrix)}")
    ark = tmp_path / "a.ark"
    scp = tmp_path / "a.scp"
    run_kaldi("copy-feats", "--compress", option, f"ark:{tmp_path}/in.txt", f"{specifier},scp:{ark},{scp}")
    assert token in ark.read_bytes()[:8]
    decoded_text = run_kaldi("copy-feats", f"scp:{scp}", "ark,t:-").rpartition("[")[2].replace("]", "")
    expected = np.loadtxt(decoded_text.splitlines())
    np.testing.assert_allclose(read_matrix(scp.read_text().split()[-1]), expected, atol=1e-5)


@requires_kaldi
@pytest.mark.parametrize("program, array", [("copy-feats", MATRIX), ("copy-vector", MATRIX[0])])
def test_write_ark_matches_kaldi(tmp_path, program, array):
    write_ark(tmp_path / "a", [("Jean Luc", array), ("Zoé", -array)])
    for extension in "ark", "scp":
        run_kaldi(program, f"{extension}:{tmp_path}/a.{extension}", f"ark:{tmp_path}/copy.ark")
        assert (tmp_path / "copy.ark").read_bytes() == (tmp_path / "a.ark").read_bytes()


@requires_kaldi
@pytest.mark.parametrize("specifier", ["ark", "ark,t"])
def test_read_vectors_matches_kaldi(tmp_path, specifier):
    (tmp_path / "in.txt").write_text("a [ 1 0.5 ]\nb [ -2 3 ]\n")
    run_kaldi("copy-vector", f"ark:{tmp_path}/in.txt", f"{specifier},scp:{tmp_path}/a.ark,{tmp_path}/a.scp")
    for name in "a.ark", "a.scp":
        vectors = {key: vector.tolist() for key, vector in read_vectors(tmp_path / name).items()}
        assert vectors == {"a": [1, 0.5], "b": [-2, 3]}


def test_read_matrix_ranges(tmp_path):
    write_ark(tmp_path / "a", [("a", MATRIX)])
    entry = (tmp_path / "a.scp").read_text().split()[-1]
    for bounds, expected in {
        "0:9,:": MATRIX[:10],
        ":,1:2": MATRIX[:, 1:3],
        "5:22": MATRIX[5:],
        ":": MATRIX,
    }.items():
        np.testing.assert_array_equal(read_matrix(f"{entry}[{bounds}]"), expected)
    for bounds in ("0:900", "0:23", "9:3", "20:21", "0:9,0:5"):
        with pytest.raises(SpkidError, match="does not fit"):
            read_matrix(f"{entry}[{bounds}]")


def test_text_vector_starting_with_integer(tmp_path):
    (tmp_path / "a.txt").write_text("a  [ 1 0.5 ]\nb  [ 2e-1 3 ]\n")
    assert read_vectors(tmp_path / "a.txt")["a"].tolist() == [1, 0.5]


def test_commands_and_pickles_not_executed(tmp_path):
    with pytest.raises(SpkidError, match="not run"):
        read_matrix(f"touch {tmp_path}/ran |")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "a.ark").write_bytes(b"a PKL" + pickle.dumps(MATRIX[0]))
    with pytest.raises(SpkidError, match="not a Kaldi matrix"):
        read_vectors(tmp_path / "a.ark")


@pytest.mark.parametrize(
    "items, truncated_bytes, message",
    [
        ([("a", [1, 2, 3])], 4, "cut short"),
        ([("a", MATRIX)], 4, "cut short"),
        ([("a", [1, np.nan])], 0, "NaN"),
        ([("a", [1]), ("a", [2])], 0, "twice"),
        ([("a", [1]), ("b", [1, 2])], 0, "shape"),
    ],
)
def test_read_vectors_errors(tmp_path, items, truncated_bytes, message):
    write_ark(tmp_path / "a", items)
    (tmp_path / "a.ark").write_bytes((tmp_path / "a.ark").read_bytes()[: -truncated_bytes or None])
    with pytest.raises(SpkidError, match=message):
        read_vectors(tmp_path / "a.ark")


@pytest.mark.parametrize(
    "command, expected",
    [
        ("/kaldi/tools/sph2pipe -f wav -p -c 2 /d/a.sph", ("/d/a.sph", 1)),
        ("flac -c -d -s /d/a.flac", ("/d/a.flac", -1)),
        ("sox '/d/a (1).mp3' -r 16000 -b 16 -c 1 -t wav -", ("/d/a (1).mp3", -1)),
        ("sox -t sph a.sph -t wav - remix 1", ("a.sph", 0)),
        ("ffmpeg -v 8 -i a.m4a -f wav -acodec pcm_s16le -", ("a.m4a", -1)),
        ("ffmpeg -i a.wav -af 'pan=mono|c0=c1' -ar 8000 -f wav pipe:1 2>/dev/null", ("a.wav", 1)),
        ("sox a.wav -t wav - speed 1.1", None),
        ("sox a.wav b.wav -t wav -", None),
        ("ffmpeg -ss 3 -i a.m4a -f wav -", None),
        ("sph2pipe -t 1:2 a.sph", None),
        ("flac -cds a.flac | wav-reverberate - -", None),
        ("cat $HOME/a.wav", None),
        ("", None),
    ],
)
def test_parse_conversion_command(command, expected):
    assert parse_conversion_command(command, allow_commands=False) == expected
