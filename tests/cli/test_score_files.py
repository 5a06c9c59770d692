"""The commands that take several systems' score files."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

LINE_FORMATS = {
    "kaldi": "{model} {test} {score}",
    "voxceleb": "{score} {model} {test}",
    "speechbrain": "{model} {test} {digit} {score}",
    "wespeaker": "{model} {test} {score} {label}",
    "bob": "{model} {speaker} {test} {score}",
}
LABELLED_FORMS = ("speechbrain", "wespeaker", "bob")


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_trials(distance, seed, prefix="s"):
    """Return 10 models against 300 tests. Non-target scores are N(0, 1), and target scores N(distance, 1)."""
    rng = np.random.default_rng(seed)
    return [
        {
            "model": f"{prefix}{model}",
            "speaker": f"{prefix}{test % 10}",
            "test": f"{prefix}-take{test}",
            "digit": int(model == test % 10),
            "label": "target" if model == test % 10 else "nontarget",
            "score": rng.normal(distance * (model == test % 10)),
        }
        for model in range(10)
        for test in range(300)
    ]


def write_lines(path, trials, line_format=LINE_FORMATS["kaldi"]):
    with open(path, "w") as file:
        file.writelines(line_format.format(**trial) + "\n" for trial in trials)


def write_trial_list(path, trials):
    write_lines(path, trials, "{model} {test} {label}")


def run_compare(spkid, *arguments):
    output = spkid("compare", *arguments, "--format", "csv").stdout
    return {row["system"]: row for row in csv.DictReader(io.StringIO(output))}


def test_compare_reads_each_form_with_trial_list(spkid):
    trials = simulate_trials(2, seed=0)
    write_trial_list("trials", trials)
    for form, line_format in LINE_FORMATS.items():
        write_lines(form, trials[::-1], line_format)
    options = ["--trials", "trials", "--set", "evaluate.p_target=0.05"]
    expected = json.loads(spkid("evaluate", "--scores", "kaldi", *options, "--json").stdout)
    rows = run_compare(spkid, *LINE_FORMATS, *options)
    assert list(rows) == list(LINE_FORMATS)
    for row in rows.values():
        for name in ("eer", "min_dcf", "cllr"):
            assert float(row[name]) == pytest.approx(expected[name], rel=1e-5)


def test_compare_pairs_labelled_score_files(spkid, tmp_path):
    for distance, form in enumerate(LABELLED_FORMS, 1):
        write_lines(form, simulate_trials(distance, seed=distance), LINE_FORMATS[form])
    rows = run_compare(spkid, *LABELLED_FORMS, "--out", "comparison")
    assert list(rows) == ["bob", "wespeaker", "speechbrain"]
    assert max(float(rows["speechbrain"][f"{name}_p"]) for name in ("eer", "min_dcf", "cllr")) < 0.01
    assert "Seconds" not in (tmp_path / "comparison/comparison.tex").read_text()


def test_compare_rejects_missing_labels_and_scores(spkid):
    trials = simulate_trials(2, seed=0)
    write_trial_list("trials", trials)
    write_lines("scores", trials[2:])
    assert "Give --trials" in spkid("compare", "scores", status=2).stderr
    assert "no score (2):\n  s0 s-take0" in spkid("compare", "scores", "--trials", "trials", status=2).stderr


def test_compare_evaluates_score_file_like_experiment(spkid, corpus, store, tmp_path):
    options = ["--corpus", corpus, "--cache", store, "--set", "evaluate.p_target=0.3"]
    spkid("sweep", "vq", "--exp", "sweep", *options)
    assert json.loads((tmp_path / "sweep/vq/metrics.json").read_bytes())["pairs"] == "same-sex"
    lines = (tmp_path / "sweep/vq/scores.txt").read_text().splitlines()
    labelled_lines = [f"{line} {str(line.split()[0] in line.split()[1]).lower()}\n" for line in lines[::-1]]
    (tmp_path / "sweep/theirs").write_text("".join(labelled_lines))
    rows = run_compare(spkid, "sweep/vq", "sweep/theirs")
    for name in ("tic", "eer", "min_dcf", "min_dcf_high", "cllr"):
        assert float(rows["theirs"][name]) == pytest.approx(float(rows["vq"][name]), rel=1e-5)
    assert (rows["theirs"]["eer_p"], rows["theirs"]["min_dcf_p"]) == ("1", "1")
    rows = run_compare(spkid, "sweep/vq", "sweep/theirs", "--set", "evaluate.p_target=0.01")
    assert "other DCF prior" in rows["theirs"]["note"]
    assert "only to score files" in spkid("compare", "sweep", "--trials", "trials", status=2).stderr


FUSE_ARGUMENTS = [
    "fuse-scores",
    "a.eval",
    "b.eval",
    "--dev-scores",
    "a.dev",
    "--dev-scores",
    "b.dev",
    "--out",
    "out/llr",
]


@pytest.fixture
def score_sets():
    """Two independent systems' trials by file name. System b's scores are scaled, and its lines reversed."""
    trials_by_name = {}
    for seed, part in enumerate(("dev", "eval")):
        trials = simulate_trials(2, seed, prefix=part)
        scaled = [trial | {"score": 10 * trial["score"] + 3} for trial in simulate_trials(1, seed + 2, part)]
        write_trial_list(f"{part}.trials", trials)
        write_lines(f"a.{part}", trials, LINE_FORMATS["wespeaker" if part == "dev" else "kaldi"])
        write_lines(f"b.{part}", scaled[::-1])
        trials_by_name |= {f"a.{part}": trials, f"b.{part}": scaled}
    return trials_by_name


def read_llrs():
    rows = map(str.split, Path("out/llr").read_text().splitlines())
    return {(model, test): float(llr) for model, test, llr in rows}


def test_fuse_scores_matches_scipy_regression(spkid, score_sets):
    from scipy.optimize import minimize

    def get_features(part):
        pairs = zip(score_sets[f"a.{part}"], score_sets[f"b.{part}"])
        return np.array([[1, first["score"], second["score"]] for first, second in pairs])

    features = get_features("dev")
    is_target = np.array([trial["digit"] for trial in score_sets["a.dev"]], bool)

    def compute_cllr(weights):
        llrs = features @ weights
        return (np.logaddexp(0, -llrs[is_target]).mean() + np.logaddexp(0, llrs[~is_target]).mean()) / np.log(
            4
        )

    expected = minimize(compute_cllr, np.zeros(3))
    summary = json.loads(spkid(*FUSE_ARGUMENTS, "--dev-trials", "dev.trials", "--json").stdout)
    weights = [summary["offset"], *summary["weights"]]
    assert weights == pytest.approx(expected.x, rel=0.02)
    assert summary["development"]["cllr"] == pytest.approx(expected.fun, abs=1e-4)
    assert (summary["trials"], summary["shared_trials"]) == (3000, 0)
    llrs = read_llrs()
    assert list(llrs) == [(trial["model"], trial["test"]) for trial in score_sets["a.eval"]]
    assert list(llrs.values()) == pytest.approx(get_features("eval") @ weights, abs=1e-5)


def test_fuse_scores_calibrates_one_system(spkid, score_sets):
    output = spkid("fuse-scores", "a.eval", "--dev-scores", "a.dev", "--out", "llr", "--json").stdout
    summary = json.loads(output)
    # The log-likelihood ratio of N(2, 1) against N(0, 1) is 2 * score - 2.
    assert [*summary["weights"], summary["offset"]] == pytest.approx([2, -2], abs=0.25)


@pytest.mark.parametrize("form", LINE_FORMATS)
def test_fuse_scores_reads_each_form_with_repeated_lines(spkid, score_sets, form):
    spkid(*FUSE_ARGUMENTS)
    expected = Path("out/llr").read_text()
    for name in ("a.eval", "b.eval", "b.dev"):
        write_lines(name, score_sets[name] + score_sets[name][:3], LINE_FORMATS[form])
    spkid(*FUSE_ARGUMENTS)
    assert Path("out/llr").read_text() == expected


@pytest.mark.parametrize("name", ["a.dev", "b.dev", "a.eval", "b.eval"])
def test_fuse_scores_rejects_missing_trials(spkid, score_sets, name):
    write_lines(name, score_sets[name][:-7], LINE_FORMATS["wespeaker"])
    message = json.loads(spkid(*FUSE_ARGUMENTS, "--json", status=2).stdout)["error"]
    assert name in message
    assert "(7), for example:" in message
    assert "-take295" in message
    assert not Path("out").exists()


def test_fuse_scores_selects_listed_trials(spkid, score_sets):
    write_lines("b.eval", score_sets["b.eval"][:100])
    write_trial_list("eval.trials", score_sets["a.eval"][:50])
    spkid(*FUSE_ARGUMENTS, "--trials", "eval.trials")
    assert len(read_llrs()) == 50


def test_fuse_scores_rejects_distances_and_unpaired_files(spkid, score_sets):
    assert "(2), got 3" in spkid(*FUSE_ARGUMENTS, "--dev-scores", "a.dev", status=2).stderr
    write_lines("b.dev", [trial | {"score": -trial["score"]} for trial in score_sets["b.dev"]])
    assert "check the labels:\n  b.dev" in spkid(*FUSE_ARGUMENTS, status=2).stderr


def test_fuse_scores_warns_about_shared_trials(spkid, score_sets):
    stderr = spkid("fuse-scores", "a.dev", "--dev-scores", "a.dev", "--out", "llr").stderr
    assert "3,000 of the 3,000 evaluation trials are also development trials" in stderr


def test_fuse_scores_follows_overwrite_rules(spkid, score_sets):
    arguments = [*FUSE_ARGUMENTS[:-2], "--dev-trials", "dev.trials", "--out"]
    for name in ("a.eval", "b.dev", "dev.trials"):
        assert "also an input" in spkid(*arguments, name, "--overwrite", status=2).stderr
    Path("notes").write_text("mine")
    assert "Give --overwrite" in spkid(*arguments, "notes", status=2).stderr
    assert Path("notes").read_text() == "mine"
    spkid(*arguments, "notes", "--overwrite")
    assert len(Path("notes").read_text().splitlines()) == 3000
