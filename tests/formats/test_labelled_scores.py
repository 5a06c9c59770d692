"""Score files that include labels."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.trials.labelled_scores import read_labelled_scores

FILE_FORMATS = [
    ("", "{model} {test} {bit} {score:f}"),
    ("", "{model} {test} {score:f} {word}"),
    ("", "{model}\t{test}\t{score:f}\t{word}\t21.3\t19.8"),
    ("", "{model} {true} {test} {score:f}"),
    ("", "{model} {model} {true} {test} {score:f}"),
    ("probe_key,probe_subject_id,bio_ref_subject_id,score\n", "{test},{true},{model},{score:f}"),
    ("label;score;test;model\r\n", "{word};{score:f};{test};{model}\r"),
]


@pytest.mark.parametrize(("header", "line_format"), FILE_FORMATS)
@given(st.lists(st.tuples(st.booleans(), st.integers(-99, 99)), max_size=8))
def test_read_labelled_scores_formats(tmp_path_factory, header, line_format, extra_trials):
    trials = [(True, 0.25), (False, 0.75), *((target, 2.5 + 5 * score) for target, score in extra_trials)]
    lines = [
        line_format.format(
            model="ann",
            true="ann" if target else "bob",
            test=f"t{number}",
            bit=int(target),
            word="target" if target else "nontarget",
            score=score,
        )
        for number, (target, score) in enumerate(trials)
    ]
    path = tmp_path_factory.mktemp("scores") / "scores"
    path.write_text(header + "\n".join([*lines, lines[0]]))
    actual_trials, scores = read_labelled_scores(path)
    assert list(zip(actual_trials.target.tolist(), scores.tolist())) == trials
    assert actual_trials.format_trial(1) == "ann t1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ann t1 0.9\nann t2 0.1", "Give --trials"),
        ("1 a b 0.9\n0 a c 0.1", "Give --trials"),
        ("ann t1 1 0\nann t2 0 1", "could be the label"),
        ("ann t1 1 0.9\nann t2 0 0.1\nann t3 2 0.1", "line 3: '2'"),
        ("ann t1 1 0.9\nann t2 0 nan", "line 2"),
        ("ann t1 1 0.9\nann t2 0 0.1\nann t1 1 0.8", "lines 1 and 3"),
    ],
)
def test_read_labelled_scores_errors(tmp_path, text, message):
    (tmp_path / "scores").write_text(text)
    with pytest.raises(SpkidError, match=message):
        read_labelled_scores(tmp_path / "scores")


def test_evaluate_without_trial_list(spkid, tmp_path):
    (tmp_path / "scores").write_text("ann t1 1 0.9\nann t2 0 0.1\nbob t1 0 0.2\nbob t2 1 0.7\n")
    metrics = json.loads(spkid("evaluate", "--scores", tmp_path / "scores", "--json").stdout)
    assert (metrics["eer"], metrics["targets"]) == (0, 2)
