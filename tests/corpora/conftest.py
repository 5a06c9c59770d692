"""Fixtures that write, load and inspect small corpora."""

import pytest

from spkid.corpora import DataSettings, load_corpus
from spkid.corpora.check import probe_utterances, validate_corpus
from tests.layouts import write_speaker_directories


@pytest.fixture
def load_corpus_at():
    """A function that loads the corpus at a path, with keyword arguments as its `data` settings."""
    return lambda path, seed=0, **settings: load_corpus(DataSettings(corpus=str(path), **settings), seed)


@pytest.fixture
def load_and_validate(load_corpus_at):
    """Like `load_corpus_at`, and it also validates the audio."""

    def load_validated_corpus(path, **settings):
        corpus = load_corpus_at(path, **settings)
        return validate_corpus(corpus, probe_utterances(corpus.columns), DataSettings(**settings), map)

    return load_validated_corpus


@pytest.fixture
def write_manifest(tmp_path):
    """A function that writes a manifest beside the audio files s0/0.wav to s2/3.wav, and returns its path."""
    write_speaker_directories(tmp_path)

    def write_lines(*lines, header="path,speaker,role", encoding="utf-8"):
        path = tmp_path / "list.csv"
        path.write_bytes("\n".join([header, *lines]).encode(encoding))
        return path

    return write_lines


@pytest.fixture
def get_rows():
    """A function that returns the named columns of a corpus as a list of tuples, for one role or all."""

    def get_column_values(corpus, *names, role=None):
        selection = corpus.columns["role"] == role if role else slice(None)
        return list(zip(*(corpus.columns[name][selection].tolist() for name in names)))

    return get_column_values
