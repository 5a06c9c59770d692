"""The hyperparameters of diarization and grouping, which recipes/diarization fits."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from spkid.clustering.plda import SphericalPlda
from spkid.core.settings import Section, doc
from spkid.errors import raise_if_errors
from spkid.models.neural.extractor import Neural
from spkid.systems.system import System


class Hyperparameters(Section, frozen=True):
    """The defaults are those for a neural network's embeddings."""

    speech_threshold: Annotated[
        float, doc("The segmentation network's probability above which a frame is speech.", gt=0, lt=1)
    ] = 0.55
    overlap_threshold: Annotated[
        float, doc("Its probability above which a frame has two speakers.", gt=0, le=1)
    ] = 0.1
    segment_seconds: Annotated[
        float, doc("The duration above which a segment is split before it is embedded.", ge=0.5, le=30)
    ] = 2.0
    max_pause_seconds: Annotated[float, doc("The longest silence inside a turn.", ge=0, le=60)] = 1.1
    shared_variance: Annotated[
        float, doc("The fraction of a speaker's mean embedding that the others share.", ge=0, le=0.99)
    ] = 0.4
    drift_variance: Annotated[
        float, doc("The variance between long stretches of one speaker.", ge=0.001, le=10)
    ] = 0.075
    noise_seconds: Annotated[
        float, doc("The duration at which an embedding is half noise.", ge=0.01, le=1000)
    ] = 1.2
    effective_dimension: Annotated[
        float, doc("The number of independent dimensions, which scales the ratios.", ge=1, le=10_000)
    ] = 30.0
    merge_threshold: Annotated[
        float,
        doc("The log odds above which two clusters merge. Higher gives more speakers.", ge=-1e6, le=1e6),
    ] = -2.0
    small_speaker_penalty: Annotated[
        float,
        doc("The weight of the prior against a speaker with a small share of the speech.", ge=0, le=1e3),
    ] = 2.0
    change_penalty: Annotated[
        float, doc("The log odds against a speaker change where there is no pause.", ge=0, le=1e3)
    ] = 3.5
    group_threshold: Annotated[
        float, doc("The log odds above which `group` merges two clusters.", ge=-1e6, le=1e6)
    ] = 0.0

    @property
    def plda(self) -> SphericalPlda:
        return SphericalPlda(
            self.shared_variance, self.drift_variance, self.noise_seconds, self.effective_dimension
        )


TRAINED_HYPERPARAMETERS = Hyperparameters(
    segment_seconds=1.5,
    shared_variance=0.0,
    drift_variance=0.1,
    noise_seconds=12.5,
    effective_dimension=135.0,
    merge_threshold=3.0,
    small_speaker_penalty=3.0,
    change_penalty=1.5,
)
"""The defaults for a model without a neural network. They were fitted on supervectors."""


def find_neural_systems(systems: Sequence[System]) -> list[System]:
    """Return the text-independent `systems` whose embeddings come from a neural network."""
    return [
        system
        for system in systems
        if Neural in system and system.scorer.uses_embeddings and not system.scorer.uses_text
    ]


def resolve_hyperparameters(systems: Sequence[System], values: Mapping[str, object]) -> Hyperparameters:
    """Return the defaults for `systems`, updated with `values`, which are numbers or their text."""
    # These import PyYAML, which a verification does not need.
    from spkid.config.tree import ConfigEntry
    from spkid.config.values import convert_section

    defaults = Hyperparameters() if find_neural_systems(systems) else TRAINED_HYPERPARAMETERS
    entries = {
        name: ConfigEntry(str(value), f"{name}={value}")
        for name, value in {**msgspec.structs.asdict(defaults), **values}.items()
    }
    errors: list[str] = []
    hyperparameters = convert_section(Hyperparameters, ConfigEntry(entries, ""), "", errors)
    raise_if_errors("These hyperparameters are invalid:", errors)
    return hyperparameters
