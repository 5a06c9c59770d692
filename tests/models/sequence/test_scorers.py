"""The DTW and HMM scorers, run by the command line on synthesized words."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from spkid.arrays import make_text_column
from spkid.cli import main
from spkid.models.sequence.phrases import extract_phrases
from tests.spoken import write_corpus

PRONUNCIATIONS = {"open": ["a", "b", "c", "d"], "close": ["d", "c", "b", "a"]}
TEXT_DEPENDENT_CONFIGS = pytest.mark.parametrize("config", ["dtw", "hmm"])


def make_rows(speakers, role, repetition_count, words=PRONUNCIATIONS):
    """Return the rows for `write_corpus` in which each speaker says each word."""
    return [
        (speaker, role, word, PRONUNCIATIONS[word]) for speaker in speakers for word in words
    ] * repetition_count


EVALUATION_ROWS = make_rows(range(3), "enrol", 2) + make_rows(range(3), "test", 2)
BACKGROUND_ROWS = make_rows(range(3, 8), "background", 2)


def run_experiment(config, directory, rows, *options):
    corpus = write_corpus(directory, rows)
    arguments = ["run", config, "--corpus", corpus, "--exp", directory / "exp", *options]
    return CliRunner().invoke(main, map(str, arguments))


def read_scores(directory):
    """Return each trial's score by its speaker and the index of its test's row."""
    lines = map(str.split, (directory / "exp/scores.txt").read_text().splitlines())
    return {(speaker, int(test.removeprefix("u"))): float(score) for speaker, test, score in lines}


@pytest.mark.parametrize("config", ["dtw", "hmm", "hmm-ergodic"])
@pytest.mark.parametrize("background_rows", [BACKGROUND_ROWS, []], ids=["background", "no-background"])
def test_sequence_scorer_identifies_speakers(config, background_rows, tmp_path):
    result = run_experiment(config, tmp_path, EVALUATION_ROWS + background_rows)
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "exp/metrics.json").read_text())["tic"] == 100


@TEXT_DEPENDENT_CONFIGS
@pytest.mark.parametrize("background_text_format", ["{}", "", "another {}"])
def test_text_dependent_score_penalizes_wrong_phone_sequence(config, background_text_format, tmp_path):
    background_rows = [
        (speaker, role, background_text_format.format(word), phones)
        for speaker, role, word, phones in BACKGROUND_ROWS
    ]
    test_rows = [
        (0, "test", " Open! ", PRONUNCIATIONS["open"]),
        (0, "test", "open", PRONUNCIATIONS["close"]),
        (0, "test", "open", ["a"]),
    ]

    result = run_experiment(config, tmp_path, test_rows + EVALUATION_ROWS + background_rows)

    assert result.exit_code == 0, result.output
    scores = read_scores(tmp_path)
    assert scores["s0", 0] > max(scores["s0", 1], scores["s0", 2])


@TEXT_DEPENDENT_CONFIGS
@pytest.mark.parametrize(
    ("role", "text", "message"),
    [("test", "shut", "s1 never enrolled 'shut'"), ("test", "", "u000 has no text"), ("enrol", "", "u000")],
)
def test_text_dependent_scorer_rejects_missing_or_unenrolled_text(config, role, text, message, tmp_path):
    result = run_experiment(config, tmp_path, [(0, role, text, PRONUNCIATIONS["open"]), *EVALUATION_ROWS])
    assert result.exit_code == 2
    assert message in result.stderr


@TEXT_DEPENDENT_CONFIGS
def test_text_dependent_scorer_with_trial_list_allows_per_speaker_phrases(config, tmp_path):
    rows = [
        *make_rows([0], "test", 1, ["open"]),
        *make_rows([1], "test", 1, ["close"]),
        *make_rows([1], "test", 1, ["open"]),
        *make_rows([0], "enrol", 2, ["open"]),
        *make_rows([1], "enrol", 2, ["close"]),
        *make_rows([3, 4, 5], "background", 2),
        *make_rows([6], "background", 2, ["open"]),
    ]
    trials_path = tmp_path / "trials"
    trials_path.write_text("s0 u000 target\ns1 u001 target\ns0 u002 nontarget\n")

    result = run_experiment(config, tmp_path, rows, "--trials", trials_path, "--set", "norm.method=s")

    assert result.exit_code == 0, result.output
    scores = read_scores(tmp_path)
    assert np.isfinite(list(scores.values())).all()
    assert scores["s0", 0] > scores["s0", 2]


def test_extract_phrases_normalizes_case_punctuation_and_unicode_form():
    equivalent_texts = ["Caf\u00e9, d'abord!", "CAFE\u0301\u00a0 d\u2019abord "]
    distinct_texts = ["cafe d'abord", "?", "कि", "की"]

    phrases = extract_phrases({"text": make_text_column(equivalent_texts + distinct_texts)}).tolist()

    assert phrases[0] == phrases[1]
    assert len(set(phrases) - {""}) == 1 + len(distinct_texts)
