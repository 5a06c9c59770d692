"""Runs on the one-node Slurm of scripts/slurm-node.sh, whose config SPKID_TEST_SLURM_CONF names."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.experiment.phone_adaptation.test_experiment import SMALL_OVERRIDES, generate_sentences
from tests.runs import SMALL_UBM_OPTIONS, assert_same_scores, read_scores, read_until, start_command
from tests.spoken import write_corpus

SLURM_OPTIONS = ["--executor", "slurm", "--set", "cluster.shards=2"]
HOLD_OPTIONS = ["--set", "cluster.sbatch.hold="]


@pytest.fixture
def slurm(monkeypatch):
    if not os.environ.get("SPKID_TEST_SLURM_CONF"):
        pytest.skip("SPKID_TEST_SLURM_CONF is not set")
    monkeypatch.setenv("SLURM_CONF", os.environ["SPKID_TEST_SLURM_CONF"])


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def query_job_states(job):
    return set(
        run_slurm_command("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").split()
    )


def start_held_extraction(run, exp):
    """Return a driver process that waits for a held job array, and the array's ID."""
    run(until="extract-feats")
    (exp / "feats-background.h5").resolve().unlink()
    process = start_command("extract-feats", "--exp", exp, *SLURM_OPTIONS, *HOLD_OPTIONS)
    return process, re.search(r"as job (\d+)", read_until(process, "sent to Slurm"))[1]


def test_all_passes_run_on_slurm_and_match_local_scores(slurm, run, exp, expected_scores, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "999999")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1")
    stderr = run(
        *SLURM_OPTIONS, "--set", "cluster.stages.train-svm={cpus: 2, time: '7', sbatch: {comment: mine}}"
    ).stderr
    assert set(re.findall(r"(\S+) sent to Slurm", stderr)) == set(re.findall(r"(\S+) done in", stderr))
    assert_same_scores(read_scores(exp), expected_scores)
    job = run_slurm_command(
        "scontrol", "show", "job", re.search(r"backend.h5 sent to Slurm as job (\d+)", stderr)[1]
    )
    assert all(part in job for part in ("NumCPUs=2", "TimeLimit=00:07:00", "Comment=mine"))


def test_cancelled_job_reported_and_resubmitted_alone(slurm, run, spkid, exp):
    process, job = start_held_extraction(run, exp)
    assert "running" in spkid("status", exp).stdout
    run_slurm_command("scancel", f"{job}_1")
    subprocess.run(["scontrol", "release", job], capture_output=True)  # This fails for the cancelled task.
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 2
    assert f"job {job}_1 was cancelled; log: {exp}" in stderr
    assert "was cancelled" in spkid("status", exp).stdout
    assert "with 1 task" in spkid("extract-feats", "--exp", exp, *SLURM_OPTIONS).stderr.splitlines()[0]


@pytest.fixture
def orphaned_job(slurm, run, exp):
    """The ID of a held array of two tasks, whose driver was killed."""
    process, job = start_held_extraction(run, exp)
    process.kill()
    process.communicate()
    yield job
    subprocess.run(["scancel", job], capture_output=True)


def wait_for_final_states(job, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while query_job_states(job) & {"PENDING", "RUNNING", "COMPLETING"} and time.monotonic() < deadline:
        time.sleep(0.2)
    return query_job_states(job)


def test_restarted_driver_waits_for_queued_jobs(orphaned_job, run, exp, expected_scores):
    process = start_command("extract-feats", "--exp", exp, *SLURM_OPTIONS, *HOLD_OPTIONS)
    assert f"is still in Slurm as job {orphaned_job}, with 2 task" in read_until(process, "Slurm as job")
    run_slurm_command("scontrol", "release", orphaned_job)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "sent to Slurm" not in stderr, stderr
    assert wait_for_final_states(orphaned_job) == {"COMPLETED"}
    run("--executor", "local")
    assert_same_scores(read_scores(exp), expected_scores)


def test_restarted_driver_resubmits_only_ended_tasks(orphaned_job, exp):
    run_slurm_command("scancel", f"{orphaned_job}_1")
    process = start_command("extract-feats", "--exp", exp, *SLURM_OPTIONS, *HOLD_OPTIONS)
    new_job, task_count = re.search(r"job (\d+), with (\d+)", read_until(process, "sent to Slurm")).groups()
    assert task_count == "1"
    run_slurm_command("scontrol", "release", f"{orphaned_job}_0,{new_job}")
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0, stderr


def test_restart_with_other_resources_cancels_queued_jobs(orphaned_job, spkid, exp):
    stderr = spkid("extract-feats", "--exp", exp, *SLURM_OPTIONS, "--set", "cluster.time=9").stderr
    assert "the `cluster` keys have changed" in stderr
    assert "with 2 task" in stderr
    assert query_job_states(orphaned_job) == {"CANCELLED"}


def test_queued_jobs_skip_work_after_local_restart(orphaned_job, spkid, exp):
    spkid("extract-feats", "--exp", exp, "--executor", "local")
    run_slurm_command("scontrol", "release", orphaned_job)
    assert wait_for_final_states(orphaned_job) == {"COMPLETED"}
    assert not list(exp.rglob("*.parts"))


def test_ctrl_c_cancels_only_jobs_of_run(slurm, run, exp, request):
    # A shell starts a background job with Ctrl-C ignored, and the run would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    other = run_slurm_command("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    process, job = start_held_extraction(run, exp)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert (process.returncode, query_job_states(job), query_job_states(other)) == (
        130,
        {"CANCELLED"},
        {"PENDING"},
    )
    run_slurm_command("scancel", other)


def test_failed_job_reports_cause_and_log(slurm, run):
    run(until="extract-feats")
    stderr = run(*SLURM_OPTIONS, "--set", "ubm.gaussians=9000", status=2).stderr
    assert "The largest that works is" in stderr
    assert Path(stderr.split("log: ")[1].strip()).is_file()


def test_job_timeout_reported(slurm, run, tmp_path):
    (tmp_path / "wav.scp").write_text("".join(f"{name} sleep 600 |\n" for name in "abcd"))
    (tmp_path / "utt2spk").write_text("a 1\nb 1\nc 2\nd 2\n")
    stderr = run(
        *SLURM_OPTIONS, "--set", "cluster.time=1", "--allow-commands", corpus=tmp_path, status=2
    ).stderr
    assert "ran out of time; raise cluster.time; log: " in stderr


def test_job_out_of_memory_reported(slurm, run):
    run(until="extract-feats")
    stderr = run(
        *SLURM_OPTIONS,
        "--set",
        "cluster.memory=20M",
        "--set",
        "ubm.start_passes=100",
        "--set",
        "ubm.gaussians=512",
        status=2,
    ).stderr
    assert "memory" in stderr
    assert "log: " in stderr


@pytest.mark.parametrize(
    ("override", "message"), [("partition=none-such", "refused"), ("time=9-0", "never start")]
)
def test_unschedulable_job_rejected(slurm, run, override, message):
    assert message in run("--set", f"cluster.{override}", status=2).stderr


def test_missing_slurm_never_falls_back_to_local(spkid, corpus, exp, monkeypatch):
    monkeypatch.setenv("PATH", "")
    stderr = spkid(
        "run", "gmm-svm", "--corpus", corpus, "--exp", exp, *SMALL_UBM_OPTIONS, *SLURM_OPTIONS, status=2
    ).stderr
    assert "PATH does not have sbatch, squeue" in stderr
    assert not list(exp.rglob("*.h5"))


def test_memory_option_and_inherited_variables(slurm, run, monkeypatch):
    for name, value in {"SQUEUE_USERS": "nobody", "SBATCH_JOB_NAME": "mine", "SBATCH_TIMELIMIT": "9"}.items():
        monkeypatch.setenv(name, value)
    stderr = run(*SLURM_OPTIONS, "--set", "cluster.sbatch.mem-per-cpu=900", until="prepare-data").stderr
    job = run_slurm_command("scontrol", "show", "job", re.search(r"as job (\d+)", stderr)[1])
    assert all(part in job for part in ("MinMemoryCPU=900M", "JobName=spkid-", "TimeLimit=04:00:00"))


def test_phone_adaptation_matches_local_table(slurm, spkid, tmp_path):
    corpus = write_corpus(tmp_path, list(generate_sentences()))
    command = "adapt-phones", "--corpus", corpus, *(f"--set={override}" for override in SMALL_OVERRIDES)
    local_result = spkid(*command, "--exp", tmp_path / "local")
    slurm_result = spkid(
        *command, "--exp", tmp_path / "slurm", "--executor", "slurm", "--set", "cluster.shards=1"
    )
    assert "phone-errors.h5 sent to Slurm" in slurm_result.stderr
    assert "MLES" in slurm_result.stdout
    assert slurm_result.stdout == local_result.stdout


def test_plugin_runs_on_nodes(slurm, corpus, tmp_path):
    variables = {
        "SPKID_PLUGINS": str(Path(__file__).parents[1] / "counted.py"),
        "COUNTED": str(tmp_path / "counted"),
    }
    overrides = "vector=counted", "scorer=cosine", "cluster.shards=1", "cluster.memory=1G"
    settings = [f"--set={override}" for override in overrides]
    path_options = "--corpus", corpus, "--exp", tmp_path / "exp", "--until", "extract-feats"
    process = start_command("run", "gmm-ubm", *path_options, *settings, env=os.environ | variables)
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    # All roles are submitted as one pass.
    assert stderr.rindex("sent to Slurm") < stderr.index("done in", stderr.index("extract-feats"))
    assert len((tmp_path / "counted").read_text().split()) == 180
