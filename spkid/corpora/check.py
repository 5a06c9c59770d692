"""Validation of a corpus's audio before any expensive stage."""

from dataclasses import replace

import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_text_column, select_rows
from spkid.audio.clips import Clip, make_clips, read_blocks
from spkid.audio.probe import AudioInfo, probe_clip
from spkid.corpora.corpus import ROLES, Corpus
from spkid.corpora.leaks import describe_leaks
from spkid.corpora.near_duplicates import BlockMapper
from spkid.corpora.settings import DataSettings
from spkid.errors import SpkidError, format_error_list, raise_if_errors
from spkid.formats.digests import compute_prefix_digest, compute_value_digest
from spkid.formats.kaldi.ark import read_matrix
from spkid.formats.names import escape_bytes

KALDI_FRAME_SHIFT_SECONDS = 0.01
PROBED_COLUMNS = ("seconds", "rate", "opening")


def probe_utterances(batch: Batch, decode: bool = False) -> Arrays:
    """Probe the audio, or else the Kaldi features, of each row of `batch`.

    Returns the columns `seconds`, `rate` (0 without audio), `opening` (the prefix digest) and `problem` (an
    error message, or empty). A row with neither is identified by its name, and lasts 0 s if it has no `end`.
    With `decode`, each file is read to its end, which detects damage anywhere.
    """
    infos = []
    problems = []
    for clip, features_entry, name in zip(make_clips(batch), batch["feats"].tolist(), batch["name"].tolist()):
        try:
            if clip.path:
                infos.append(_probe_audio(clip, decode))
            elif features_entry:
                infos.append(_probe_features(features_entry))
            else:
                infos.append(AudioInfo(max(clip.end - clip.start, 0), 0, compute_value_digest(name)))
            problems.append("")
        except SpkidError as error:
            infos.append(AudioInfo(0, 0, 0))
            problems.append(escape_bytes(str(error)))
    return {
        "seconds": np.array([info.seconds for info in infos], float),
        "rate": np.array([info.rate for info in infos], np.int64),
        "opening": np.array([info.prefix_digest for info in infos], np.int64),
        "problem": make_text_column(problems),
    }


def validate_corpus(
    corpus: Corpus, probes: Arrays, settings: DataSettings, map_blocks: BlockMapper
) -> Corpus:
    """Return `corpus` with the `PROBED_COLUMNS` of `probes`, which come from `probe_utterances`.

    Raises `SpkidError` if test audio is also in the training or enrollment data, or if any audio is unusable.
    With `settings.skip_bad`, unusable rows are removed instead. `map_blocks` runs the near-duplicate search.
    """
    corpus = replace(corpus, columns=corpus.columns | {name: probes[name] for name in PROBED_COLUMNS})
    is_unusable = probes["problem"] != ""
    if is_unusable.all() or not settings.skip_bad:
        advice = (
            "" if is_unusable.all() else " Repair or remove it, or give --skip-bad to continue without it."
        )
        distinct_problems = list(dict.fromkeys(probes["problem"][is_unusable].tolist()))
        raise_if_errors(f"Some audio cannot be used.{advice}", distinct_problems)
    if is_unusable.any():
        corpus = _remove_unusable_rows(corpus, probes["problem"])
    raise_if_errors(
        "The same audio is on both sides of a test, so the results would be false. Remove one of each pair:",
        describe_leaks(corpus, map_blocks if settings.find_altered_copies else None),
    )
    return corpus


def format_corpus_summary(corpus: Corpus) -> str:
    """Format a table of each role's size, then the notes and the warnings of a validated `corpus`."""
    columns = corpus.columns
    lines = [f"{'role':<10}  {'speakers':>8}  {'utterances':>10}  {'minutes':>9}  rates (Hz)"]
    for role in ROLES:
        has_role = columns["role"] == role
        if has_role.any():
            speaker_count = len(set(columns["speaker"][has_role].tolist()))
            minutes = columns["seconds"][has_role].sum() / 60
            no_rate = "features" if (columns["feats"][has_role] != "").any() else "no audio"
            rates = ", ".join(str(rate or no_rate) for rate in np.unique(columns["rate"][has_role]))
            lines.append(f"{role:<10}  {speaker_count:>8,}  {has_role.sum():>10,}  {minutes:>9,.1f}  {rates}")
    return "\n".join([*lines, *corpus.notes, *(f"Warning: {warning}" for warning in corpus.warnings)])


def _probe_audio(clip: Clip, decode: bool) -> AudioInfo:
    info = probe_clip(clip, require_single_voice=True)
    if decode:
        for _ in read_blocks(clip, info.rate):
            pass
    return info


def _probe_features(entry: str) -> AudioInfo:
    features = read_matrix(entry)
    return AudioInfo(len(features) * KALDI_FRAME_SHIFT_SECONDS, 0, compute_prefix_digest(features.tobytes()))


def _is_in(names: Array, candidates: Array) -> Array:
    """Return `np.isin` of two text columns, by hashing."""
    return np.fromiter(map(set(candidates.tolist()).__contains__, names.tolist()), bool, len(names))


def _remove_unusable_rows(corpus: Corpus, problems: Array) -> Corpus:
    """Remove the rows that have `problems`, and the trials and the other rows that depend on them."""
    columns = corpus.columns
    models = columns["model"]
    utterances = columns["utterance"]
    is_enrollment = (problems == "") & (columns["role"] == "enrol")
    is_test = (problems == "") & (columns["role"] == "test")
    reasons = problems.copy()
    trials = corpus.trials
    removed_trials = ""
    if trials is None:
        reasons[is_test & ~_is_in(models, models[is_enrollment])] = "its speaker has no usable enrolment"
    else:
        trial_mask = _is_in(trials.models, models[is_enrollment])[trials.model_index]
        trial_mask &= _is_in(trials.tests, utterances[is_test])[trials.test_index]
        removed_trials = f" and {(~trial_mask).sum():,} trials"
        trials = trials.select(trial_mask)[0]
        is_unused_enrollment = is_enrollment & ~_is_in(models, trials.models)
        is_unused_test = is_test & ~_is_in(utterances, trials.tests)
        reasons[is_unused_enrollment | is_unused_test] = "none of its trials is left"

    is_removed = reasons != ""
    removed_rows = zip(*(column[is_removed].tolist() for column in (columns["role"], utterances, reasons)))
    left_out = [f"{role} {utterance}: {reason}" for role, utterance, reason in removed_rows]
    warning = format_error_list(
        f"The metrics exclude {len(left_out):,} utterances{removed_trials}:", left_out
    )
    return Corpus(
        select_rows(columns, ~is_removed), trials, corpus.notes, [*corpus.warnings, warning], left_out
    )
