"""Whole runs: their files, stages, caching, archive overrides and sweeps."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import soundfile

from spkid.stage_names import STAGES
from tests.runs import (
    SMALL_UBM_OPTIONS,
    assert_same_scores,
    list_built_archives,
    read_manifest_rows,
    read_metrics,
    read_scores,
    write_manifest,
)


def test_run_writes_documented_files(finished_experiment, expected_scores):
    assert {"config.yaml", "det.png", "report.html", "ubm.h5", "feats-test.h5"} <= {
        path.name for path in finished_experiment.iterdir()
    }
    assert len(expected_scores) == 6 * (36 + 18)
    assert read_metrics(finished_experiment)["targets"] == 36
    assert read_metrics(finished_experiment)["tic"] > 70
    assert list(json.loads((finished_experiment / "timings.json").read_bytes())) == [
        stage for stage in STAGES if stage not in ("train-subspace", "calibrate")
    ]
    with h5py.File(finished_experiment / "ubm.h5") as ubm:
        assert ubm["means"].shape == (16, 48)
        assert np.diff(ubm["curve.UBM log-likelihood per frame"]).min() > 0


@pytest.mark.parametrize(
    "options", [["--jobs", 1], ["--jobs", 3], ["--set", "storage.skip=[feats, stats, adapted, vectors]"]]
)
def test_scores_independent_of_threads_and_storage(run, exp, expected_scores, options):
    run(*options)
    assert_same_scores(read_scores(exp), expected_scores)


def test_scores_determined_by_seed(run, exp, expected_scores):
    run()
    assert read_scores(exp) == expected_scores
    run("--set", "seed=1")
    assert read_scores(exp) != expected_scores


def test_separate_stages_match_run(spkid, corpus, exp, expected_scores):
    result = spkid("prepare-data", corpus, "--config", "gmm-svm", "--exp", exp, *SMALL_UBM_OPTIONS)
    assert "background" in result.stdout
    assert list_built_archives(spkid("extract-feats", "--exp", exp)) == {
        "feats-background",
        "feats-enrol",
        "feats-test",
    }
    assert list_built_archives(spkid("train-ubm", "--exp", exp)) == {"ubm"}
    for stage in ("adapt", "make-supervectors", "train-svm", "score"):
        assert list_built_archives(spkid(stage, "--exp", exp))
    assert read_scores(exp) == expected_scores
    assert json.loads(spkid("evaluate", "--exp", exp, "--json").stdout) == read_metrics(exp)


@pytest.mark.parametrize(
    ("options", "is_stored"),
    [
        ([], False),
        (["--set", "storage.skip=[stats, adapted]"], True),
        (["--set", "adapt.method=mllr"], True),
        (["--set", "projection.pca=10"], True),
    ],
)
def test_run_stores_supervectors_only_if_costly(run, exp, options, is_stored):
    run(*options)
    assert (exp / "vectors-enrol.h5").exists()
    assert (exp / "vectors-background.h5").exists() == (exp / "vectors-test.h5").exists() == is_stored


def test_make_supervectors_after_run_writes_vector_archives(run, spkid, exp, expected_scores):
    run()
    assert "computed where it is read" in spkid("status", exp).stdout
    built_archives = list_built_archives(spkid("make-supervectors", "--exp", exp))
    assert built_archives == {"vectors-background", "vectors-test"}
    assert not list_built_archives(spkid("evaluate", "--exp", exp))
    assert read_scores(exp) == expected_scores


def test_changed_key_rebuilds_only_dependents(run, spkid, exp):
    run(until="evaluate")
    assert not list_built_archives(run(until="evaluate"))
    assert not list_built_archives(spkid("run", exp / "config.yaml", "--exp", exp))
    plan = run("--set", "norm.top=5", "--dry-run").stdout
    assert re.search("stale +made with norm.top = 120, not 5", plan)
    assert "ubm.h5" in plan
    changed = run("--set", "norm.top=5")
    assert list_built_archives(changed) == {"cohort", "scores"}
    assert not (exp / "report.html").exists()
    assert "top: 120" in (exp / ".spkid/earlier/config.yaml").read_text()
    assert (exp / ".spkid/earlier/report.html").exists()
    before = len(list((exp / "store").iterdir()))
    spkid("clean", exp)
    assert len(list((exp / "store").iterdir())) == before - 2
    assert not list_built_archives(spkid("evaluate", "--exp", exp))


def test_replaced_test_file_changes_only_own_scores(run, spkid, corpus, exp, tmp_path, expected_scores):
    corpus_copy = shutil.copytree(corpus.parent, tmp_path / "copy")
    run(corpus=corpus_copy)
    path = corpus_copy / "simulated012/session1/0.wav"
    soundfile.write(path, soundfile.read(path)[0][:12000], 16000)
    assert list_built_archives(spkid("score", "--exp", exp)) == {
        "corpus",
        "feats-test",
        "stats-test",
        "scores",
    }
    changed_tests = {
        utterance
        for (speaker, utterance), score in read_scores(exp).items()
        if abs(score - expected_scores[speaker, utterance]) > 1e-3
    }
    assert changed_tests == {"simulated012-1-0"}


def test_score_independent_of_other_tests_and_labels(run, corpus, exp, tmp_path, expected_scores):
    rows = [
        row
        for row in read_manifest_rows(corpus)
        if row["role"] in ("background", "enrol") or row["utterance"].endswith("-2-1")
    ]
    relabelled = [
        {**row, "speaker": "simulated012", "sex": "f"} if row["role"] == "test" else row for row in rows
    ]
    run(corpus=write_manifest(tmp_path / "few.csv", relabelled[::-1]))
    assert_same_scores(read_scores(exp), expected_scores)


def test_clean_rejects_shared_cache(run, spkid, exp, tmp_path):
    run(until="train-ubm")
    run("--cache", exp / "store", config="gmm-ubm", exp=tmp_path / "other")
    assert "is shared" in spkid("clean", exp, status=2).stderr
    assert (tmp_path / "other/scores.h5").exists()


def test_export_rejects_results_of_changed_corpus(run, spkid, corpus, exp, tmp_path):
    manifest = write_manifest(tmp_path / "corpus.csv", read_manifest_rows(corpus))
    run(corpus=manifest, until="evaluate")
    write_manifest(manifest, read_manifest_rows(corpus)[9:])
    assert "has changed" in spkid("export", "--exp", exp, tmp_path / "model.h5", status=2).stderr
    run(corpus=tmp_path / "mistyped", status=2)
    assert "The last command failed" in spkid("status", exp).stdout


def test_copy_with_dereferenced_links_resumes_and_retains_comments(spkid, finished_experiment, exp):
    shutil.copytree(finished_experiment, exp)
    text = (
        (exp / "config.yaml")
        .read_text()
        .replace("seed: 0", "seed: 0  # mine")
        .replace("description: ", "description: Hello ")
    )
    (exp / "config.yaml").write_text(text)
    assert not list_built_archives(spkid("evaluate", "--exp", exp))
    assert (exp / "config.yaml").read_text() == text
    assert "Hello" in (exp / "report.html").read_text()
    assert (exp / "ubm.h5").is_symlink()


def test_ubm_trained_on_test_audio_rejected(run, spkid, corpus, exp, finished_experiment, tmp_path):
    rows = [
        {**row, "role": "unknown"} if row["speaker"] == "simulated000" else row
        for row in read_manifest_rows(corpus)
    ]
    run(corpus=write_manifest(tmp_path / "corpus.csv", rows), until="prepare-data")
    assert (
        "simulated000-0-0"
        in spkid("adapt", "--exp", exp, "--ubm", finished_experiment / "ubm.h5", status=2).stderr
    )


def test_two_speakers_without_background_skip_normalization(run, corpus, exp, tmp_path):
    rows = [row for row in read_manifest_rows(corpus) if row["speaker"] in ("simulated012", "simulated013")]
    assert "not normalised" in run(corpus=write_manifest(tmp_path / "two.csv", rows), until="evaluate").stderr
    assert read_metrics(exp)["tic"] > 90


def test_sweep_continues_after_failure(spkid, corpus, exp):
    result = spkid(
        "sweep", "gmm-ubm", "--corpus", corpus, "--exp", exp, "--grid", "ubm.gaussians=9000,4", status=2
    )
    assert "ubm.gaussians=4" in result.stdout
    assert "ubm.gaussians=9000: ubm.gaussians is" in result.stderr


def test_dry_run_writes_nothing(run, exp):
    assert "to do" in run("--dry-run").stdout
    assert not exp.exists()


def test_experiments_share_cache(run, tmp_path):
    run("--cache", tmp_path / "store")
    second_run = run("--cache", tmp_path / "store", "--set", "adapt.relevance=9", exp=tmp_path / "other")
    built = list_built_archives(second_run)
    assert "models" in built
    assert not built & {"feats-test", "ubm", "stats-background"}


def test_archive_override_requires_matching_origin(
    run, spkid, exp, finished_experiment, tmp_path, expected_scores
):
    run("--set", "ubm.gaussians=4", until="extract-feats")
    assert "ubm" not in list_built_archives(
        spkid(
            "adapt",
            "--exp",
            exp,
            "--ubm",
            finished_experiment / "ubm.h5",
            "--stats-test",
            tmp_path / "out.h5",
        )
    )
    assert "counts: 54 x 16 float32" in spkid("inspect", tmp_path / "out.h5").stdout
    spkid("score", "--exp", exp)
    assert read_scores(exp) == expected_scores
    for options, message in (
        (["adapt", "--set", "features.cepstra=20"], "features.cepstra = 24, not 20"),
        (["adapt", "--ubm", finished_experiment / "models.h5"], "holds models, and ubm is needed"),
        (["make-supervectors", "--stats-enrol", finished_experiment / "stats-test.h5"], "other utterances"),
    ):
        assert message in spkid(*options, "--exp", exp, status=2).stderr
    assert list_built_archives(spkid("train-ubm", "--exp", exp)) == {"ubm"}
    assert (
        "another ubm"
        in spkid("make-supervectors", "--exp", exp, "--stats-test", tmp_path / "out.h5", status=2).stderr
    )


@pytest.mark.parametrize("key", ["ubm.gaussians", "projection.nap"])
def test_exact_size_rejected_and_upper_bound_reduced(run, key):
    stderr = run("--set", f"{key}=9000", status=2).stderr
    largest = stderr.split("The largest that works is ")[1].split(";")[0]
    assert (
        f"{key} is {largest}, not 9000"
        in run("--set", f"{key}=up to 9000", "--set", "ubm.start_passes=1", until="make-supervectors").stderr
    )


def test_trial_list_scores_match_all_pairs(run, corpus, exp, tmp_path, expected_scores):
    listed_trials = list(expected_scores)[::-5]
    lines = (
        f"{speaker} {test} {'target' if test.startswith(speaker) else 'nontarget'}\n"
        for speaker, test in listed_trials
    )
    (tmp_path / "trials").write_text("".join(lines))
    run("--trials", tmp_path / "trials", until="evaluate")
    assert read_scores(exp).keys() == set(listed_trials)
    assert_same_scores(read_scores(exp), expected_scores)
    metrics = read_metrics(exp)
    assert metrics["tic"] is None
    assert metrics["targets"] + metrics["nontargets"] == len(listed_trials)
    assert (
        "trial list"
        in run("--trials", tmp_path / "trials", "--set", "svm.impostors=enrolled", status=2).stderr
    )


def test_sweep_shares_archives_and_writes_comparison(spkid, corpus, exp, tmp_path):
    result = spkid(
        "sweep",
        "gmm-svm",
        "--corpus",
        corpus,
        "--exp",
        exp,
        "--grid",
        "svm.kernel=linear,rbf",
        *SMALL_UBM_OPTIONS,
    )
    assert result.stderr.count("ubm.h5 done") == 1
    assert result.stderr.count("models.h5 done") == 2
    assert "svm.kernel=rbf" in result.stdout
    assert (exp / "report.html").exists()
    table = spkid("compare", *exp.glob("svm*"), "--format", "csv", "--out", tmp_path / "out").stdout
    assert len(table.strip().splitlines()) == 3
    assert (tmp_path / "out/det.png").exists()
    assert (
        "holds an experiment"
        in spkid("compare", *exp.glob("svm*"), "--out", exp / "svm.kernel=rbf", status=2).stderr
    )


def test_clean_retains_archive_overriding_itself(run, spkid, exp):
    run(until="train-ubm")
    spkid("adapt", "--exp", exp, "--ubm", exp / "ubm.h5")
    spkid("clean", exp)
    assert (exp / "ubm.h5").exists()


def test_shared_svm_holds_out_same_cohort(run, exp):
    run("--set", "norm.method=z")
    standalone_scores = read_scores(exp)
    shutil.rmtree(exp)
    run("--set", "norm.method=z", "--set", "scorer=tiebreak")
    run("--set", "norm.method=z")
    assert_same_scores(read_scores(exp), standalone_scores)


def test_renamed_project_directory_remains_usable(spkid, corpus, tmp_path):
    old = tmp_path / "old"
    new = tmp_path / "new"
    shutil.copytree(corpus.parent, old / "voices")
    spkid(
        "sweep",
        "gmm-svm",
        "gmm-ubm",
        "--corpus",
        old / "voices",
        "--exp",
        old / "sweep",
        *SMALL_UBM_OPTIONS,
        "-q",
    )
    old.rename(new)
    table = spkid("compare", new / "sweep").stdout
    assert "gmm-ubm" in table
    assert spkid("compare", *(new / "sweep").glob("[!.]*")).stdout == table
    assert list_built_archives(spkid("evaluate", "--exp", new / "sweep/gmm-svm")) == {"corpus"}
    assert "stale" not in spkid("status", "--exp", new / "sweep/gmm-svm").stdout
    spkid("export", "--exp", new / "sweep/gmm-svm", new / "model.h5")
    assert not old.exists()
    shutil.copytree(new, old, symlinks=True)
    before = set((new / "sweep/store").iterdir())
    spkid("train-ubm", "--exp", old / "sweep/gmm-svm", "--set", "ubm.gaussians=4")
    assert str(new) not in (old / "sweep/gmm-svm/config.yaml").read_text()
    assert set((new / "sweep/store").iterdir()) == before
