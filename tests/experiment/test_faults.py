"""Kills, full disks, corrupt archives, concurrent runs and missing shards."""

import resource
import signal

import pytest

from spkid.engine import builder
from spkid.experiment.directory import ExperimentDirectory
from spkid.models.gmm import ubm
from tests.runs import (
    SMALL_UBM_OPTIONS,
    assert_same_scores,
    list_built_archives,
    read_scores,
    read_until,
    start_command,
)


def test_killed_run_resumes_with_same_scores(spkid, corpus, exp, expected_scores):
    command = ["run", "gmm-svm", "--corpus", corpus, "--exp", exp, *SMALL_UBM_OPTIONS]
    for log_line in ("feats-enrol.h5 done", "pass 2", "projection.h5 done", "scores.h5 done"):
        with start_command(*command) as process:
            read_until(process, log_line)
            process.kill()
        assert "running" not in spkid("status", exp).stdout
    spkid(*command)
    assert read_scores(exp) == expected_scores
    assert not list(exp.rglob("*.partial"))


def test_training_resumes_from_last_finished_pass(run, spkid, exp, expected_scores, monkeypatch):
    accumulate_statistics = ubm._accumulate_batch_statistics
    means_per_call = []
    is_first_run = True

    def interrupt_second_pass(gmm, *arguments):
        means_per_call.append(gmm.means.tobytes())
        if is_first_run and len(set(means_per_call)) == 2:
            raise KeyboardInterrupt
        return accumulate_statistics(gmm, *arguments)

    monkeypatch.setattr(builder, "MIN_SECONDS_TO_CHECKPOINT", 0)
    monkeypatch.setattr(ubm, "_accumulate_batch_statistics", interrupt_second_pass)
    run(status=130)
    assert "ubm.h5" in next(line for line in spkid("status", exp).stdout.splitlines() if "failed" in line)
    second_pass_means = means_per_call[-1]
    means_per_call.clear()
    is_first_run = False
    run()
    assert set(means_per_call) == {second_pass_means}
    assert read_scores(exp) == expected_scores


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize("extension", ["npz", "ark", "h5"])
def test_embed_on_full_disk_leaves_no_file(run, spkid, corpus, exp, tmp_path, extension):
    run(until="evaluate")
    model = tmp_path / "model.h5"
    spkid("export", "--exp", exp, model)
    process = start_command(
        "embed", model, corpus, "--out", tmp_path / f"out/v.{extension}", preexec_fn=limit_file_size
    )
    messages = process.communicate()[1]
    assert process.returncode == 2
    assert f"v.{extension}: File too large" in messages
    assert not list((tmp_path / "out").iterdir())


def test_full_disk_reported_and_results_preserved(run, corpus, exp):
    run(until="evaluate")
    before = {path: path.read_bytes() for path in exp.iterdir() if path.is_file()}
    process = start_command(
        "extract-feats", "--exp", exp, "--set", "features.cepstra=20", preexec_fn=limit_file_size
    )
    messages = process.communicate()[1]
    assert process.returncode == 2
    assert "File too large" in messages
    assert "Traceback" not in messages
    for path, content in before.items():
        assert path.suffix == ".h5" or path.read_bytes() == content
    assert not list(exp.rglob("*.partial"))


def test_truncated_archive_reported_and_rebuilt_after_deletion(run, exp, expected_scores):
    run(until="train-ubm")
    archive = (exp / "ubm.h5").resolve()
    archive.write_bytes(archive.read_bytes()[:3000])
    assert f"{archive} is cut short" in run(status=2).stderr
    archive.unlink()
    run()
    assert read_scores(exp) == expected_scores


def test_concurrent_run_in_same_directory_rejected(run, exp):
    with ExperimentDirectory(exp).acquire_lock():
        assert "Another spkid is running" in run(status=2).stderr


def test_concurrent_runs_share_cache(corpus, tmp_path, expected_scores):
    options = "--corpus", corpus, "--cache", tmp_path / "cache", "--until", "score", *SMALL_UBM_OPTIONS
    processes = [start_command("run", "gmm-svm", *options, "--exp", tmp_path / name) for name in "ab"]
    messages = [process.communicate()[1] for process in processes]
    assert "".join(messages).count("ubm.h5 done") == 1
    assert read_scores(tmp_path / "a") == read_scores(tmp_path / "b") == expected_scores


@pytest.mark.parametrize("name", ["config.yaml", "scores.txt", "ubm.h5", "report.html", "roc.pdf"])
def test_user_file_never_overwritten(run, exp, name):
    exp.mkdir()
    (exp / name).write_text("mine")
    assert name in run(until="evaluate", status=2).stderr
    assert (exp / name).read_text() == "mine"


def test_failed_config_not_saved(run, exp):
    run()
    saved = (exp / "config.yaml").read_text()
    run("--set", "projection.nap=9000", status=2)
    assert (exp / "config.yaml").read_text() == saved


@pytest.mark.parametrize("count", [2, 5])
def test_shards_merged_and_missing_shards_reported(run, spkid, exp, expected_scores, count):
    run(until="prepare-data")
    for number in range(2, count + 1):
        spkid("extract-feats", "--exp", exp, "--shard", f"{number}/{count}")
    assert f"lacks 1 of its {count} shards: 1/{count}" in spkid("train-ubm", "--exp", exp, status=2).stderr
    spkid("extract-feats", "--exp", exp, "--shard", f"1/{count}")
    assert "ubm" in list_built_archives(spkid("train-ubm", "--exp", exp))
    for stage in ("adapt", "make-supervectors", "train-svm", "score"):
        for number in range(1, count + 1):
            spkid(stage, "--exp", exp, "--shard", f"{number}/{count}")
    spkid("evaluate", "--exp", exp)
    assert_same_scores(read_scores(exp), expected_scores)
    assert not list(exp.rglob("*.parts"))
