"""Config sections, their keys, and the `Config` that holds them."""

import logging
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

import msgspec

from spkid.device import DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE, Device, DeviceName, resolve_device
from spkid.errors import SpkidError

log = logging.getLogger(__name__)

UP_TO_PREFIX = "up to "
Size = int | str
"""`256` is exactly that size, or an error; `up to 256` is reduced to what a small corpus supports."""


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A config section. Declare each key as `name: Annotated[type, doc("Its meaning.", ge=0)] = default`."""

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect given the section's other values, each with the reason."""
        return {}

    def _mark_unused_if(self, condition: object, reason: str, *keys: str) -> dict[str, str]:
        return dict.fromkeys(keys if condition else (), reason)


def doc(meaning: str, **bounds: Any) -> msgspec.Meta:
    """Annotate a key with its help text, and with numeric `bounds` (`ge`, `gt`, `le`, `lt`).

    msgspec allows no bounds on a union or a tuple, so they go in `extra`. `config/values.py` applies them
    to each number.
    """
    return msgspec.Meta(description=meaning, extra=bounds)


def get_max_size(size: Size) -> int:
    """Return the number in `size`: 256 for both `256` and `up to 256`."""
    return size if isinstance(size, int) else int(size.removeprefix(UP_TO_PREFIX))


def fit_size(size: Size, supported: int, key: str, because: str) -> int:
    """Return the size to use when the data supports at most `supported`.

    An exact `size` above that is an error. Messages name the config `key`, and give `because` as the reason.
    """
    requested = get_max_size(size)
    if requested <= supported:
        return requested
    if isinstance(size, int):
        raise SpkidError(
            f"{key} is {size}, but {because}. The largest that works is {supported}; "
            f"set that, or '{UP_TO_PREFIX}{size}'."
        )
    log.info("Made smaller to fit the corpus: %s is %d, not %d, as %s.", key, supported, requested, because)
    return supported


class GeneralSettings(Section, frozen=True):
    """The choice of system."""

    description: Annotated[str, doc("A one-line description of this config.")] = ""
    seed: Annotated[int, doc("The seed of every random number generator.", ge=0, lt=2**32)] = 0
    vector: Annotated[str, doc("The embedding extractor, if the scorer takes embeddings.")] = "supervector"
    scorer: Annotated[str, doc("The back end or frame-level scorer, which enrolls and scores.")] = "svm"
    optional: Annotated[
        bool, doc("In a fusion, omit this system unless all speakers repeat the same phrases.")
    ] = False
    device: Annotated[
        DeviceName, doc("Where networks, GMM statistics and i-vectors are computed; auto prefers a GPU.")
    ] = "auto"
    batch_size: Annotated[
        int,
        doc("Windows per batch on a GPU; it also scales the other blocks there.", ge=1, le=MAX_BATCH_SIZE),
    ] = DEFAULT_BATCH_SIZE


DEVICE_KEYS = ("device", "batch_size")
"""The keys of `GeneralSettings` that change only rounding. No cache key or model file has them."""


@dataclass(frozen=True)
class Config:
    """Validated settings, indexed by section class. `systems` holds the members of a fusion, by name."""

    sections: dict[type[Section], Section] = field(default_factory=dict)
    systems: dict[str, Config] = field(default_factory=dict)
    user_keys: dict[str, str] = field(default_factory=dict)
    """The dotted keys that the user set, each with its location: a file and line, or a `--set` option."""

    def __getitem__[S: Section](self, section: type[S]) -> S:
        return cast(S, self.sections.get(section) or section())

    @property
    def device(self) -> Device:
        """The device that the keys select in this process."""
        return resolve_device(self[GeneralSettings].device, self[GeneralSettings].batch_size)

    def with_values(self, section: type[Section], **values: Any) -> Config:
        """Return a copy in which these keys of `section` are replaced."""
        replacement = msgspec.structs.replace(self[section], **values)
        return Config({**self.sections, section: replacement}, self.systems, self.user_keys)
