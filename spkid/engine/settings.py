"""The config's `cluster` section."""

import re
from typing import Annotated, Literal

from spkid.core.settings import Section, doc
from spkid.stage_names import STAGES

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
"""Mutually exclusive options of sbatch."""


def normalize_option_name(key: str) -> str:
    """Return an sbatch option's name without leading dashes, and with `-` for `_`."""
    return key.lstrip("-").replace("_", "-")


class SlurmResources(Section, frozen=True):
    """The resources that Slurm jobs request."""

    partition: Annotated[str | None, doc("The Slurm partition.")] = None
    account: Annotated[str | None, doc("The Slurm account to charge.")] = None
    time: Annotated[str | None, doc("A job's time limit, in sbatch's format; null for 4 hours.")] = None
    memory: Annotated[str | None, doc("Memory per job, such as 8G; null for 4G.")] = None
    cpus: Annotated[int | None, doc("CPUs per job; null for --jobs, or else 1.", ge=1)] = None
    gpus: Annotated[
        int | None, doc("1 requests a GPU for each job, as --gres=gpu:1; null or 0 for none.", ge=0, le=1)
    ] = None
    shards: Annotated[
        int | None, doc("Maximum number of jobs per pass (Kaldi's --nj); null for 32.", ge=1, le=1000)
    ] = None
    width: Annotated[
        int | None, doc("Maximum number of concurrent tasks of a job array; null for no limit.", ge=1)
    ] = None
    sbatch: Annotated[dict[str, str], doc("Any other sbatch options, as `qos: short`.")] = {}

    def __post_init__(self) -> None:
        # Each value and key becomes part of a line in a shell script.
        for value in (self.partition, self.account, self.time, self.memory, *self.sbatch.values()):
            if not (value or "").isprintable():
                raise ValueError(f"a value must be one line of printable text, and {value!r} is not")
        for key in self.sbatch:
            if not re.fullmatch(r"-{0,2}[A-Za-z][\w-]*", key, re.ASCII):
                raise ValueError(f"sbatch takes the names of options, and {key!r} is not one")
        if self.memory and self.has_sbatch_memory_option:
            raise ValueError("give either memory or a memory option under sbatch, not both")

    @property
    def has_sbatch_memory_option(self) -> bool:
        """Whether `sbatch` has one of `MEMORY_OPTIONS`."""
        return any(normalize_option_name(key) in MEMORY_OPTIONS for key in self.sbatch)


class ClusterSettings(SlurmResources, frozen=True):
    """Where the passes over the corpus run. No key here changes a score."""

    executor: Annotated[
        Literal["auto", "local", "slurm"], doc("auto: Slurm if any other key here is set, else threads.")
    ] = "auto"
    stages: Annotated[
        dict[str, SlurmResources], doc("Per-stage overrides of the keys above, as `train-ubm: {cpus: 8}`.")
    ] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown_stages := sorted(set(self.stages) - set(STAGES)):
            raise ValueError(f"stages takes {', '.join(STAGES)}, not {', '.join(unknown_stages)}")

    def find_unused_keys(self) -> dict[str, str]:
        is_local = self.executor == "local"
        return self._mark_unused_if(is_local, "the executor is local", *SlurmResources.__struct_fields__)

    @property
    def uses_slurm(self) -> bool:
        """Whether the passes are submitted to Slurm."""
        return self.executor == "slurm" or (self.executor == "auto" and self != ClusterSettings())
