"""Names, standard output and overwriting in the files that commands write."""

import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import soundfile

from scripts.simulate import synthesize_voice
from spkid import Model, Speakers, embed, group, read_rttm, read_vectors
from spkid.formats.archive import Archive
from tests import layouts

LATIN1_NAME = os.fsdecode(b"Zo\xe9")
ESCAPED_NAME = r"Zo\udce9"


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Four recordings of each of three speakers, as s0/0.wav and so on."""
    root = tmp_path_factory.mktemp("recordings")
    return layouts.write_speaker_directories(
        root, lambda speaker, take: synthesize_voice(12 + speaker, 0, take, 4), 3, 4
    )


@pytest.fixture(scope="module")
def speaker_store(model, recordings, tmp_path_factory):
    path = tmp_path_factory.mktemp("speakers") / "team.db"
    Speakers(model, path).enrol("Ann", recordings / "s0/2.wav", recordings / "s0/3.wav")
    return path


@pytest.fixture(autouse=True)
def _working_directory(recordings, tmp_path, monkeypatch):
    shutil.copytree(recordings, tmp_path / "audio")
    monkeypatch.chdir(tmp_path)


def copy_recording(source, *paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"audio/{source}.wav", path)


def parse_strict_json(result):
    """Unlike `json`, msgspec rejects lone surrogates."""
    return msgspec.json.decode(result.stdout_bytes)


@pytest.mark.parametrize("table", ["groups.csv", "groups.tsv"])
def test_group_manifest_preserves_utterance_names(spkid, model, table):
    names = ["0011", "-a", "=1+1", "'007", "'t Hooft", "1e3", " a", "a ", "b\\c", 'd,"e', "f\ng", "plain"]
    for name, source in zip(names, sorted(Path("audio").glob("*/*.wav")), strict=True):
        copy_recording(f"{source.parent.name}/{source.stem}", f"flat/{name}.wav")
    spkid("group", model, "flat", "--out", table, "--num-speakers", 3)
    assert "'=1+1" in Path(table).read_text()
    spkid("prepare-data", table, "--exp", "exp")
    assert set(Archive(Path("exp/corpus.h5"))["utterance"].tolist()) == set(names)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("command", ["identify", "diarize", "track"])
def test_latin1_file_name_in_results(spkid, model, speaker_store, command, as_json):
    copy_recording("s0/0", f"batch/{LATIN1_NAME}.wav", "batch/plain.wav")
    Path(f"batch/{LATIN1_NAME}-bad.wav").write_text("not audio")
    arguments = [command, model, *([] if command == "diarize" else ["--speakers", speaker_store])]
    outputs = ["--rttm", "a.rttm", "--captions", "{name}.srt", "--timeline", "a.svg"]
    outputs = [] if command == "identify" else outputs
    result = spkid(*arguments, "batch", *outputs, *["--json"] * as_json, status=2)
    assert f"{ESCAPED_NAME}-bad.wav" in result.stderr
    if not as_json:
        assert ESCAPED_NAME in result.stdout_bytes.decode()
    elif command == "identify":
        _, latin1, plain = parse_strict_json(result)
        assert latin1 == plain | {"audio": f"batch/{ESCAPED_NAME}.wav"}
        assert parse_strict_json(spkid(*arguments, latin1["audio"], "--json")) == [latin1]
    else:
        turns = parse_strict_json(result)
        assert turns[ESCAPED_NAME] == turns["plain"] != []
    if outputs:
        assert list(read_rttm("a.rttm")) == [ESCAPED_NAME, "plain"]
        assert Path(f"{LATIN1_NAME}.srt").read_text() == Path("plain.srt").read_text()
        spkid(*arguments, f"batch/{LATIN1_NAME}.wav", "--speech", "a.rttm")


@pytest.mark.parametrize("as_json", [False, True])
def test_latin1_paths_in_tables_round_trip(spkid, model, as_json):
    Path("audio/s1").rename(f"audio/{LATIN1_NAME}")
    mislabelled = f"audio/{LATIN1_NAME}/{LATIN1_NAME}.wav"
    Path("audio/s0/0.wav").rename(mislabelled)
    utterance = f"{ESCAPED_NAME}/{ESCAPED_NAME}"
    for command, out in [
        ("group", "groups.csv"),
        ("audit", "suspects.csv"),
        *(("embed", f"{LATIN1_NAME}.{extension}") for extension in ("npz", "h5", "ark")),
    ]:
        result = spkid(command, model, "audio", "--out", out, *["--json"] * as_json)
        printed = parse_strict_json(result)["out"] if as_json else result.stdout_bytes.decode().split(":")[0]
        assert printed == out.replace(LATIN1_NAME, ESCAPED_NAME)
        vectors = read_vectors(out) if command == "embed" else embed(model, out).vectors
        (name,) = [name for name in vectors if name.endswith(utterance)]
        np.testing.assert_allclose(vectors[name], Model(model).embed(mislabelled), atol=1e-4)


@pytest.mark.parametrize(
    "expected_ids",
    [
        {"t/2025/standup.wav": "2025/standup", "t/2026/standup.wav": "2026/standup", "u/retro.wav": "retro"},
        {"t/a.wav": "a", "t/old/a.wav": "old/a"},
        {"t/a.wav": "a.wav", "t/a.WAV": "a.WAV", "t/old/a.wav": "old/a"},
    ],
)
def test_diarize_colliding_stems_use_relative_paths(spkid, model, expected_ids):
    copy_recording("s0/0", *expected_ids)
    ends = {name: 2 + index / 2 for index, name in enumerate(expected_ids.values())}
    Path("speech.uem").write_text("".join(f"{name} 1 0 {end}\n" for name, end in ends.items()))
    options = "--speech", "speech.uem", "--rttm", "a.rttm", "--captions", "out/{name}.srt"
    spkid("diarize", model, *expected_ids, *options)
    assert {name: turns[-1].end for name, turns in read_rttm("a.rttm").items()} == pytest.approx(ends)
    assert set(Path("out").rglob("*.srt")) == {Path(f"out/{name}.srt") for name in ends}


def test_diarize_deduplicates_inputs(spkid, model):
    result = spkid("diarize", model, "audio/s0/0.wav", "./audio/s0/0.wav", "--json")
    assert list(parse_strict_json(result)) == ["0"]


def test_embed_in_memory_input_names(model):
    paths = [Path(f"audio/{name}.wav") for name in ("s0/0", "s0/1", "s1/0", "s1/1")]
    inputs = [
        soundfile.read(paths[0]),
        paths[1].read_bytes(),
        paths[2].read_bytes(),
        soundfile.read(paths[3]),
    ]
    expected = [Model(model).embed(path) for path in paths]
    for vectors in embed(model, *inputs).vectors, embed(model, inputs).vectors:
        assert list(vectors) == ["audio1", "audio2", "audio3", "audio4"]
        np.testing.assert_allclose(list(vectors.values()), expected, atol=1e-4)
    assert list(embed(model, inputs[0]).vectors) == ["audio"]
    copy_recording("s0/0", "audio.wav")
    assert list(embed(model, inputs[0], "audio.wav").vectors) == ["audio1", "audio"]
    speakers = list(group(model, *inputs, num_speakers=2).speakers.values())
    assert speakers[0] == speakers[1] != speakers[2] == speakers[3]


def test_embed_skips_unusable_in_memory_input(model):
    samples, rate = soundfile.read("audio/s0/0.wav")
    stereo = np.column_stack([np.zeros_like(samples), samples])
    result = embed(model, (stereo * np.nan, rate), (stereo, rate), b"not audio", channel=1)
    np.testing.assert_allclose(result.vectors["audio2"], Model(model).embed((samples, rate)), atol=1e-4)
    assert [skipped.audio for skipped in result.skipped] == ["audio1", "audio3"]


def test_rttm_dash_writes_only_rttm_to_stdout(spkid, model):
    arguments = "diarize", model, "audio/s0/0.wav", "--rttm"
    result = spkid(*arguments, "-")
    assert "0: speaker1" in result.stderr
    assert not Path("-").exists()
    assert "standard output" in spkid(*arguments, "-", "--json", status=2).stderr
    spkid(*arguments, "./-")
    assert result.stdout == Path("-").read_text() != ""


@pytest.mark.parametrize(
    "command",
    [
        "diarize MODEL audio --captions -",
        "diarize MODEL audio --timeline -",
        "embed MODEL audio --out -",
        "evaluate --scores scores --det -",
        "train-ubm --exp exp --ubm -",
        "compare exp --out -",
        "export-kaldi --exp exp -",
    ],
)
def test_dash_rejected_for_other_outputs(spkid, command):
    assert "not `-`" in spkid(*command.split(), status=2).stderr


@pytest.mark.parametrize(
    "command",
    [
        "diarize MODEL audio/s0/0.wav --rttm a.rttm",
        "diarize MODEL audio/s0/0.wav --captions a.srt",
        "track MODEL --speakers STORE audio/s0/0.wav --timeline a.svg",
        "embed MODEL audio --out audio/a.npz",
        "group MODEL audio --out a.csv",
        "audit MODEL audio --out a.csv",
        "evaluate --scores scores.txt --det a.svg",
    ],
)
def test_overwrite_replaces_unrecorded_file(spkid, model, speaker_store, command):
    Path("scores.txt").write_text("a x 0.9 target\na y 0.1 nontarget\nb x 0.3 nontarget\nb y 0.2 target\n")
    arguments = [{"MODEL": model, "STORE": speaker_store}.get(word, word) for word in command.split()]
    output = Path(arguments[-1])
    output.write_text("mine")
    assert "--overwrite" in spkid(*arguments, status=2).stderr
    assert output.read_text() == "mine"
    spkid(*arguments, "--overwrite")
    assert output.read_bytes() != b"mine"


def test_overwrite_refusal_explains_missing_receipt(spkid, model, tmp_path, monkeypatch):
    arguments = "diarize", model, "audio/s0/0.wav", "--rttm", "a.rttm"
    spkid(*arguments)
    Path("a.rttm").write_text("edited")
    assert "has changed since spkid wrote it" in spkid(*arguments, status=2).stderr
    spkid(*arguments, "--overwrite")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new"))
    assert "no record" in spkid(*arguments, status=2).stderr
    # A file is not writable as a directory, even by root.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.rttm"))
    assert "is not writable" in spkid(*arguments, status=2).stderr
    spkid(*arguments, "--overwrite")


@pytest.mark.parametrize(
    "command, protected",
    [
        ("diarize model.h5 audio/s0 --rttm audio/s0/1.wav", "audio/s0/1.wav"),
        ("diarize model.h5 audio/s0/0.wav --rttm model.h5", "model.h5"),
        ("diarize model.h5 audio/s0/0.wav --speech speech.txt --captions link.txt", "speech.txt"),
        ("track model.h5 --speakers team.db audio/s0/0.wav --rttm team.db", "team.db"),
        ("embed model.h5 audio --out model.h5", "model.h5"),
        ("embed model.h5 data --out data/wav.ark", "data/wav.scp"),
        ("embed model.h5 data/wav.scp --out data/wav.ark", "data/wav.scp"),
        ("group model.h5 corpus.csv --out corpus.csv", "corpus.csv"),
        ("audit model.h5 . --out corpus.csv", "corpus.csv"),
        ("evaluate --scores scores.svg --det scores.svg", "scores.svg"),
    ],
)
def test_overwrite_never_replaces_input(spkid, model, speaker_store, command, protected):
    shutil.copy(model, "model.h5")
    shutil.copy(speaker_store, "team.db")
    Path("data").mkdir()
    for name in "data/wav.scp", "corpus.csv", "speech.txt", "scores.svg":
        Path(name).write_text("0 1\n")
    Path("link.txt").symlink_to("speech.txt")
    content = Path(protected).read_bytes()
    assert "also an input" in spkid(*command.split(), "--overwrite", status=2).stderr
    assert Path(protected).read_bytes() == content


def test_overwrite_replaces_only_regular_files(spkid, model):
    os.mkfifo("pipe")
    Path("link").symlink_to("audio/s1/0.wav")
    for name in "pipe", "link":
        result = spkid("diarize", model, "audio/s0/0.wav", "--rttm", name, "--overwrite", status=2)
        assert "not a regular file" in result.stderr
