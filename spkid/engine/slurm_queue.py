"""Queries and cancels the Slurm jobs of one name, on the cluster that they were submitted to."""

import logging
import os
import re
import subprocess
from collections.abc import Iterable
from typing import Any

from spkid.errors import SpkidError

log = logging.getLogger(__name__)

PERMANENT_REASON_PATTERN = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|Job's (account|QOS) not permitted .*|DependencyNeverSatisfied|ReservationDeleted|MaxMemPerLimit"
    r"|(Assoc|QOS)(Max\w*Per(Job|Node)\w*|Min\w+)"
)
"""Pending reasons for a request that can never be met. Others clear when jobs end or nodes return."""
ROUTINE_REASONS = ("None", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime", "Prolog", "Cleaning")
"""Pending reasons that need no warning."""
VARIABLE_SUFFIXES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
"""For each option whose SBATCH_ variable is not its name in upper case."""
RESERVED_OPTIONS = ("job-name", "array", "output", "error", "wait")
"""The sbatch options that spkid and submitit control."""
MEMORY_VARIABLES = {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}


class SlurmQueue:
    """The jobs called `job_name`. They must be submitted with its `options` and `environment`."""

    def __init__(self, job_name: str, options: dict[str, Any]) -> None:
        self.job_name = job_name
        self.options = {key: value for key, value in options.items() if key != "job-name"}
        configured_clusters = [self.options.pop(key, None) for key in ("clusters", "cluster", "M")]
        inherited_clusters = map(os.environ.get, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"))
        clusters = next(filter(None, [*configured_clusters, *inherited_clusters]), None)
        self._cluster_arguments = [f"--clusters={clusters}"] if clusters else []
        if clusters:
            self.options["clusters"] = clusters
        self.environment = _make_environment(self.options)
        self._reported_reasons = set(ROUTINE_REASONS)

    def cancel_jobs(self) -> None:
        """Cancel all jobs of this name."""
        self._run_command("scancel", f"--name={self.job_name}")

    def query_states(self) -> dict[str, str] | None:
        """Return the state of each job that Slurm still lists, by ID; None if the controller does not answer.

        Raises `SpkidError` if a job can never start, and warns once about any other unusual pending reason.
        """
        format_arguments = "--noheader", "--array", "--all", "--states=all", "--format=%i %T %r"
        result = self._run_command("squeue", *format_arguments, f"--name={self.job_name}")
        if result.returncode:
            log.warning("squeue failed; trying again: %s", result.stderr.strip())
            return None
        rows = re.findall(r"^(\d\S*) (\S+) ?(.*)$", result.stdout, re.M)
        array_id_by_reason = {
            reason: job_id.partition("_")[0] for job_id, state, reason in rows if state == "PENDING"
        }
        for reason in array_id_by_reason.keys() - self._reported_reasons:
            array_id = array_id_by_reason[reason]
            if PERMANENT_REASON_PATTERN.fullmatch(reason):
                raise SpkidError(
                    f"Slurm will never start job {array_id} ({reason}). Change the `cluster` keys."
                )
            log.warning("Job %s is waiting. Slurm gives the reason %s; Ctrl-C cancels it.", array_id, reason)
            self._reported_reasons.add(reason)
        return {job_id: state for job_id, state, _ in rows}

    def _run_command(self, *command: str) -> subprocess.CompletedProcess[str]:
        arguments = [*command, *self._cluster_arguments]
        return subprocess.run(arguments, capture_output=True, text=True, env=self.environment)


def _make_environment(options: Iterable[str]) -> dict[str, str]:
    """Return the environment for Slurm's commands.

    It omits the variables that would override one of `options`, hide a job from squeue, or describe an
    enclosing job.
    """
    excluded = {"OMP_NUM_THREADS"}
    for option in (*options, *RESERVED_OPTIONS):
        excluded.add("SBATCH_" + VARIABLE_SUFFIXES.get(option, option.upper().replace("-", "_")))
    if excluded & MEMORY_VARIABLES:
        excluded |= MEMORY_VARIABLES
    excluded |= {name for name in os.environ if name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))}
    excluded -= {"SLURM_CONF", "SLURM_CONF_SERVER"}
    return {name: value for name, value in os.environ.items() if name not in excluded}
