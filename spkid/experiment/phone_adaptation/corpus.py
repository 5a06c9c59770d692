"""Selection and transcription of the utterances for phone adaptation."""

import logging

import numpy as np

from spkid.arrays import group_rows
from spkid.core.settings import Config, GeneralSettings
from spkid.errors import SpkidError, format_error_list, raise_if_errors
from spkid.experiment.prepared_corpus import ARCHIVE_ROLES, PreparedCorpus, UtteranceSet
from spkid.formats.digests import compute_column_key
from spkid.models.phones.adaptation import PhoneAdaptationSettings
from spkid.models.phones.recognizer import PhoneSettings
from spkid.models.phones.transcripts import find_label_files, read_timit_transcripts, transcribe_texts

log = logging.getLogger(__name__)

MAX_UTTERANCE_SECONDS = 120
"""The memory of a forced alignment grows with the square of the utterance's duration."""
MIN_ENROLLMENT_SECONDS = 60
"""The enrollment speech to sample for each speaker, unless the plot needs more."""


def resolve_label_source(config: Config, corpus: PreparedCorpus) -> Config:
    """Return `config` with `phones.labels=auto` replaced by timit or cmudict."""
    if config[PhoneSettings].labels != "auto":
        return config
    has_label_files = any(find_label_files(corpus.get_role("background").data.read()))
    return config.with_values(PhoneSettings, labels="timit" if has_label_files else "cmudict")


def select_utterances(config: Config, corpus: PreparedCorpus) -> dict[str, UtteranceSet]:
    """Return each role's transcribed utterances, with the column `phones`.

    The enrollment and the tests are sampled from the speakers who have both and are not in the background.
    """
    label_source = config[PhoneSettings].labels
    settings = config[PhoneAdaptationSettings]
    seed = config[GeneralSettings].seed
    roles = {
        role: _add_transcripts(corpus.get_role(role, labelled=True), label_source, role)
        for role in ARCHIVE_ROLES
    }
    background_speakers = _get_speakers(roles["background"])
    target_speakers = (_get_speakers(roles["enrol"]) & _get_speakers(roles["test"])) - background_speakers
    if len(background_speakers) < 2 or not target_speakers:
        requirement = "a .PHN file" if label_source == "timit" else "an English text"
        raise SpkidError(
            f"Adaptation needs utterances with {requirement}: from 2 or more background speakers (there are "
            f"{len(background_speakers)}), and from other speakers who are both enrolled and tested (there "
            f"are {len(target_speakers)})."
        )
    if excluded_speakers := sorted(_get_speakers(corpus.get_role("enrol")) - target_speakers):
        heading = "Excluded speakers, who lack a transcribed enrollment or test, or are in the background:"
        log.warning("%s", format_error_list(heading, excluded_speakers))

    enrollment_seconds = max([MIN_ENROLLMENT_SECONDS, *settings.seconds])
    roles["enrol"] = _sample_per_speaker(roles["enrol"], target_speakers, enrollment_seconds, seed)
    roles["test"] = _sample_per_speaker(roles["test"], target_speakers, settings.test_seconds, seed)
    _check_durations(list(roles.values()))
    return roles


def _add_transcripts(utterances: UtteranceSet, label_source: str, role: str) -> UtteranceSet:
    """Add the column `phones`, and drop the utterances for which it is empty."""
    data = utterances.data
    if label_source == "timit":
        transcripts = read_timit_transcripts(find_label_files(data.read()))
    else:
        # A guessed pronunciation is adequate for training, but not as a scoring reference.
        transcripts = transcribe_texts(data.column("text").tolist(), guess_oov=role != "test")
    rows = np.flatnonzero([len(transcript) for transcript in transcripts])
    log.info(
        "%s: %s of %s utterances have phones, from %s",
        role,
        f"{len(rows):,}",
        f"{data.count:,}",
        label_source,
    )
    key = compute_column_key([np.array(utterances.key), *transcripts])
    return UtteranceSet(data.with_columns({"phones": transcripts}), key, role).select(rows)


def _get_speakers(utterances: UtteranceSet) -> set[str]:
    return set(utterances.data.column("speaker").tolist())


def _sample_per_speaker(
    utterances: UtteranceSet, speakers: set[str], seconds: float, seed: int
) -> UtteranceSet:
    """Take each of `speakers`' utterances in random order, until their total duration reaches `seconds`."""
    row_speakers = utterances.data.column("speaker")
    durations = utterances.data.column("seconds")
    rng = np.random.default_rng(seed)
    selected_rows = []
    for rows in map(rng.permutation, group_rows(row_speakers)):
        if row_speakers[rows[0]] in speakers:
            preceding_seconds = durations[rows].cumsum() - durations[rows]
            selected_rows.append(rows[preceding_seconds < seconds])
    return utterances.select(np.sort(np.concatenate(selected_rows)))


def _check_durations(utterance_sets: list[UtteranceSet]) -> None:
    long_utterances = []
    for utterances in utterance_sets:
        batch = utterances.data.read()
        long_utterances += batch["utterance"][batch["seconds"] > MAX_UTTERANCE_SECONDS].tolist()
    raise_if_errors(
        f"These utterances are over {MAX_UTTERANCE_SECONDS} s. Cut them into sentences, with start and end:",
        long_utterances,
    )
