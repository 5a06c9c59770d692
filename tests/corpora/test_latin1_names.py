"""Corpora whose file names are not UTF-8."""

import os
import shutil

import numpy as np
import pytest

from spkid.formats.kaldi.ark import write_ark
from tests.layouts import write_speaker_directories
from tests.runs import SMALL_UBM_OPTIONS, read_scores

LATIN1_NAME = os.fsdecode(b"Zo\xe9")
ESCAPED_NAME = r"Zo\udce9"


@pytest.fixture
def corpus_root(tmp_path):
    """Speaker directories, of which one speaker and one file have a Latin-1 name."""
    root = write_speaker_directories(tmp_path / "audio")
    (root / "s0/0.wav").rename(root / f"s0/{LATIN1_NAME}.wav")
    (root / "s0").rename(root / LATIN1_NAME)
    return root


def test_load_corpus_escapes_directory_labels(corpus_root, load_corpus_at, get_rows):
    name = f"{ESCAPED_NAME}/{ESCAPED_NAME}"
    rows = get_rows(load_corpus_at(corpus_root), "utterance", "speaker", "path")
    assert (name, ESCAPED_NAME, f"{corpus_root}/{name}.wav") in rows


def test_trial_list_resolves_escaped_paths(corpus_root, load_corpus_at, get_rows):
    path = f"{ESCAPED_NAME}/{ESCAPED_NAME}.wav"
    lines = ["utterance,path,speaker", f"a,{path},ann", f"b,{ESCAPED_NAME}/1.wav,ann", "c,s1/0.wav,bob"]
    (corpus_root / "corpus.csv").write_text("\n".join([*lines, "d,s2/0.wav,cat"]))
    (corpus_root / "trials").write_text(f"1 b {path}\n0 c {path}\n")
    corpus = load_corpus_at(corpus_root, trials=str(corpus_root / "trials"))
    assert get_rows(corpus, "name", "path", role="test") == [("a", f"{corpus_root}/{path}")]


def test_validate_corpus_reads_features_in_latin1_directory(tmp_path, load_and_validate):
    write_ark(tmp_path / "feats", [("a", np.ones((100, 13)))])
    directory = tmp_path / LATIN1_NAME
    directory.mkdir()
    (tmp_path / "feats.ark").rename(directory / "feats.ark")
    (directory / "feats.scp").write_text("a ./feats.ark:2\n")
    (directory / "utt2spk").write_text("a ann\n")
    corpus = load_and_validate(directory)
    assert corpus.columns["seconds"].tolist() == [1]
    assert ESCAPED_NAME in corpus.notes[0]


def test_run_scores_latin1_files_like_utf8_files(spkid, corpus, tmp_path):
    root = shutil.copytree(corpus.parent, tmp_path / "audio")
    manifest = root / corpus.name
    for path in list(root.rglob("*.wav")):
        path.rename(path.with_stem(path.stem + LATIN1_NAME))
    manifest.write_text(manifest.read_text().replace(".wav", f"{ESCAPED_NAME}.wav"))
    for name, path in {"utf8": corpus, "latin1": manifest}.items():
        spkid("run", "gmm-svm", "--corpus", path, "--exp", tmp_path / name, *SMALL_UBM_OPTIONS)
    expected_scores = list(read_scores(tmp_path / "utf8").values())
    assert list(read_scores(tmp_path / "latin1").values()) == pytest.approx(expected_scores, abs=1e-4)

    spkid("export-kaldi", "--exp", tmp_path / "latin1", tmp_path / "kaldi")
    lines = next((tmp_path / "kaldi").rglob("wav.scp")).read_bytes().splitlines()
    assert all(os.path.isfile(line.split()[-1]) for line in lines)
