"""The search index: its updates, its file, and queries."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import soundfile

from scripts.simulate import RATE, synthesize_voice
from scripts.sounds import synthesize_sound
from spkid import Model, Speakers, SpkidError, Turn, UnknownName, cut_speaker_audio, index, search
from spkid.diarization.pipeline import Diarization
from spkid.diarization.search import index_file, indexing, queries
from spkid.inference.recording import Recording
from spkid.inference.speaker_store import SpeakerRecord
from tests.diarization.dialogues import THRESHOLD, simulate_enrollment, write_dialogue

CASTS = {"a.wav": [12, 13], "b.wav": [19, 12], "c.wav": [13, 19]}
INDEX = "talks.index"


@pytest.fixture(scope="module")
def indexed_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    for number, (name, cast) in enumerate(CASTS.items(), 1):
        write_dialogue(directory / "talks" / name, cast, 10 * number)
    soundfile.write(directory / "ann.wav", synthesize_voice(12, 0, 0, 15), RATE)
    Speakers(model, directory / "team.db").enrol("Ann", simulate_enrollment(12))
    index(model, directory / "talks", out=directory / INDEX)
    return directory


@pytest.fixture
def archive(model, indexed_directory, tmp_path, monkeypatch):
    """A working directory with `talks/`, its index, `team.db` with Ann, and her query `ann.wav`."""
    directory = shutil.copytree(indexed_directory, tmp_path / "archive")
    monkeypatch.chdir(directory)
    index(model, "talks", out=INDEX)
    with index_file.IndexFile(INDEX).open_tables(write=True) as tables:
        tables.update_files({}, map(str, (indexed_directory / "talks").iterdir()))
    return directory


def search_ann(threshold=THRESHOLD, **options):
    return search(INDEX, "Ann", speakers="team.db", threshold=threshold, **options)


def list_paths(results, accepted_only=False):
    return sorted(os.path.relpath(result.path) for result in results if result.accepted or not accepted_only)


def read_table(query):
    with closing(sqlite3.connect(INDEX)) as connection:
        return connection.execute(query).fetchall()


def test_index_command_set_option(spkid, model, archive):
    spkid("index", model, "talks/a.wav", "--out", "merged.index", "--set", "merge_threshold=-1e5")
    (result,) = search("merged.index", "ann.wav", threshold=THRESHOLD)
    assert {turn.speaker for turn in result.turns} == {"speaker1"}
    assert sum(turn.end - turn.start for turn in result.turns) > 18


def test_search_command_ranks_recordings(spkid, archive):
    arguments = "search", INDEX, "ann.wav", "--threshold", THRESHOLD
    results = json.loads(spkid(*arguments, "Ann", "--speakers=team.db", "--json").stdout)
    scores = [result["score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    for query in ("ann.wav", "Ann"):
        by_name = {Path(result["path"]).name: result for result in results if result["query"] == query}
        accepted = {name: result["accepted"] for name, result in by_name.items()}
        assert accepted == {"a.wav": True, "b.wav": True, "c.wav": False}
        assert [turn["start"] for turn in by_name["b.wav"]["turns"]] == pytest.approx([5, 15], abs=0.5)
    text = spkid(*arguments, "--top=1").stdout
    assert text.startswith("ann.wav (threshold")
    assert text.count("accepted") == len(text.splitlines()) - 1 == 1


@pytest.mark.parametrize("changes", [(), ("scorer=cosine", "norm.method=s"), ("calibration.enabled=true",)])
def test_search_score_equals_verify(exported, dialogue_path, changes, monkeypatch):
    model = exported("gmm-svm", *changes) / "model.h5"
    turns = [Turn(0, 5, "speaker1"), Turn(5, 10, "speaker2")]
    recordings = dict.fromkeys(("speaker1", "speaker2"), Recording.from_audio(dialogue_path))
    monkeypatch.setattr(indexing, "diarize_audio", lambda *_: Diarization(turns, recordings))
    index(model, dialogue_path, out=INDEX)
    speakers = Speakers(model, ":memory:")
    speakers.enrol("Bob", simulate_enrollment(13))
    (result,) = search(INDEX, "Bob", speakers=speakers, threshold=1000)
    expected = speakers.verify("Bob", cut_speaker_audio(dialogue_path, turns, "speaker2"), threshold=-1000)
    assert result.score == pytest.approx(expected.score, abs=1e-3)
    assert result.turns == turns[1:]


@pytest.mark.parametrize("far", [None, "20%"])
def test_search_decision_equals_verify(model, archive, far):
    speakers = Speakers(model, "team.db")
    speakers.enrol("Eve", simulate_enrollment(19))
    expected_threshold = speakers.verify("Eve", simulate_enrollment(19)[0], far=far).threshold
    results = search(INDEX, "Eve", speakers=speakers, far=far)
    assert [result.threshold for result in results] == pytest.approx(3 * [expected_threshold])
    assert [result.accepted for result in results] == [
        result.score >= expected_threshold for result in results
    ]


def test_search_batched_queries_equal_single_queries(model, archive, monkeypatch):
    monkeypatch.setattr(queries, "QUERY_BATCH_SIZE", 2)
    monkeypatch.setattr(index_file, "READ_BATCH_BYTES", 1)
    Speakers(model, "team.db").enrol("Bob", simulate_enrollment(13))
    names = "Bob", "ann.wav", "Ann"
    results = search(INDEX, *names, speakers="team.db")
    for name in names:
        expected = search(INDEX, name, speakers="team.db")
        actual = [result for result in results if result.query == name]
        assert [result.turns for result in actual] == [result.turns for result in expected]
        assert [result.score for result in actual] == pytest.approx(
            [result.score for result in expected], abs=1e-3
        )


def test_search_threshold_and_top(archive):
    best, second, _ = search_ann()
    assert [result.accepted for result in search_ann(threshold=best.score)] == [True, False, False]
    assert search_ann(top=2) == [best, second]
    # Both speakers of a recording pass this threshold.
    assert [len(result.turns) for result in search_ann(threshold=-1000)] == [4, 4, 4]


def test_search_lists_all_accepted_across_batches(archive, monkeypatch):
    monkeypatch.setattr(queries, "MIN_RESULT_COUNT", 1)
    monkeypatch.setattr(index_file, "READ_BATCH_BYTES", 1)
    assert list_paths(search_ann()) == ["talks/a.wav", "talks/b.wav"]


def test_search_prefers_enrolled_name_to_path(archive):
    Path("Ann").mkdir()
    soundfile.write("Ann/1.wav", synthesize_voice(13, 0, 0, 15), RATE)
    assert list_paths(search_ann(), True) == ["talks/a.wav", "talks/b.wav"]
    assert list_paths(search(INDEX, "./Ann", speakers="team.db", threshold=THRESHOLD), True) == [
        "talks/a.wav",
        "talks/c.wav",
    ]
    with pytest.raises(UnknownName, match="give --speakers"):
        search(INDEX, "Bob")
    with pytest.raises(UnknownName, match="did you mean Ann"):
        search(INDEX, "ann", speakers="team.db")


def test_index_diarizes_only_new_content(model, archive, monkeypatch):
    monkeypatch.setattr(indexing, "diarize_audio", None)
    os.utime("talks/c.wav")
    os.mkdir("moved")
    os.rename("talks/a.wav", "moved/caf\udce9.wav")
    shutil.copy("talks/b.wav", "moved/copy.wav")
    update = index(model, "moved", "talks/c.wav", out=INDEX)
    assert (update.added, len(update.reused), update.unchanged_count) == ([], 2, 1)
    assert update.removed == [str(archive / "talks/a.wav")]
    assert list_paths(search_ann(), True) == ["moved/caf\udce9.wav", "moved/copy.wav", "talks/b.wav"]


def test_index_follows_swapped_files(model, archive, monkeypatch):
    monkeypatch.setattr(indexing, "diarize_audio", None)
    for source, destination in ("a", "x"), ("c", "a"), ("x", "c"):
        os.rename(f"talks/{source}.wav", f"talks/{destination}.wav")
    index(model, "talks", out=INDEX)
    assert list_paths(search_ann(), True) == ["talks/b.wav", "talks/c.wav"]


def test_index_replaces_file_changed_under_same_size_and_time(model, archive):
    status = os.stat("talks/a.wav")
    write_dialogue(Path("talks/a.wav"), [13, 19], 50)
    os.utime("talks/a.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert index(model, "talks", out=INDEX).added == [str(archive / "talks/a.wav")]
    assert list_paths(search_ann(), True) == ["talks/b.wav"]
    assert read_table("SELECT count(*) FROM recordings") == [(3,)]


def test_index_erases_file_deleted_from_given_directory(model, archive):
    embeddings = set(read_table("SELECT embedding FROM speakers"))
    os.remove("talks/a.wav")
    assert index(model, "talks/b.wav", out=INDEX).removed == []
    assert index(model, "talks", out=INDEX).removed == [str(archive / "talks/a.wav")]
    assert list_paths(search_ann()) == ["talks/b.wav", "talks/c.wav"]
    erased = embeddings - set(read_table("SELECT embedding FROM speakers"))
    content = Path(INDEX).read_bytes()
    assert len(erased) == 2
    assert not any(embedding[-32:] in content for (embedding,) in erased)


def test_index_retains_offline_directory(model, archive):
    os.rename("talks", "offline")
    assert len(index(model, "talks", out=INDEX).skipped) == 1
    os.mkdir("talks")
    assert len(index(model, "talks", out=INDEX).skipped) == 1
    assert len(search_ann()) == 3


def test_index_retains_offline_subdirectory(model, archive):
    os.mkdir("talks/disk")
    os.rename("talks/a.wav", "talks/disk/a.wav")
    index(model, "talks", out=INDEX)
    os.rename("talks/disk", "offline")
    os.mkdir("talks/disk")
    assert index(model, "talks", out=INDEX).removed == []
    os.rmdir("talks/disk")
    assert index(model, "talks", out=INDEX).removed == [str(archive / "talks/disk/a.wav")]


def test_search_refuses_name_without_channel_measures(model, archive, files):
    speakers = Speakers(model, ":memory:")
    speakers.enrol("Ann", files("simulated012", "enrol"))
    recordings, *tables = speakers.store.read_enrollment_tables("Ann")
    del recordings["channel"]
    record = SpeakerRecord(speakers.store.read_speaker_model("Ann"), [recordings, *tables])
    speakers.store.update_speaker("Ann", lambda _: record)
    with pytest.raises(SpkidError, match="no measures of the channel"):
        search(INDEX, "Ann", speakers=speakers)
    assert search(INDEX, "Ann", speakers=speakers, threshold=0)


def test_index_command_continues_past_bad_files(spkid, model, dialogue_path):
    Path("bad.wav").write_text("not audio")
    soundfile.write("music.wav", synthesize_sound("chords", 0, 6), RATE)
    arguments = "index", model, "bad.wav", "absent.wav", "music.wav", "talk.wav", "--out", INDEX
    result = spkid(*arguments, "--json", status=2)
    update = json.loads(result.stdout)
    assert [Path(path).name for path in update["added"]] == ["music.wav", "talk.wav"]
    assert sorted(Path(item["audio"]).name for item in update["skipped"]) == ["absent.wav", "bad.wav"]
    assert "bad.wav" in result.stderr
    assert "0 added, 0 moved or copied, 0 removed, 2 unchanged" in spkid(*arguments, status=2).stdout
    assert Path(INDEX).stat().st_mode & 0o777 == 0o600


def test_index_resumes_after_kill_during_write(model, archive):
    os.remove(INDEX)
    script = (
        "import os, sys, spkid\n"
        "from spkid.diarization.search.index_file import IndexTables\n"
        "update_files = IndexTables.update_files\n"
        "def update_and_kill(tables, digests, *removed):\n"
        "    update_files(tables, digests, *removed)\n"
        "    if any(path.endswith('b.wav') for path in digests): os.kill(os.getpid(), 9)\n"
        "IndexTables.update_files = update_and_kill\n"
        "spkid.index(sys.argv[1], 'talks', out=sys.argv[2], jobs=1)"
    )
    assert subprocess.run([sys.executable, "-c", script, model, INDEX]).returncode == -signal.SIGKILL
    assert list_paths(search_ann()) == ["talks/a.wav"]
    update = index(model, "talks", out=INDEX)
    assert (len(update.added), update.unchanged_count) == (2, 1)


def test_index_and_search_refuse_other_model(exported, archive):
    other_model = exported("gmm-svm", "scorer=cosine", "norm.method=s") / "model.h5"
    content = Path(INDEX).read_bytes()
    with pytest.raises(SpkidError, match="another model"):
        index(other_model, "talks", out=INDEX)
    with pytest.raises(SpkidError, match="another model"):
        search(INDEX, "ann.wav", model=other_model)
    assert Path(INDEX).read_bytes() == content
    with pytest.raises(SpkidError, match="one embedding for each speaker"):
        index(exported("vq") / "model.h5", "talks", out="other.index")


def test_search_with_moved_model(model, archive):
    index(shutil.copy(model, "copy.h5"), "talks", out=INDEX)
    os.rename("copy.h5", "moved.h5")
    with pytest.raises(SpkidError, match="copy.h5, which no longer exists. Give it with --model"):
        search_ann()
    assert len(search_ann(model=Model("moved.h5"))) == 3


@pytest.mark.parametrize("name", ["team.db", "ann.wav"])
def test_index_refuses_other_file_unchanged(model, archive, name):
    content = Path(name).read_bytes()
    with pytest.raises(SpkidError, match="a search index"):
        index(model, "talks", out=name)
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "needs a newer spkid"),
        ("UPDATE header SET layout = '[]'", "is damaged"),
        ("UPDATE speakers SET embedding = zeroblob(length(embedding)) WHERE rowid = 3", "is damaged"),
        ("DELETE FROM speakers WHERE rowid = 3", "is damaged"),
        ("UPDATE recordings SET turns = '[]'", "is damaged"),
        ("DELETE FROM files", "is damaged"),
    ],
)
def test_search_refuses_newer_or_damaged_index(archive, statement, message):
    with closing(sqlite3.connect(INDEX, autocommit=True)) as connection:
        connection.execute(statement)
    with pytest.raises(SpkidError, match=message):
        search_ann()
