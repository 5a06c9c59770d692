"""What a server relies on: in-memory audio, error codes, thread safety and incremental reloading."""

import io
import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from scripts.simulate import RATE, synthesize_voice
from scripts.sounds import synthesize_sound
from spkid import NoSpeech, NotAudio, Speakers, Store, TooLittleSpeech, UnknownName, UnsuitedAudio, diarize
from tests.runs import start_command
from tests.test_docs import read_code_blocks


@pytest.fixture
def speakers(model, files, tmp_path):
    """A store with Zoé."""
    speakers = Speakers(model, tmp_path / "team.db")
    speakers.enrol("Zoé", *files("simulated012", "enrol"))
    return speakers


@pytest.fixture
def audio_path(files):
    """A test recording of Zoé."""
    return files("simulated012", "test")[0]


def test_verify_bytes_file_object_and_pipe(speakers, audio_path, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[audio_path.read_bytes()], daemon=True).start()
    file_at_end = io.BytesIO()
    file_at_end.write(audio_path.read_bytes())
    for audio in (audio_path.read_bytes(), file_at_end, pipe):
        assert speakers.verify("Zoé", audio) == speakers.verify("Zoé", audio_path)
    assert diarize(speakers.model, file_at_end) == diarize(speakers.model, audio_path)
    assert not list(temporary_directory.iterdir())


def test_verify_command_reads_stdin(speakers, audio_path):
    arguments = ["verify", speakers.model.path, "--speakers", speakers.store.path, "Zoé", "-", "--json"]
    with open(audio_path, "rb") as audio:
        process = start_command(*arguments, stdin=audio)
    score = json.loads(process.communicate()[0])["score"]
    assert score == pytest.approx(speakers.verify("Zoé", audio_path).score, abs=1e-4)


@pytest.mark.parametrize("seconds", [1, 3])
def test_embed_raw_gsm(speakers, tmp_path, seconds):
    path = tmp_path / "a.gsm"
    soundfile.write(path, synthesize_voice(12, 0, 0, seconds)[::2], 8000, "GSM610", format="RAW")
    decoded = soundfile.read(path, samplerate=8000, channels=1, format="RAW", subtype="GSM610")
    for audio in (path, path.read_bytes()):
        assert np.corrcoef(speakers.model.embed(audio), speakers.model.embed(decoded))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("error_class", "name", "samples"),
    [
        (NotAudio, "Zoé", None),
        (NoSpeech, "Zoé", np.zeros(RATE)),
        (NoSpeech, "Zoé", synthesize_sound("chords", 0, 3)),
        (TooLittleSpeech, "Zoé", synthesize_voice(12, 0, 0, 1)[4000:4200]),
        (UnsuitedAudio, "Zoé", np.kron(np.eye(2), synthesize_voice(12, 0, 0, 3)[:, None])),
        (UnknownName, "Ann", synthesize_voice(12, 0, 0, 3)),
    ],
)
def test_verify_error_class_and_code(spkid, speakers, tmp_path, error_class, name, samples):
    path = tmp_path / "a.wav"
    path.write_text("no audio")
    if samples is not None:
        soundfile.write(path, samples, RATE)
    with pytest.raises(error_class) as error:
        speakers.verify(name, path.read_bytes())
    assert "spkid-" not in str(error.value)
    result = spkid(
        "verify", speakers.model.path, "--speakers", speakers.store.path, name, path, "--json", status=2
    )
    assert json.loads(result.stdout)["code"] == error_class.code != "other"


def test_concurrent_enrol_identify_and_verify(model, speakers, files, audio_path):
    shared_speakers = Speakers(model, speakers.store.path)
    expected = speakers.verify("Zoé", audio_path).score

    def handle_request(index):
        if index % 4 == 1:
            shared_speakers.enrol(f"n{index}", *files(f"simulated0{13 + index // 4}", "enrol"))
        scores = {match.name: match.score for match in shared_speakers.identify(audio_path, top=9).ranking}
        return scores["Zoé"], shared_speakers.verify("Zoé", audio_path).score

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose(list(pool.map(handle_request, range(20))), expected, atol=1e-4)
    assert len(shared_speakers.identify(audio_path, top=9).ranking) == 6


def test_identify_reloads_only_changed_speakers(spkid, speakers, files, audio_path, monkeypatch):
    def compute_scores(speakers):
        return {match.name: round(match.score, 3) for match in speakers.identify(audio_path).ranking}

    def assert_cache_current():
        assert compute_scores(speakers) == compute_scores(Speakers(speakers.model, speakers.store.path))

    def record_read(connection, column, name):
        if column == "models":
            read_names.append(name)
        return read_tables(connection, column, name)

    compute_scores(speakers)
    read_names = []
    read_tables = speakers.store._read_tables
    monkeypatch.setattr(speakers.store, "_read_tables", record_read)
    # The threshold offset reads a bounded number of speakers on its own.
    monkeypatch.setattr(speakers.store, "read_first_speakers", Store(speakers.store.path).read_first_speakers)
    command = ["enroll", speakers.model.path, "--speakers", speakers.store.path]
    for name, index, *flags in ("a", 13), ("b", 14), ("c", 15), ("a", 16, "--replace"):
        spkid(*command, name, *files(f"simulated0{index}", "enrol"), *flags)
        assert_cache_current()
    Store(speakers.store.path).remove("b")
    assert_cache_current()
    assert read_names == ["a", "b", "c", "a"]


def test_documented_wsgi_handler(speakers, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(speakers.model.path, "model.h5")
    speakers.enrol("Zoé", files("simulated012", "enrol"), replace=True)
    namespace = {}
    for code in read_code_blocks("api.md", "python"):
        if "def " in code:
            exec(code.replace('"pretrained"', '"model.h5"'), namespace)

    def post_audio(body):
        request = {
            "QUERY_STRING": "name=Zo%C3%A9",
            "wsgi.input": io.BytesIO(body),
            "CONTENT_LENGTH": len(body),
        }
        return json.loads(b"".join(namespace["application"](request, lambda *_: None)))

    target = soundfile.read(files("simulated012", "enrol")[0])[0]
    upload = io.BytesIO()
    soundfile.write(upload, target, RATE, format="FLAC")
    assert post_audio(upload.getvalue()) == {"accepted": True}
    assert post_audio(b"") == post_audio(b"hello") == {"code": "not_audio"}
