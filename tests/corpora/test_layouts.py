"""Directory layouts, and the split into roles."""

import shutil
from collections import Counter

import pytest

from spkid.errors import SpkidError
from tests import layouts
from tests.layouts import generate_noise, write_audio


def count_roles(corpus):
    return Counter(corpus.columns["role"].tolist())


def test_speaker_directories_ignore_clutter_and_common_root(tmp_path, load_and_validate, get_rows):
    root = layouts.write_speaker_directories(tmp_path / "unpacked")
    for name in ".DS_Store", "s0/._0.wav", "s0/0.txt", "__MACOSX/s0/0.wav":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("clutter")
    (root / "s1/loop").symlink_to(root)
    write_audio(root / "s0/0.flac", generate_noise(0, 0))
    corpus = load_and_validate(tmp_path)
    assert Counter(get_rows(corpus, "speaker", "role")) == {
        (f"s{n}", r): 2 for n in range(3) for r in ("enrol", "test")
    }
    assert "s0/0.flac" in corpus.warnings[0] and "no recording sessions" in corpus.warnings[1]


def test_split_seeded_and_across_sessions(tmp_path, load_corpus_at, get_rows):
    layouts.write_speaker_directories(tmp_path, takes=8, sessions=4)
    corpus = load_corpus_at(tmp_path)
    enrolled, tested = (set(get_rows(corpus, "speaker", "session", role=role)) for role in ("enrol", "test"))
    assert len(enrolled) == len(tested) == 6 and not enrolled & tested
    assert [warning.split(",")[0] for warning in corpus.warnings] == ["There is no background"]
    assert (
        get_rows(corpus, "utterance")
        == get_rows(load_corpus_at(tmp_path), "utterance")
        != get_rows(load_corpus_at(tmp_path, 1), "utterance")
    )
    assert count_roles(load_corpus_at(tmp_path, enrol_share=0.75)) == {"enrol": 18, "test": 6}


def test_split_background_only_in_large_corpus(write_manifest, load_corpus_at, get_rows):
    def load_split(speakers, order=1):
        lines = [f"u{n},s0/0.wav,s{n // 3}" for n in range(3 * speakers)]
        return load_corpus_at(write_manifest(*lines[::order], header="utterance,path,speaker"))

    assert count_roles(load_split(40)) == {"enrol": 80, "test": 40}
    assert count_roles(load_split(100)) == {"background": 150, "enrol": 100, "test": 50}
    assert get_rows(load_split(100), "utterance", "role") == get_rows(
        load_split(100, -1), "utterance", "role"
    )


def test_role_directories(tmp_path, load_corpus_at, get_rows):
    layouts.write_speaker_directories(tmp_path / "Train", takes=1)
    layouts.write_speaker_directories(tmp_path / "test", takes=1, speakers=2)
    assert get_rows(load_corpus_at(tmp_path), "speaker", role="enrol") == [("s0",), ("s1",)]


def test_pattern_layout(tmp_path, load_corpus_at, get_rows):
    for number, name in enumerate(f"{d}_{s}_{t}" for d in range(4) for s in ("al", "bo") for t in (1, 2)):
        write_audio(tmp_path / f"{name}.wav", generate_noise(number, 0))
    write_audio(tmp_path / "jingle.wav", generate_noise(99, 0))
    corpus = load_corpus_at(tmp_path, pattern="{text}_{speaker}_{take}.wav")
    expected = {(speaker, str(digit)) for digit in range(4) for speaker in ("al", "bo")}
    for role in "enrol", "test":
        assert set(get_rows(corpus, "speaker", "text", role=role)) == expected
    assert set(corpus.columns["extra.take"]) == {"1", "2"} and "jingle.wav" in corpus.warnings[0]
    with pytest.raises(SpkidError, match="set data.pattern"):
        load_corpus_at(tmp_path)
    with pytest.raises(SpkidError, match="needs {speaker}"):
        load_corpus_at(tmp_path, pattern="{text}_{who}")


def test_librispeech_layout(tmp_path, load_and_validate, get_rows):
    corpus = load_and_validate(layouts.write_librispeech(tmp_path))
    assert count_roles(corpus) == {"background": 8, "enrol": 6, "test": 6} and not corpus.warnings
    first = get_rows(corpus, "utterance", "speaker", "session", "sex", "text")[0]
    assert first == ("100-5000-0000", "100", "5000", "f", "SENTENCE NUMBER 0")
    assert count_roles(load_and_validate(tmp_path / "train-clean-100")) == {"enrol": 4, "test": 4}


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_timit_layout(tmp_path, load_and_validate, get_rows, case):
    layouts.write_timit(tmp_path, case=case)
    original = tmp_path / case("train/dr1/faba0/sa1.wav")
    shutil.copy(original, f"{original}.wav")
    corpus = load_and_validate(tmp_path)
    assert count_roles(corpus) == {"background": 8, "enrol": 6, "test": 6}
    first = get_rows(corpus, "utterance", "sex", "text", "extra.dialect")[0]
    assert first == ("faba0_sa1", "f", "Sentence sa1.", "dr1")
    assert "6 of 6 target trials" in corpus.warnings[-1]


def test_voxceleb_layout(tmp_path, load_and_validate, get_rows):
    corpus_root = layouts.write_voxceleb1(tmp_path / "one")
    background_root = layouts.write_voxceleb2(tmp_path / "two")
    corpus = load_and_validate(corpus_root, background=(str(background_root),))
    assert count_roles(corpus) == {"background": 16, "enrol": 11, "test": 11}
    trials = corpus.trials
    actual_trials = zip(
        trials.target.astype(int), trials.models[trials.model_index], trials.tests[trials.test_index]
    )
    expected_lines = (corpus_root / "veri_test2.txt").read_text().splitlines()
    assert sorted(" ".join(map(str, trial)) for trial in actual_trials) == sorted(expected_lines)
    for role, name in ("enrol", "model"), ("test", "utterance"):
        assert all(
            path == f"{corpus_root}/wav/{name}" for name, path in get_rows(corpus, name, "path", role=role)
        )
    assert get_rows(corpus, "speaker", "sex")[0] == ("background1/id00100", "f")


def test_background_corpus_speakers_stay_distinct(tmp_path, load_corpus_at):
    corpus_root, background_root = (layouts.write_speaker_directories(tmp_path / name) for name in "ab")
    corpus = load_corpus_at(corpus_root, background=(str(background_root),))
    assert len(set(corpus.columns["speaker"])) == 6 and "names of evaluated speakers" in corpus.warnings[-1]


def test_real_librispeech_matches_manifest(real_data, load_corpus_at, get_rows):
    directory_corpus = load_corpus_at(real_data / "LibriSpeech")
    manifest_corpus = load_corpus_at(real_data / "libri.csv")
    columns = "utterance", "path", "speaker", "session", "sex"
    assert set(get_rows(manifest_corpus, *columns)) <= set(get_rows(directory_corpus, *columns))
