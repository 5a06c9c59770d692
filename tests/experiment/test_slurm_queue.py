"""Slurm behaviour that one node without accounting cannot show, with mocks that follow Slurm's manuals."""

import pytest

from spkid.config.load import load_config
from spkid.engine import slurm
from spkid.engine.slurm_queue import SlurmQueue
from spkid.errors import SpkidError


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """A function that installs mock Slurm programs. Each appends its arguments to the file `calls`."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def install_programs(squeue_output):
        outputs = {"squeue": squeue_output, "scancel": "", "srun": "", "sbatch": "Submitted batch job 7"}
        for name, output in outputs.items():
            script = f'#!/bin/sh\necho {name} "$@" >> {tmp_path}/calls\necho "{output}"\n'
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)

    return install_programs


@pytest.mark.parametrize(
    "reason",
    [
        "QOSMaxJobsPerUserLimit",
        "QOSMaxNodePerUserLimit",
        "QOSGrpCPUMinutesLimit",
        "MaxMemoryPerAccount",
        "AssocGrpCpuLimit",
        "PartitionNodeLimit",
    ],
)
def test_temporary_pending_reason_warns_once(mock_slurm, caplog, reason):
    mock_slurm(f"7_0 PENDING {reason}")
    queue = SlurmQueue("name", {})
    assert queue.query_states() == queue.query_states() == {"7_0": "PENDING"}
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize(
    "reason",
    [
        "QOSMaxWallDurationPerJobLimit",
        "QOSMaxMemoryPerNode",
        "AssocMaxCpuPerJobLimit",
        "InvalidQOS",
        "QOSMinCpuNotSatisfied",
        "QOSMinGRES",
        "QOSMinMemory",
        "QOSMinNode",
        "QOSMinBilling",
        "QOSMinLicense",
        "MaxMemPerLimit",
        "ReservationDeleted",
        "Job's QOS not permitted to use this partition",
    ],
)
def test_permanent_pending_reason_raises(mock_slurm, reason):
    mock_slurm(f"7_0 PENDING {reason}")
    with pytest.raises(SpkidError, match=f"never start job 7 .{reason}"):
        SlurmQueue("name", {}).query_states()


@pytest.mark.parametrize("source", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS", "config"])
def test_all_commands_address_same_cluster(mock_slurm, tmp_path, monkeypatch, source):
    mock_slurm("CLUSTER: far\n7_0 RUNNING None")
    monkeypatch.setenv(source, "far")
    queue = SlurmQueue("name", {"clusters": "far"} if source == "config" else {})
    assert queue.options["clusters"] == "far"
    assert queue.query_states() == {"7_0": "RUNNING"}
    queue.cancel_jobs()
    assert (tmp_path / "calls").read_text().count("--clusters=far") == 2


@pytest.mark.parametrize("program", ["sbatch", "squeue", "scancel", "srun"])
def test_missing_slurm_program_reported(mock_slurm, run, tmp_path, monkeypatch, program):
    mock_slurm("")
    (tmp_path / program).unlink()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert f"PATH does not have {program}. " in run("--executor", "slurm", status=2).stderr


def test_preempted_job_reported(mock_slurm, run, monkeypatch):
    monkeypatch.setitem(slurm.GRACE_SECONDS, "PREEMPTED", 0)
    mock_slurm("7_0 PREEMPTED None\n7 PREEMPTED None")
    assert "was preempted" in run("--executor", "slurm", status=2).stderr


@pytest.mark.parametrize(
    "override", ['partition="a\\nb"', 'sbatch={"a\\nb": c}', 'stages.score.time="1\\nb"']
)
def test_cluster_value_with_newline_rejected(override):
    with pytest.raises(SpkidError, match="is not"):
        load_config("gmm-svm", [f"cluster.{override}"])
