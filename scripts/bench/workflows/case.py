"""A row of the benchmark: a command, and the peer that it is compared with."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from scripts.bench.timing import SPKID

PEER_SCRIPT = Path(__file__).with_name("peers.py")


class Peer(NamedTuple):
    """A whole process that does the same job, or the part of it that no program can avoid."""

    name: str
    command: tuple[object, ...]

    @classmethod
    def from_script(cls, name: str, function_name: str, *arguments: object) -> Self:
        """Return the peer that calls a function of peers.py."""
        return cls(name, (sys.executable, "-P", PEER_SCRIPT, function_name, *arguments))

    @classmethod
    def from_spkid(cls, *arguments: object) -> Self:
        """Return the peer that is another command of spkid."""
        return cls(f"`{arguments[0]}`", (SPKID, *arguments))


class Case(NamedTuple):
    """`name` and `input_size` are Markdown, and `arguments` are those of `spkid`."""

    name: str
    input_size: str
    arguments: Sequence[object]
    peer: Peer
