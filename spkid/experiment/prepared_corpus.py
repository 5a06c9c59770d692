"""`corpus.h5`: a corpus whose files have all been validated, and its utterances by role."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NotRequired, TypedDict, cast

import numpy as np

from spkid.arrays import Array, Arrays, concatenate_batches, make_batch_slices, make_text_column, select_rows
from spkid.audio.clips import make_clips, read_clip
from spkid.audio.quality import QUALITY_SAMPLE_RATE, compute_quality_measures
from spkid.core.data import Data
from spkid.corpora import Corpus
from spkid.corpora.check import format_corpus_summary, probe_utterances, validate_corpus
from spkid.corpora.field_values import UNLABELED_SPEAKER
from spkid.corpora.settings import DataSettings
from spkid.engine.node import BuildContext, Node, NodeOrigin
from spkid.formats.archive import Archive, ArchiveWriter
from spkid.formats.digests import compute_column_key, compute_value_digest
from spkid.formats.trials.pairs import Trials

CORPUS_VERSION = 4
"""Part of the cache key of `corpus.h5`."""
ARCHIVE_ROLES = {"background": ("background",), "enrol": ("enrol",), "test": ("test", "unknown")}
"""For each role that every corpus has archives for, the values of its `role` column that it covers."""
OPTIONAL_ARCHIVE_ROLES = {"adapt": ("adapt",)}
"""The roles that `corpus.h5` lists only if they have utterances."""
LABEL_COLUMNS = ("speaker", "model", "session", "sex")
CONTENT_COLUMNS = ("utterance", "text", "digest", "name")
"""What identifies an utterance in a cache key. Without the path, a moved corpus keeps its archives."""
MAX_BANDWIDTH_CLIPS = 15
MAX_BANDWIDTH_CLIP_SECONDS = 10
FILES_PER_BLOCK = 256


class CorpusMetadata(TypedDict):
    """The fields that `corpus.h5` adds to its origin. Their names are part of the file format."""

    summary: str
    warnings: list[str]
    left_out: list[str]
    """One message per utterance that was skipped."""
    roles: dict[str, str]
    """The key of each role's utterances."""
    band: float
    """The bandwidth of the enrollment audio, in Hz."""
    trials: bool
    """Whether there is a trial list."""
    lists: NotRequired[list[str]]
    """The names of the trial lists, if there are several."""


class CorpusOrigin(NodeOrigin, CorpusMetadata):
    """The origin of `corpus.h5`."""


@dataclass(frozen=True)
class UtteranceSet:
    """Utterances from the corpus role `source`, with a cache `key` that depends on those rows alone."""

    data: Data
    key: str
    source: str

    def _derive_key(self, *columns: Array) -> str:
        return compute_column_key([np.array(self.key), *columns])

    def select(self, rows: Array) -> UtteranceSet:
        """Return the utterances with these row indices."""
        return UtteranceSet(self.data.select(rows), self._derive_key(rows), self.source)

    def with_columns(self, columns: Arrays) -> UtteranceSet:
        """Return the utterances with these columns added or replaced."""
        return UtteranceSet(self.data.with_columns(columns), self._derive_key(*columns.values()), self.source)

    def with_copies(self, augmented_data: Data) -> UtteranceSet:
        """Return the set for `augmented_data`, which has these utterances and any augmented copies."""
        if augmented_data.count == self.data.count:
            return self
        return UtteranceSet(augmented_data, self._derive_key(augmented_data.column("sound")), self.source)


@dataclass(frozen=True)
class PreparedCorpus:
    """A reader of `corpus.h5`."""

    archive: Archive

    @property
    def origin(self) -> CorpusOrigin:
        """The archive's provenance and metadata."""
        return cast(CorpusOrigin, self.archive.origin)

    @property
    def bandwidth_hz(self) -> float:
        """The median bandwidth of the enrollment audio."""
        return self.origin["band"]

    @cached_property
    def trials(self) -> Trials | None:
        """The trial list, or None if every test is scored against every model."""
        if not self.origin["trials"]:
            return None
        columns = Archive(self.archive.path, "trials")
        return Trials(**{field.name: columns[field.name] for field in dataclasses.fields(Trials)})

    @cached_property
    def trial_list_indices(self) -> dict[str, Array]:
        """If there are several trial lists: each one's indices in `trials`, by name."""
        columns = Archive(self.archive.path, "lists")
        return {name: columns[str(index)] for index, name in enumerate(self.origin.get("lists", []))}

    def get_role(self, role: str, labelled: bool = False) -> UtteranceSet:
        """Return the utterances of `role`. Those of `test` and `adapt` have no labels unless `labelled`.

        Two columns are added: `corpus_row`, the index in the corpus, and `sound`, the waveform's ID.
        """
        hidden_columns = (*LABEL_COLUMNS, "role") if role in ("test", "adapt") and not labelled else ()
        names = [name for name in self.archive if name not in hidden_columns]
        table = Data(self.archive.count_rows("utterance"), {}).with_stored_columns(names, self.archive)
        rows = Archive(self.archive.path, "roles")[role]
        data = table.select(rows).with_columns({"corpus_row": rows, "sound": self._sound_ids[rows]})
        return UtteranceSet(data, self.origin["roles"][role], role)

    def get_adaptation_set(self) -> UtteranceSet | None:
        """Return the `adapt` utterances, if there are any. All have the speaker `UNLABELED_SPEAKER`."""
        if "adapt" not in self.origin["roles"]:
            return None
        utterances = self.get_role("adapt")
        speakers = make_text_column([UNLABELED_SPEAKER]).repeat(utterances.data.count)
        return utterances.with_columns({"speaker": speakers})

    @cached_property
    def _sound_ids(self) -> Array:
        """Equal for all rows of one utterance. With a trial list, an utterance can have several rows."""
        names = self.archive["name"].tolist()
        digests = self.archive["digest"].tolist()
        return np.fromiter(map(compute_value_digest, names, digests), np.int64, len(names))


def make_corpus_node(corpus: Corpus, settings: DataSettings) -> Node:
    """Return the node that validates `corpus` and writes `corpus.h5`."""
    trial_columns = vars(corpus.trials) if corpus.trials else {}
    list_keys = [
        [name, compute_column_key(vars(trials).values())] for name, trials in corpus.trial_lists.items()
    ]
    return Node(
        kind="corpus",
        stage="prepare-data",
        requirements={},
        build_parameters={
            "version": CORPUS_VERSION,
            "columns": list(corpus.columns),
            "utterances": compute_column_key([*corpus.columns.values(), *trial_columns.values()]),
            "notes": corpus.notes,
            "skip_bad": settings.skip_bad,
            "find_altered_copies": settings.find_altered_copies,
            **({"lists": list_keys} if list_keys else {}),
        },
        task=partial(_build_corpus_archive, corpus, settings),
        runs_in_processes=True,
    )


def _estimate_bandwidth_hz(columns: Arrays) -> float:
    """Return the median bandwidth of a sample of the enrollment audio, whatever its files' sample rates."""
    rows = np.flatnonzero((columns["role"] == "enrol") & (columns["rate"] > 0))
    if not len(rows):
        return QUALITY_SAMPLE_RATE / 2
    sample = select_rows(columns, rows[:: len(rows) // MAX_BANDWIDTH_CLIPS + 1])
    bandwidths = []
    for clip, seconds in zip(make_clips(sample), sample["seconds"]):
        excerpt = clip._replace(end=clip.start + min(seconds, MAX_BANDWIDTH_CLIP_SECONDS))
        bandwidths.append(compute_quality_measures(read_clip(excerpt, QUALITY_SAMPLE_RATE)).bandwidth_hz)
    return float(np.median(bandwidths))


def _write_trial_lists(archive: ArchiveWriter, trials: Trials, trial_lists: dict[str, Trials]) -> None:
    """Write the indices in `trials` of each list's trials, except those that `skip_bad` removed."""
    from spkid.formats.trials.scores import find_trial_indices

    archive.origin["lists"] = list(trial_lists)
    for index, listed_trials in enumerate(trial_lists.values()):
        indices = find_trial_indices(trials, listed_trials)
        archive.write_arrays({str(index): indices[indices >= 0]}, "lists")


def _probe_rows(columns: Arrays, settings: DataSettings, context: BuildContext) -> Arrays:
    """Return `probe_utterances` of all rows. Audio that a trial list puts in several rows is read once."""
    sources = zip(make_clips(columns), columns["feats"].tolist(), columns["name"].tolist())
    row_by_source: dict[object, int] = {}
    first_rows = np.array([row_by_source.setdefault(source, row) for row, source in enumerate(sources)], int)
    is_first = first_rows == np.arange(len(first_rows))
    columns = columns | {name: np.where(is_first, columns[name], "") for name in ("path", "feats")}
    blocks = [select_rows(columns, rows) for rows in make_batch_slices(len(first_rows), FILES_PER_BLOCK)]
    # With `skip_bad`, the files to skip must be known now, so every file is decoded in full.
    probes = context.map_blocks(partial(probe_utterances, decode=settings.skip_bad), blocks)
    return select_rows(concatenate_batches(list(probes)), first_rows)


def _build_corpus_archive(corpus: Corpus, settings: DataSettings, context: BuildContext) -> None:
    trial_lists = corpus.trial_lists
    corpus = validate_corpus(
        corpus, _probe_rows(corpus.columns, settings, context), settings, context.map_blocks
    )
    context.archive.write_arrays(corpus.columns)
    if corpus.trials:
        context.archive.write_arrays(vars(corpus.trials), "trials")
        if trial_lists:
            _write_trial_lists(context.archive, corpus.trials, trial_lists)
    role_keys = {}
    for role, role_values in (ARCHIVE_ROLES | OPTIONAL_ARCHIVE_ROLES).items():
        has_role = np.logical_or.reduce([corpus.columns["role"] == value for value in role_values])
        rows = np.flatnonzero(has_role)
        if role in OPTIONAL_ARCHIVE_ROLES and not len(rows):
            continue
        context.archive.write_arrays({role: rows}, "roles")
        # No label of these roles may affect a score, so none is in the key of their archives.
        key_columns = CONTENT_COLUMNS if role in ("test", "adapt") else CONTENT_COLUMNS + LABEL_COLUMNS
        role_keys[role] = compute_column_key(corpus.columns[name][rows] for name in key_columns)
    metadata = CorpusMetadata(
        summary=format_corpus_summary(corpus),
        warnings=corpus.warnings,
        left_out=corpus.left_out,
        roles=role_keys,
        band=_estimate_bandwidth_hz(corpus.columns),
        trials=corpus.trials is not None,
    )
    context.archive.origin.update(metadata)
