"""Detection of test audio that is also in the background, adaptation or enrollment data."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, product

import numpy as np

from spkid.arrays import Array, Batch, select_rows
from spkid.audio.clips import MIN_CLIP_SECONDS, Clip, make_clips, read_blocks
from spkid.corpora.corpus import Corpus
from spkid.corpora.near_duplicates import BlockMapper, RowPair, find_near_duplicates
from spkid.formats.digests import compute_waveform_digest
from spkid.formats.kaldi.ark import read_matrix
from spkid.formats.names import unescape_bytes
from spkid.formats.trials.pairs import Trials

_Source = tuple[Clip, str, int]
"""A row's audio, its entry in a feats.scp, and its sample rate."""


def describe_leaks(corpus: Corpus, map_blocks: BlockMapper | None) -> list[str]:
    """Return a message for each test whose audio is also trained on, or enrolled in one of its trials.

    Exact copies and overlapping segments are always detected. Near-duplicates are if `map_blocks` is given.
    """
    columns = corpus.columns
    is_test = (columns["role"] == "test") | (columns["role"] == "unknown")
    pairs = find_near_duplicates(columns, is_test, map_blocks) if map_blocks else []
    pairs += _find_exact_copies(columns, is_test, has_trial_list=corpus.trials is not None)
    pairs += _find_overlapping_segments(columns, is_test)
    if corpus.trials is not None:
        pairs = _filter_by_trials(pairs, columns, corpus.trials)

    def describe_row(row: int) -> str:
        (clip,) = make_clips(select_rows(columns, slice(row, row + 1)))
        source = clip if clip.path else columns["feats"][row] or "no audio"
        return f"{columns['role'][row]} {columns['utterance'][row]} ({source})"

    training_row_by_test = dict(pairs)
    return [
        f"{describe_row(test_row)} and {describe_row(training_row)}"
        for test_row, training_row in sorted(training_row_by_test.items())
    ]


def _find_exact_copies(columns: Batch, is_test: Array, has_trial_list: bool) -> Iterator[RowPair]:
    prefixes = columns["opening"]
    shared_prefixes = np.intersect1d(prefixes[is_test], prefixes[~is_test])
    candidate_rows = np.flatnonzero(np.isin(prefixes, shared_prefixes))
    candidates = {name: columns[name][candidate_rows] for name in (*Clip._fields, "feats", "rate")}
    sources = zip(make_clips(candidates), candidates["feats"].tolist(), candidates["rate"].tolist())
    sources_by_prefix: dict[int, dict[int, _Source]] = defaultdict(dict)
    for prefix, row, source in zip(prefixes[candidate_rows].tolist(), candidate_rows.tolist(), sources):
        sources_by_prefix[prefix][row] = source
    is_test_row = is_test.tolist()
    is_enrollment_row = (columns["role"] == "enrol").tolist()
    for source_by_row in sources_by_prefix.values():
        for rows in _group_by_content(source_by_row):
            test_rows = [row for row in rows if is_test_row[row]]
            training_rows = [row for row in rows if not is_test_row[row]]
            # One example suffices, unless a trial list decides which enrollments count. Rows are sorted by
            # role, so any adapt or background row is first.
            if training_rows and not (has_trial_list and is_enrollment_row[training_rows[0]]):
                training_rows = training_rows[:1]
            yield from product(test_rows, training_rows)


def _group_by_content(source_by_row: dict[int, _Source]) -> list[list[int]]:
    """Group rows with one prefix digest by all their samples: different files may start with one jingle."""
    sources = set(source_by_row.values())
    if len(sources) == 1:
        return [list(source_by_row)]
    digests = {}
    for source in sources:
        clip, features_entry, sample_rate = source
        blocks = read_blocks(clip, sample_rate) if clip.path else [read_matrix(features_entry)]
        # Rounding to 16 bits makes copies at any bit depth equal, and adding 0 turns -0.0 into 0.0.
        digests[source] = compute_waveform_digest(np.rint(block * 2.0**15) + 0 for block in blocks)
    rows_by_digest = defaultdict(list)
    for row, source in source_by_row.items():
        rows_by_digest[digests[source]].append(row)
    return list(rows_by_digest.values())


def _find_overlapping_segments(columns: Batch, is_test: Array) -> Iterator[RowPair]:
    """Sweep the rows by start time for segments of one file that overlap on a channel, or in a downmix."""
    starts = columns["start"]
    channels = columns["channel"]
    if not (starts.any() or (columns["end"] >= 0).any() or (channels >= 0).any()):
        return
    ends = (starts + columns["seconds"] - MIN_CLIP_SECONDS).tolist()
    paths = columns["path"].tolist()
    real_paths = {path: os.path.realpath(unescape_bytes(path)) for path in set(paths) if path}
    active_rows: dict[tuple[str, bool], list[int]] = defaultdict(list)  # By file and `is_test`.
    for row in np.argsort(starts, kind="stable").tolist():
        if not paths[row]:
            continue
        file = real_paths[paths[row]]
        is_test_row = bool(is_test[row])
        opposite_rows = active_rows[file, not is_test_row]
        opposite_rows[:] = [other for other in opposite_rows if ends[other] > starts[row]]
        for other in opposite_rows:
            if channels[row] == channels[other] or min(channels[row], channels[other]) < 0:
                yield (row, other) if is_test_row else (other, row)
        active_rows[file, is_test_row].append(row)


def _filter_by_trials(pairs: list[RowPair], columns: Batch, trials: Trials) -> list[RowPair]:
    """Keep the pairs with a background or adapt row, and those whose test and enrollment are in one trial."""
    model_indices = {name: index for index, name in enumerate(trials.models.tolist())}
    test_indices = {name: index for index, name in enumerate(trials.tests.tolist())}
    roles, models, utterances = (columns[name].tolist() for name in ("role", "model", "utterance"))
    background_pairs = [pair for pair in pairs if roles[pair[1]] != "enrol"]
    enrollment_pairs = [pair for pair in pairs if roles[pair[1]] == "enrol"]
    pair_keys = [
        model_indices[models[enrollment_row]] * len(test_indices) + test_indices[utterances[test_row]]
        for test_row, enrollment_row in enrollment_pairs
    ]
    return background_pairs + list(compress(enrollment_pairs, np.isin(pair_keys, trials.compute_pair_keys())))
