"""Several trial lists and priors in one experiment."""

import csv
import io
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.arrays import make_text_column
from spkid.config.load import load_config
from spkid.errors import SpkidError
from spkid.formats.trials.merging import merge_trial_lists, name_trial_lists
from spkid.formats.trials.pairs import Trials
from tests.layouts import write_voxceleb1
from tests.runs import read_metrics, read_scores

CONFIG = """
vector: external
external: {path: embeddings.npz}
scorer: cosine
data: {corpus: vox}
evaluate: {bootstrap: 100}
"""
LIST_OPTIONS = ["--trials", "easy.txt", "--trials", "hard.txt"]


@pytest.fixture(scope="module")
def directory(spkid, tmp_path_factory):
    """A miniature VoxCeleb with two overlapping lists, and the experiments `both` and `hard`."""
    directory = tmp_path_factory.mktemp("lists")
    corpus = write_voxceleb1(directory / "vox", train=2, evaluated=8)
    metadata = corpus / "vox1_meta.csv"
    metadata.write_text(metadata.read_text().replace("f\tUK", "f\tNew Zealand"), newline="\r\n")
    rng = np.random.default_rng(0)
    means = rng.normal(size=(11, 8))
    names = sorted(str(path.relative_to(corpus / "wav"))[:-4] for path in corpus.rglob("*.wav"))
    np.savez(directory / "embeddings.npz", **{name: rng.normal(means[int(name[5:7])]) for name in names})
    lines = (corpus / "veri_test2.txt").read_text().splitlines(keepends=True)
    (directory / "easy.txt").write_text("".join(line for line in lines[::2] if "id10010" not in line))
    (directory / "hard.txt").write_text("".join(lines[::-3]))
    (directory / "config.yaml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        options = "--set=evaluate.p_target=[0.01,0.3]", "--set=data.trial_names=[E_1,H]"
        spkid("run", "config.yaml", "--exp=both", *LIST_OPTIONS, *options)
        spkid("run", "config.yaml", "--exp=hard", "--trials=hard.txt", "--set=evaluate.p_target=0.3")
        yield directory


def test_each_list_and_prior_matches_separate_experiment(directory):
    metrics = read_metrics(directory / "both")
    expected = read_metrics(directory / "hard")
    assert not {"lists", "dcf"} & expected.keys()
    easy, hard = metrics.pop("lists").values()
    assert easy == metrics
    assert easy["targets"] + easy["nontargets"] == len((directory / "easy.txt").read_text().splitlines())
    for key in ("eer", "eer_interval", "cllr", "targets", "nontargets", "models", "tests", "speakers"):
        assert hard[key] == pytest.approx(expected[key], rel=1e-5)
    assert [dcf["p_target"] for dcf in hard["dcf"]] == [0.01, 0.3]
    for key in hard["dcf"][0]:
        assert hard["dcf"][0][key] == hard[key]
        assert hard["dcf"][1][key] == pytest.approx(expected[key], rel=1e-5)


def test_scores_file_deduplicates_trials(directory):
    lines = {
        line for name in ("easy.txt", "hard.txt") for line in (directory / name).read_text().splitlines()
    }
    assert read_scores(directory / "both").keys() == {tuple(line.split()[1:]) for line in lines}
    assert len((directory / "both/scores.txt").read_text().splitlines()) == len(lines)


def test_summary_and_report_cover_each_list(directory, spkid):
    output = spkid("evaluate", "--exp", "both").stdout
    assert re.findall(r"Trial list +(\S+)", output) == ["E_1", "H"]
    assert re.findall(r"at P\(target\) ([\d.]+)", output) == ["0.01", "0.3"] * 2
    assert "H: EER" in (directory / "both/report.html").read_text("utf-8")


def test_compare_groups_columns_by_list(directory, spkid):
    lines = spkid("compare", "both", "hard", "--out=out", "--format=latex").stdout.splitlines()
    lines = [line for line in lines if line[0] != "%"]
    assert lines[0].startswith(r"\resizebox") and lines[-1] == r"\end{tabular}}"
    groups, rules, headings, _, first_row, second_row = lines[3:9]
    assert re.findall(r"multicolumn\{(\d+)\}\{c\}\{(.*?)\}", groups) == [
        ("1", ""),
        ("4", r"E\_1"),
        ("4", "H"),
    ]
    assert rules == r"\cmidrule(lr){2-5} \cmidrule(lr){6-9}"
    assert re.findall(r"shortstack\[r\]\{minDCF\\\\@(.*?)\}", headings) == ["0.01", "0.3"] * 2
    assert first_row.count("&") == second_row.count("&") == 8
    assert (directory / "out/det-2.pdf").exists()
    # Only one system has the first list, so that group has no column of p-values.
    assert 'colspan="8"><bdi>E_1<' in (directory / "out/report.html").read_text("utf-8")
    assert 'colspan="12"><bdi>H<' in (directory / "out/report.html").read_text("utf-8")
    assert r"| E\_1 EER % |" in (directory / "out/comparison.md").read_text("utf-8")
    group_line, heading_line, *_ = spkid("compare", "both", "hard").stdout.splitlines()
    assert group_line.index("H -") == heading_line.rindex("EER %")


def test_compare_pairs_score_file_on_each_list(directory, spkid):
    shutil.copy(directory / "both/scores.txt", directory / "theirs")
    output = spkid("compare", "both", "theirs", *LIST_OPTIONS, "--format=csv").stdout
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["list"] for row in rows] == ["E_1", "E_1", "H", "H"]
    assert [row["min_dcf@0.3_p"] for row in rows] == ["", "1", "", "1"]
    expected = read_metrics(directory / "hard")["min_dcf"]
    assert float(rows[-1]["min_dcf@0.3"]) == pytest.approx(expected, rel=1e-5)


def test_skip_bad_removes_trials_from_each_list(directory, spkid, tmp_path):
    corpus = shutil.copytree(directory / "vox", tmp_path / "vox")
    bad_name = "id10004/video0003-0/00001.wav"
    (corpus / "wav" / bad_name).write_bytes(b"")
    spkid("run", "config.yaml", "--exp", tmp_path / "exp", "--corpus", corpus, *LIST_OPTIONS, "--skip-bad")
    lists = read_metrics(tmp_path / "exp")["lists"]
    for name in ("easy", "hard"):
        expected_count = sum(
            bad_name not in line for line in (directory / f"{name}.txt").read_text().splitlines()
        )
        assert lists[name]["targets"] + lists[name]["nontargets"] == expected_count


def test_conflicting_labels_rejected(directory, spkid, tmp_path):
    first_line, *lines = (directory / "easy.txt").read_text().splitlines(keepends=True)
    (tmp_path / "flipped.txt").write_text("".join(["0" + first_line[1:], *lines]))
    options = "--trials=easy.txt", "--trials", tmp_path / "flipped.txt"
    result = spkid("run", "config.yaml", "--exp", tmp_path / "exp", *options, status=2)
    assert f"flipped.txt: {first_line[2:]}" in result.stderr


def test_evaluate_by_takes_voxceleb_metadata(directory, spkid, tmp_path):
    options = "config.yaml", "--exp", tmp_path / "exp", "--set"
    assert "nationality" in spkid("run", *options, "evaluate.by=nation", status=2).stderr
    spkid("run", *options, "evaluate.by=[nationality,Gender,VGGFace1 ID]")
    breakdowns = read_metrics(tmp_path / "exp")["by"]
    assert breakdowns["nationality"] == {"New Zealand": breakdowns["sex"]["f"], "UK": breakdowns["sex"]["m"]}
    assert breakdowns["Gender"] == breakdowns["sex"]
    assert len(breakdowns["VGGFace1 ID"]) == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluate.p_target=[0.1,1]"], "must be below 1"),
        (["evaluate.p_target=[]"], "takes a number"),
        (["data.trials=[a,b]", "data.trial_names=[x,x]"], "2 different names"),
    ],
)
def test_invalid_lists_and_priors_rejected(overrides, message):
    with pytest.raises(SpkidError, match=message):
        load_config("vq", overrides)


def test_name_trial_lists_returns_distinct_names():
    assert name_trial_lists(["/a/o.txt", "/a/e.txt"]) == ["o", "e"]
    assert name_trial_lists(["/a/dev/trials", "/a/eval/trials"]) == ["dev/trials", "eval/trials"]
    assert name_trial_lists(["/a/trials.dev", "/a/trials.eval"]) == ["trials.dev", "trials.eval"]
    with pytest.raises(SpkidError, match="given twice"):
        name_trial_lists(["/a/trials", "/a/./trials"])


@given(st.lists(st.lists(st.tuples(*[st.sampled_from("abcd")] * 2), min_size=1, unique=True), min_size=1))
def test_merge_trial_lists_preserves_first_occurrences(pair_lists):
    def make_trials(pairs):
        models, tests = map(make_text_column, zip(*pairs))
        model_names, model_index = np.unique(models, return_inverse=True)
        test_names, test_index = np.unique(tests, return_inverse=True)
        return Trials(model_names, test_names, model_index, test_index, models == tests)

    trials = merge_trial_lists({str(index): make_trials(pairs) for index, pairs in enumerate(pair_lists)})
    actual = list(zip(trials.models[trials.model_index], trials.tests[trials.test_index]))
    assert actual == list(dict.fromkeys(pair for pairs in pair_lists for pair in pairs))
    assert trials.target.tolist() == [model == test for model, test in actual]
