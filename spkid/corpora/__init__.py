"""Corpora: reading their layouts, assigning roles, and validation before any training."""

from spkid.corpora.corpus import Corpus
from spkid.corpora.load import load_corpus
from spkid.corpora.settings import DataSettings

__all__ = ["Corpus", "DataSettings", "load_corpus"]
