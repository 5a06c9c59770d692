"""The speaker store: serialization, privacy, concurrency and damage."""

import json
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from spkid.arrays import concatenate_batches, make_text_column, ragged
from spkid.errors import SpkidError
from spkid.inference.speaker_store import SpeakerRecord, Store, Tuning, TuningScores


def add_recording(store, name, embedding=(1.0,)):
    """Add a recording of one second to the speaker `name`, and make `embedding` their model."""
    features = {"seconds": np.ones(1), "vectors": np.array([embedding])}
    speaker_model = {"model": make_text_column([name]), "vector": np.array([embedding])}

    def build_record(stored_tables):
        return SpeakerRecord([speaker_model], [concatenate_batches([*(stored_tables or []), features])])

    return store.update_speaker(name, build_record)


@given(arrays(st.sampled_from(["f4", "f8", "i8", "?"]), array_shapes(min_side=0)), st.lists(st.text()))
def test_store_column_round_trip(tmp_path_factory, numbers, words):
    store = Store(tmp_path_factory.mktemp("store") / "a?b#c.db", "key")
    row = {"plain": numbers[None], "ragged": ragged([numbers]), "words": ragged([make_text_column(words)])}
    store.update_speaker("007", lambda _: SpeakerRecord([row], [{"seconds": np.ones(1)}]))
    for (table,) in (store.read_speaker_model("007"), store.read_all_models()):
        np.testing.assert_array_equal(table["plain"][0], numbers, strict=True)
        np.testing.assert_array_equal(table["ragged"][0], numbers, strict=True)
        assert table["words"][0].tolist() == words
    assert store.speakers()[0].name == "007"


@pytest.mark.parametrize("exists", [False, True])
def test_store_permissions_owner_only(tmp_path, exists):
    path = tmp_path / "store"
    if exists:
        path.touch(0o644)
    add_recording(Store(path, "key"), "Ann")
    assert path.stat().st_mode & 0o777 == 0o600


def test_remove_and_replace_erase_data(tmp_path):
    store = Store(tmp_path / "store", "key")
    embedding = np.random.default_rng(0).random(3000)
    for index in range(60):
        add_recording(store, f"speaker {index}", embedding + index)
    add_recording(store, "Zebedee", embedding / 2)
    assert (embedding / 2)[:4].tobytes() in store.path.read_bytes()
    with pytest.raises(SpkidError, match="No speaker was removed"):
        store.remove("Zebedee", "Zack")
    store.remove("Zebedee")
    store.update_speaker("speaker 0", lambda _: SpeakerRecord([{}], [{"seconds": np.ones(1)}]))
    content = store.path.read_bytes()
    assert b"Zebedee" not in content
    assert not any(value.tobytes() in content for value in [*embedding[::100], *embedding[::100] / 2])
    assert list(tmp_path.iterdir()) == [store.path]


def test_concurrent_updates_visible_to_reader(tmp_path):
    path = tmp_path / "store"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: add_recording(Store(path, "key"), name), "AB" * 10))
    reader = Store(path)
    assert [(speaker.name, speaker.recordings) for speaker in reader.speakers()] == [("A", 10), ("B", 10)]
    assert reader.read_all_models()[0]["model"].tolist() == ["A", "B"]
    Store(path).remove("A")
    assert reader.read_all_models()[0]["model"].tolist() == ["B"]


def test_killed_writer_rolled_back(tmp_path):
    store = Store(tmp_path / "store", "key")
    add_recording(store, "Ann")
    original_size = store.path.stat().st_size
    script = (
        "import os, sys; from spkid.inference.speaker_store import Store\n"
        "with Store(sys.argv[1])._database.open_transaction(write=True) as connection:\n"
        "    connection.execute('UPDATE speakers SET models = zeroblob(8000000)'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, store.path]).returncode == -signal.SIGKILL
    assert store.path.stat().st_size > original_size
    assert store.read_speaker_model("Ann")[0]["vector"].tolist() == [[1.0]]
    assert add_recording(store, "Ann").recordings == 2


def test_foreign_files_refused_unchanged(tmp_path):
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE mine (x)").connection.close()
    (tmp_path / "notes").write_text("Dear diary, " * 20)
    (tmp_path / "byte").write_text("x")
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        mode = path.stat().st_mode
        with pytest.raises(SpkidError, match="store of speakers"):
            add_recording(Store(path, "key"), "Ann")
        assert (path.read_bytes(), path.stat().st_mode) == (content, mode)
    with pytest.raises(SpkidError, match="does not exist"):
        Store(tmp_path / "absent").speakers()
    assert not (tmp_path / "absent").exists()


def test_bit_flip_detected_or_harmless(tmp_path):
    def read_content(store):
        speakers = [
            (speaker, store.read_speaker_model(speaker.name)[0]["vector"].tolist())
            for speaker in store.speakers()
        ]
        return speakers, {name: column.tolist() for name, column in store.read_all_models()[0].items()}

    store = Store(tmp_path / "store", "key")
    for index, name in enumerate(["Ann", "Bob", "Cy"]):
        add_recording(store, name, np.arange(40.0) + index)
    original_bytes = store.path.read_bytes()
    expected = read_content(store)
    error_count = 0
    for offset in np.flatnonzero(np.frombuffer(original_bytes, np.uint8)).tolist():
        damaged_bytes = bytearray(original_bytes)
        damaged_bytes[offset] ^= 1 << offset % 8
        store.path.write_bytes(damaged_bytes)
        try:
            assert read_content(Store(store.path, "key")) == expected
        except SpkidError as error:
            assert str(store.path) in str(error)
            error_count += 1
    assert error_count > 500


def test_rename_updates_models_and_tuning(tmp_path):
    store = Store(tmp_path / "store", "key")
    original = add_recording(store, "Zebedee", (2.0,))
    add_recording(store, "Bob")
    scores = [0.5] * 60
    store.write_tuning(Tuning([TuningScores(["Bob", "Zebedee"], scores), TuningScores(["Bob"], scores)]))
    assert store.read_all_models()[0]["model"].tolist() == ["Bob", "Zebedee"]
    renamed = Store(store.path).rename("Zebedee", " Zoe\u0301")
    assert store.speakers()[1] == renamed == replace(original, name="Zoé")
    (table,) = store.read_all_models()
    assert (table["model"].tolist(), table["vector"].tolist()) == (["Bob", "Zoé"], [[1.0], [2.0]])
    assert [group.speakers for group in store.read_tuning().groups] == [["Bob", "Zoé"], ["Bob"]]
    assert b"Zebedee" not in store.path.read_bytes()
    assert add_recording(store, "Zoé").recordings == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("ann", "Eve"), "did you mean Ann"),
        (("Ann", "Bob"), "Bob is already enrolled"),
        (("Ann", "Unknown"), "is reserved"),
        (("Ann", ""), "printable characters"),
    ],
)
def test_rename_command_rejects_bad_name(spkid, tmp_path, names, message):
    store = Store(tmp_path / "store", "key")
    speakers = [add_recording(store, name) for name in ("Ann", "Bob")]
    assert message in spkid("speakers", "rename", "--speakers", store.path, *names, status=2).stderr
    assert store.speakers() == speakers
    result = spkid("speakers", "rename", "--speakers", store.path, "Ann", "007", "--json")
    assert json.loads(result.stdout)["name"] == "007"
