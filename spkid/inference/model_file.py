"""The model file: an archive of trained systems, their metadata and their held-out scores."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from spkid import __version__
from spkid.arrays import Array, Batch
from spkid.audio.quality import QualityMeasures
from spkid.core.method import Method
from spkid.core.registry import get_built_in_methods, load_registry
from spkid.core.settings import DEVICE_KEYS, Config, GeneralSettings
from spkid.errors import SpkidError
from spkid.formats import migrations
from spkid.formats.archive import Archive, create_archive
from spkid.formats.atomic import remove_stale_partial_files
from spkid.formats.digests import compute_buffer_key
from spkid.formats.float16 import compress_large_arrays
from spkid.inference.hyperparameters import resolve_hyperparameters
from spkid.inference.thresholds.calibration import DecisionCalibration
from spkid.scoring.pretrained import PRETRAINED_MODEL_PATH
from spkid.systems.system import System

ARCHIVE_KIND = "model"
FORMAT_VERSION = 2
SHIPPED_MODEL_PATHS = {"pretrained": PRETRAINED_MODEL_PATH}
MAX_RELATIVE_ROUNDING_ERROR = 0.01


class ModelMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The scalar fields of a model file. `name=` gives a field's name in the file."""

    key: str
    """The identifier by which a speaker store recognizes its model."""
    far: float
    """The default false-accept rate."""
    has_fusion: bool = msgspec.field(name="calibrated")
    """Whether a logistic regression calibrates, and fuses, the systems' scores."""
    fusion_uses_quality: bool = msgspec.field(name="quality")
    threshold_offset: float = msgspec.field(name="rise")
    """The offset that the experiment's enrolled speakers needed; see `thresholds.store_offset`."""
    min_speech_seconds: float = msgspec.field(name="least_speech")
    max_steadiness: float = msgspec.field(name="most_steadiness")
    """The speech classifier's limit on spectral steadiness, fitted to the training audio."""
    training_quality: QualityMeasures = msgspec.field(name="usual")
    """A low quantile of each quality measure in the training audio."""
    calibration: DecisionCalibration | None = None
    """None if the scores are log-likelihood ratios, or the default calibration applies."""
    hyperparameters: dict[str, float] = {}
    """The fields of `Hyperparameters`. Any that the file lacks have their defaults."""


@dataclass(frozen=True)
class ModelContents:
    """All that a model file holds. Each group of arrays may be empty."""

    systems: list[System]
    metadata: ModelMetadata
    fusion: Batch
    """The parameters of `apply_calibration`."""
    held_out_scores: Batch
    """The scores `impostors` and `targets` of held-out trials, each in descending order."""
    training_recordings: Batch
    """The `speaker` and the digests of each training recording, and the speakers also `enrolled`."""

    def write_file(self, path: Path) -> None:
        """Write the contents atomically to `path`."""
        groups = {
            "fusion": self.fusion,
            "held_out": self.held_out_scores,
            "trained_on": self.training_recordings,
        }
        write_model(path, self.systems, msgspec.to_builtins(self.metadata), groups)


def resolve_model_path(model: str | os.PathLike[str]) -> Path:
    """Return the absolute path of `model`, which is a path or the name of a shipped model."""
    if isinstance(model, str) and model in SHIPPED_MODEL_PATHS:
        return SHIPPED_MODEL_PATHS[model]
    return Path(model).absolute()


def _describe_system(system: System) -> dict[str, Any]:
    methods = {
        method.name: {
            "version": method.version,
            "settings": msgspec.to_builtins(method.settings),
            "learnt": bool(method.export_params()),
        }
        for method in system.get_methods()
    }
    general = msgspec.to_builtins(system.config[GeneralSettings])
    return {"general": {key: general[key] for key in general if key not in DEVICE_KEYS}, "methods": methods}


def write_model(
    path: Path, systems: Sequence[System], attributes: Mapping[str, Any], groups: Mapping[str, Batch]
) -> None:
    """Write a model file atomically.

    `attributes` has the fields of `ModelMetadata`, under their names in the file. `groups` has `held_out`,
    and optionally `fusion` and `trained_on`.
    """
    hyperparameters = resolve_hyperparameters(systems, attributes.get("hyperparameters", {}))
    origin = {
        "kind": ARCHIVE_KIND,
        "model_version": FORMAT_VERSION,
        "spkid": __version__,
        **attributes,
        "hyperparameters": msgspec.to_builtins(hyperparameters),
        "systems": list(map(_describe_system, systems)),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_partial_files(path)
    with create_archive(path, origin) as writer:
        for index, system in enumerate(systems):
            for method in system.get_methods():
                params = compress_large_arrays(method.export_params())
                writer.write_arrays(params, f"systems/{index}/{method.name}")
        for name, arrays in groups.items():
            writer.write_arrays(arrays, name)


def read_model(path: Path) -> ModelContents:
    """Open the model file at `path`. Its arrays are read on first use."""
    origin = _read_origin(path)
    return ModelContents(
        systems=[_read_system(path, origin, index) for index in range(len(origin["systems"]))],
        metadata=msgspec.convert(origin, ModelMetadata),
        fusion=Archive(path, "fusion"),
        held_out_scores=Archive(path, "held_out"),
        training_recordings=Archive(path, "trained_on"),
    )


def _read_origin(path: Path) -> dict[str, Any]:
    origin = Archive(path).origin
    if origin.get("kind") != ARCHIVE_KIND:
        raise SpkidError(f"{path} is an archive of {origin.get('kind')}. `spkid export` makes a model.")
    if origin["model_version"] > FORMAT_VERSION:
        raise SpkidError(
            f"{path} has model version {origin['model_version']}, above {FORMAT_VERSION}: "
            "it needs a newer spkid."
        )
    return migrations.upgrade_model_origin(origin)


def _read_system(path: Path, origin: dict[str, Any], index: int) -> System:
    description = origin["systems"][index]
    saved_methods = description["methods"]
    classes = get_built_in_methods()
    if not saved_methods.keys() <= classes.keys():
        classes = load_registry()
    if unknown_names := ", ".join(name for name in saved_methods if name not in classes):
        raise SpkidError(
            f"{path} needs the method {unknown_names}. Install the plug-in that has it, or a newer spkid."
        )
    advice = f"{path} is from spkid {origin['spkid']}. Use that version, or export it again"
    changed_names = [
        name for name, saved in saved_methods.items() if classes[name].version != saved["version"]
    ]
    if changed_names:
        raise SpkidError(f"{advice}: this one computes {', '.join(changed_names)} differently.")
    sections = {GeneralSettings: description["general"]} | {
        classes[name].Settings: saved["settings"] for name, saved in saved_methods.items()
    }
    try:
        config = Config({section: msgspec.convert(values, section) for section, values in sections.items()})
    except msgspec.ValidationError as error:
        raise SpkidError(f"{advice}: {error}.") from None

    def open_params(method: Method[Any], _: object) -> Batch:
        has_params = saved_methods[method.name]["learnt"]
        return Archive(path, f"systems/{index}/{method.name}") if has_params else {}

    return System(config, open_params)


def _iterate_parameters(systems: Sequence[System], fusion: Batch) -> Iterator[tuple[bytes, Array]]:
    """Yield all that a speaker model or a score depends on, as pairs of exact bytes and floating values."""
    no_values = np.empty(0)
    methods = [method for system in systems for method in system.get_methods()]
    groups = [
        (
            [method.name, method.config[GeneralSettings].seed, method.settings],
            method.params if method.learns else {},
        )
        for method in methods
    ]
    for label, arrays in [*groups, ("fusion", fusion)]:
        yield msgspec.json.encode(label), no_values
        for name in sorted(arrays):
            array = np.asarray(arrays[name])
            for part in array if array.dtype == object else [array]:
                if part.dtype.kind == "f":
                    yield msgspec.json.encode([name, part.shape, None]), part
                else:
                    yield msgspec.json.encode([name, part.shape, part.tolist()]), no_values


def compute_content_key(systems: Sequence[System], fusion: Batch) -> str:
    """Return a hash of the settings and parameters of `systems` and of their `fusion`."""
    return compute_buffer_key(
        buffer
        for exact_bytes, values in _iterate_parameters(systems, fusion)
        for buffer in (exact_bytes, np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    )


def has_same_parameters(contents: ModelContents, systems: Sequence[System], fusion: Batch) -> bool:
    """Return whether `contents` has these parameters, up to the rounding of another CPU or thread count."""
    pairs = zip(_iterate_parameters(contents.systems, contents.fusion), _iterate_parameters(systems, fusion))
    return all(
        exact_bytes == other_bytes
        and np.linalg.norm(values - other_values) <= MAX_RELATIVE_ROUNDING_ERROR * np.linalg.norm(values)
        for (exact_bytes, values), (other_bytes, other_values) in pairs
    )
