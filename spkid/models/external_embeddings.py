"""Embeddings that another program extracted, read from files."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from spkid.arrays import Arrays, Batch
from spkid.audio.directories import strip_audio_extension
from spkid.core.data import Data
from spkid.core.method import Vector
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.digests import compute_file_digest

CORPUS_PREFIX_PATTERN = re.compile(r"\A(background|adapt)\d+/")
"""What an experiment puts before the names of an added corpus."""


class ExternalSettings(Section, frozen=True):
    """An embedding for each utterance, extracted by another program."""

    path: Annotated[tuple[str, ...], doc("One or more files: Kaldi ark or scp, .npz, .npy or HDF5.")] = ()


class ExternalEmbeddingReader(Vector[ExternalSettings]):
    """Looks up each utterance's embedding by name in the files of `external.path`."""

    name = "external"
    is_cached = False
    Settings = ExternalSettings
    reads = ("name",)

    def get_cache_settings(self) -> dict[str, Any]:
        """Return the digests of the files, so that the cache key follows their content and not their path."""
        return {"files": self._file_digests}

    def check_input(self, data: Data) -> None:
        """Require a nonzero embedding for every utterance."""
        keys = {name: self._find_key(name) for name in data.column("name").tolist()}
        example_key = next(iter(self._embeddings))
        raise_if_errors(
            f"{self._file_names} has embeddings with keys like {example_key!r}, and has none for:",
            [name for name, key in keys.items() if key not in self._embeddings],
        )
        raise_if_errors(
            f"In {self._file_names}, these embeddings are zero, or too small for float32:",
            [name for name, key in keys.items() if not np.count_nonzero(self._embeddings[key])],
        )

    def check_roles(self, roles: Mapping[str, Data], has_trial_list: bool) -> None:
        """Refuse a key that two utterances match, and a test without audio that is also trained on.

        The corpus's own check for copies needs the audio. With a trial list, a test may also be enrolled.
        """
        names_by_role = {role: data.column("name").tolist() for role, data in roles.items()}
        name_by_key: dict[str, str] = {}
        collisions = []
        for name in dict.fromkeys(name for names in names_by_role.values() for name in names):
            first_name = name_by_key.setdefault(self._find_key(name), name)
            if first_name != name:
                collisions.append(f"{first_name} and {name}")
        raise_if_errors(
            f"These utterances match one key of {self._file_names}. Remove one, or give each its own key:",
            collisions,
        )
        tests = roles["test"]
        unchecked_names = tests.column("name")[tests.column("rate") == 0].tolist()
        test_by_content = {self._get_content(name): name for name in unchecked_names}
        test_by_content.pop(b"", None)
        training_roles = sorted(roles.keys() - ({"test", "enrol"} if has_trial_list else {"test"}))
        raise_if_errors(
            "These tests have the embedding of a training utterance, so the results would be false:",
            [
                f"{test} and {role} {name}"
                for role in training_roles
                for name in names_by_role[role]
                if (test := test_by_content.get(self._get_content(name)))
            ],
        )

    def apply(self, batch: Batch) -> Arrays:
        return {"raw": np.array([self._embeddings[self._find_key(name)] for name in batch["name"].tolist()])}

    @property
    def _file_names(self) -> str:
        return " or ".join(self.settings.path)

    @cached_property
    def _file_digests(self) -> list[int]:
        from spkid.formats.embeddings import list_embedding_input_files

        if not self.settings.path:
            raise SpkidError("vector is external, so external.path must name the file of embeddings.")
        files = (file for path in self.settings.path for file in list_embedding_input_files(path))
        return list(map(compute_file_digest, files))

    @cached_property
    def _embeddings(self) -> Arrays:
        from spkid.formats.embeddings import read_embedding_files

        self.get_cache_settings()  # Raises if a path is missing or unreadable.
        return read_embedding_files(self.settings.path)

    @cached_property
    def _key_by_stem(self) -> dict[str, str | None]:
        """Each key, by its text without an audio extension. None where several keys have that text."""
        key_by_stem: dict[str, str | None] = {}
        for key in self._embeddings:
            stem = strip_audio_extension(key)
            key_by_stem[stem] = None if stem in key_by_stem else key
        return key_by_stem

    def _find_key(self, name: str) -> str:
        """Return the key for the utterance `name`, or `name` if there is none.

        Failing an exact match, audio extensions are ignored, and then the prefix of an added corpus.
        """
        if name in self._embeddings:
            return name
        for candidate in name, CORPUS_PREFIX_PATTERN.sub("", name):
            if candidate in self._embeddings:
                return candidate
            if key := self._key_by_stem.get(strip_audio_extension(candidate)):
                return key
        return name

    def _get_content(self, name: str) -> bytes:
        """Return the bytes of the embedding of `name`, or none if `check_input` would refuse it."""
        embedding = self._embeddings.get(self._find_key(name))
        return b"" if embedding is None or not np.count_nonzero(embedding) else embedding.tobytes()
