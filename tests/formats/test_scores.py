"""Score files, and their join with a trial list."""

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from spkid.arrays import make_text_column
from spkid.errors import SpkidError
from spkid.formats.trials.lists import write_trials
from spkid.formats.trials.pairs import Trials
from spkid.formats.trials.scores import read_scored_trials, write_scores

SCORES = "1 x 0.5\n1 y -1e-3\nb x 2\n"
NAME_LISTS = st.lists(
    st.text(st.sampled_from("ab01 %2,;|\"'#\tعé"), min_size=1), min_size=2, max_size=3, unique=True
)


@pytest.fixture
def read_scores(tmp_path):
    def write_and_read(text, trials="1 x target\n1 y nontarget\nb x nontarget\n"):
        (tmp_path / "scores").write_text(text)
        (tmp_path / "trials").write_text(trials)
        return read_scored_trials(tmp_path / "scores", tmp_path / "trials")[1].tolist()

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        SCORES.replace(".", ","),
        SCORES.replace("-", "\N{MINUS SIGN}"),
        "b x +2.0\nb y 9\nc z nan\n1 y -.001\n1 x 0.5\n1 x 0.50\n",
        "0.5 1 x\n-0.001 1 y\n2 b x\n",
        "1 x 0.5 target\n1 y -0.001 nontarget\nb x 2 nontarget\n",
        "Score;Speaker;Utterance\r\n0,5;1;x\r\n-1,00E-03;1;y\r\n2;b;x\r\n",
        "modelid\tsegmentid\tside\tLLR\n1\tx\ta\t0.5\n1\tx\tb\t7\n1\ty\ta\t-0.001\nb\tx\ta\t2\n",
    ],
)
def test_read_scored_trials_formats(read_scores, text):
    assert read_scores(text) == [0.5, -0.001, 2]


def test_read_scored_trials_distinguishes_sides(read_scores):
    assert read_scores("m x b 1\nm x a 2\n", "m x a target\nm x b nontarget\n") == [2, 1]


@pytest.mark.parametrize(
    "text, message",
    [
        ("1 x 0.5\n", r"no score \(2\):\n  1 y\n  b x"),
        (SCORES + "1 x 0.6\n", r"two different scores \(1\):\n  line 4: 1 x is 0.6, but 0.5 on line 1"),
        ("1 x nan\n1 y oops\nb x -inf\n", r"not finite numbers \(3\):\n  line 1: 1 x\n  line 2: 1 y"),
        ("1 x nan\n1 y 0\n1 y 1\n", r"(?s)two different.*no score.*not finite"),
        ("x 1 0.5\n", "share no trial. The scores begin with line 1: x 1"),
        ("1,x,0,5\n1,y,-0,001\nb,x,2,0\n", "decimal comma"),
        ("1 x 1 0.5\n1 y 0 0.1\nb x 0 2\n", "cannot tell the model, test and score"),
    ],
)
def test_read_scored_trials_errors(read_scores, text, message):
    with pytest.raises(SpkidError, match=message):
        read_scores(text)


@given(
    NAME_LISTS, NAME_LISTS, st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=9)
)
@example(["Doe,J,A", "Roe,J,B"], ["Doe,J,1", "x,"], [0.1] * 9)
@example(["#", "#2"], ["a", "b"], [1.0] * 9)
@example(["speaker", "b"], ["test", "b"], [1.0] * 9)
def test_scores_and_trials_round_trip(tmp_path_factory, models, tests, values):
    assume(not any(model[-1] in ",;|" for model in models))  # `a, b, 0.5` is a table
    directory = tmp_path_factory.mktemp("written")
    model, test = np.divmod(np.arange(len(models) * len(tests), dtype=np.int32), len(tests))
    trials = Trials(make_text_column(models), make_text_column(tests), model, test, model == test)
    scores = np.array(values[: len(trials)], np.float32)
    write_trials(directory / "trials", trials)
    write_scores(directory / "scores", trials, scores)
    actual_trials, actual_scores = read_scored_trials(directory / "scores", directory / "trials")
    assert list(map(actual_trials.format_trial, range(len(actual_trials)))) == list(
        map(trials.format_trial, range(len(trials)))
    )
    assert np.array_equal(actual_trials.target, trials.target)
    assert np.array_equal(actual_scores.astype(np.float32), scores)
