"""The record of a pass's Slurm jobs, from which a restarted run finds those that are still in the queue."""

from pathlib import Path
from typing import Any, Self

import msgspec

from spkid.engine.shards import Shard
from spkid.formats.atomic import open_atomic


class SlurmTask(msgspec.Struct, frozen=True):
    """The Slurm job or array task that computes one shard."""

    job_id: str
    log_directory: str

    @property
    def paths(self) -> Any:
        """submitit's `JobPaths`: the task's log and pickle files."""
        from submitit.core.utils import JobPaths

        return JobPaths(self.log_directory, self.job_id)


class SlurmSubmission(msgspec.Struct, frozen=True):
    """The jobs of one pass. Its file exists while a run waits for them, and stays if that run is killed."""

    job_name: str
    options: dict[str, Any]
    """The sbatch options."""
    shard_count: int
    width: int | None
    """The maximum number of concurrent tasks."""
    tasks: dict[int, SlurmTask] = {}
    """By shard number. Empty until sbatch has returned the job IDs."""

    @classmethod
    def from_file(cls, path: Path) -> Self | None:
        """Read the record at `path`. Return None if it is missing or corrupt."""
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError, msgspec.DecodeError:
            return None

    def write_with_tasks(self, path: Path, tasks: dict[int, SlurmTask]) -> None:
        """Write the record to `path`, with `tasks` instead of its own."""
        with open_atomic(path) as file:
            file.write(msgspec.json.encode(msgspec.structs.replace(self, tasks=tasks)))

    def has_same_resources(self, other: SlurmSubmission) -> bool:
        """Return whether both request the same options, shard count and width."""
        return (self.options, self.shard_count, self.width) == (other.options, other.shard_count, other.width)


def get_submission_path(shard: Shard) -> Path:
    """Return the path of the record for the pass that `shard` belongs to."""
    return shard.corpus_pass.directory / "slurm.json"
