"""Phrases for the text-dependent scorers: normalizing texts, and matching tests to enrolled phrases."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spkid.arrays import Array, Batch, group_rows, make_text_column
from spkid.errors import raise_if_errors


class PhraseMatch(NamedTuple):
    """The tests that claim one phrase, and the models that enrolled it."""

    test_rows: Array
    phrase_indices: dict[int, Array]
    """For each such model's row, the indices of the phrase in its `phrases`."""


def _normalize_text(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    characters = (
        " " if unicodedata.category(character).startswith("P") else character for character in folded
    )
    words = "".join(characters).split()
    # A text of only punctuation is still a phrase.
    return " ".join(words) or text.strip()


def extract_phrases(batch: Batch) -> Array:
    """Return each row's text with case, punctuation and spacing normalized; "" for a row without text."""
    if "text" not in batch:
        return make_text_column([""] * len(batch["frames"]))
    return make_text_column(map(_normalize_text, batch["text"].tolist()))


def check_enrollment_texts(batch: Batch, scorer_name: str) -> None:
    """Raise `SpkidError` unless every enrollment utterance has a text."""
    raise_if_errors(
        f"{scorer_name} needs the text of each enrollment utterance. Add these, or use another system:",
        batch["utterance"][extract_phrases(batch) == ""].tolist(),
    )


def match_claimed_phrases(models: Batch, tests: Batch) -> Iterator[PhraseMatch]:
    """Yield a match for each phrase that a test claims and at least one model enrolled."""
    claimed_phrases = extract_phrases(tests)
    for test_rows in group_rows(claimed_phrases):
        phrase = claimed_phrases[test_rows[0]]
        model_indices = (np.flatnonzero(enrolled_phrases == phrase) for enrolled_phrases in models["phrases"])
        phrase_indices = {model: indices for model, indices in enumerate(model_indices) if len(indices)}
        if phrase_indices:
            yield PhraseMatch(test_rows, phrase_indices)


def check_trials_scored(
    scores: Array, models: Batch, tests: Batch, trial_indices: tuple[Array, Array] | None
) -> None:
    """Raise `SpkidError`, with each cause, if a text-dependent scorer gave a required trial no score.

    `scores` is [tests, models]. `trial_indices` has the required trials' rows and columns; None means all.
    """
    claimed_phrases = extract_phrases(tests)
    is_unscored = np.isnan(scores)
    if trial_indices is None:
        unscored_trials = np.argwhere(is_unscored)
    else:
        unscored_trials = np.column_stack(trial_indices)[is_unscored[trial_indices]]
    problems = []
    for test, model in unscored_trials:
        phrase = claimed_phrases[test]
        if not phrase:
            problems.append(f"{tests['utterance'][test]} has no text; give the text that it claims")
        elif phrase in models["phrases"][model].tolist():
            problems.append(f"no cohort speaker says '{phrase}'; set norm.method=none")
        else:
            speaker = models["model"][model]
            problems.append(f"{speaker} never enrolled '{phrase}'; enroll it, or give a trial list")
    raise_if_errors(
        "This system scores a test against the text that it claims:", list(dict.fromkeys(problems))
    )
