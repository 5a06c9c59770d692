"""The input that a network takes, from the `neural` settings, a toolkit's preset and the ONNX metadata."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError, format_error_list, raise_if_errors
from spkid.models.neural import filter_bank
from spkid.models.neural.nemo_features import compute_nemo_features
from spkid.models.neural.network import NetworkInfo
from spkid.models.neural.settings import NeuralSettings
from spkid.models.neural.windows import WINDOW_UNIT_SECONDS

PRESETS: dict[str, dict[str, Any]] = {
    "wespeaker": {"input": "frames", "rate": 16000, "samples": "int16", "window": "hamming"},
    "nemo": {
        "input": "transposed",
        "rate": 16000,
        "samples": "float",
        "window": "hann",
        "features": "nemo",
        "output": "embs",
    },
}
"""The fields of `FrontEnd` for each toolkit's own export."""
FRAMEWORK_SETTINGS: dict[str, dict[str, Any]] = {
    "3d-speaker": {"input": "frames", "rate": 16000, "samples": "float", "window": "povey"},
    "wespeaker": PRESETS["wespeaker"] | {"samples": "float"},
    "nemo": PRESETS["nemo"],
}
"""For each value of sherpa-onnx's metadata entry `framework`. The other entries override these settings."""
REQUIRED_NEMO_METADATA = {
    "window_type": "hann",
    "window_stride_ms": "10",
    "feature_normalize_type": "per_feature",
}
EXPORTED_MODEL_DEFAULTS = {"rate": 16000, "samples": "float", "window": "povey"}
"""What a model file was trained with, if neither its settings nor its network's metadata give a value."""
INPUT_CHOICES = {
    "input": "frames, transposed or waveform",
    "rate": "the sample rate in Hz",
    "samples": "float or int16",
    "window": "povey or hamming",
}


@dataclass(frozen=True)
class FrontEnd:
    """The keys of `NeuralSettings` that describe a network's input and output, without any `auto`."""

    input: str
    rate: int
    samples: str
    filters: int
    normalise: str
    window: str = "povey"
    output: str | None = None
    features: Literal["kaldi", "nemo"] = "kaldi"
    window_ms: int = 25
    """The frame length of NeMo's features."""

    @property
    def unit_rows(self) -> int:
        """The number of rows of `compute_input_rows` in one unit of a window."""
        rows_per_second = self.rate if self.input == "waveform" else 1 / filter_bank.HOP_SECONDS
        return round(WINDOW_UNIT_SECONDS * rows_per_second)

    @property
    def scale(self) -> int:
        """The full scale of the samples that the network expects."""
        return 2**15 if self.samples == "int16" else 1

    def compute_input_rows(self, samples: Array) -> Array:
        """Return the scaled `samples` [samples], or their features [frames, filters]."""
        samples = samples * np.float32(self.scale)
        if self.input == "waveform":
            return samples
        if self.features == "nemo":
            return compute_nemo_features(samples, self.rate, self.filters, self.window_ms)
        frames = filter_bank.compute_fbank(samples, self.rate, self.filters, self.window)
        if self.normalise == "mean":
            frames -= frames.mean(0)
        return frames


def resolve_front_end(settings: NeuralSettings, info: NetworkInfo, is_exported: bool) -> FrontEnd:
    """Replace each `auto` of `settings` with the network's value, or raise an error that lists what to set.

    `is_exported` is whether the settings come from a model file.
    """
    values: dict[str, Any] = {"filters": settings.filters, "normalise": settings.normalise}
    values |= EXPORTED_MODEL_DEFAULTS if is_exported else {}
    values |= _get_network_settings(settings, info)
    for key in (*INPUT_CHOICES, "output"):
        if getattr(settings, key) not in ("auto", None):
            values[key] = getattr(settings, key)
    unused_keys = settings.find_unused_keys()
    missing_keys = [key for key in INPUT_CHOICES if key not in values and key not in unused_keys]
    errors = [f"neural.{key}: {INPUT_CHOICES[key]}" for key in missing_keys]
    errors += find_output_errors(settings, info, is_exported)
    if not errors:
        return FrontEnd(**values)
    message = format_error_list(
        f"{settings.model} does not specify these settings. Set each of them:", errors
    )
    if missing_keys and settings.input != "waveform":
        message += (
            f"\nAlso check neural.filters={settings.filters} and neural.normalise={settings.normalise}. "
            f"For a toolkit's own export, set neural.preset or `embed --preset`: {' or '.join(PRESETS)}."
        )
    raise SpkidError(message)


def find_output_errors(settings: NeuralSettings, info: NetworkInfo, is_exported: bool) -> list[str]:
    """Return a message if `neural.output` is required and unset, or names no output of the network."""
    output = settings.output
    if output is None:
        output = _get_network_settings(settings, info).get("output")
    names = info.output_names
    # A model file without `output` was trained on the first output.
    if output in names or (output is None and (is_exported or len(names) <= 1)):
        return []
    actual = "" if output is None else f", not {output!r}"
    return [f"neural.output: the output that holds the embedding ({' or '.join(names)}){actual}"]


def _get_network_settings(settings: NeuralSettings, info: NetworkInfo) -> dict[str, Any]:
    """Return the fields of `FrontEnd` that the preset gives, overridden by those of the metadata."""
    metadata = info.metadata
    framework = metadata.get("framework", "")
    if settings.preset and framework in FRAMEWORK_SETTINGS and framework != settings.preset:
        raise SpkidError(
            f"The preset is {settings.preset}, but {settings.model} is from {framework}. Remove the preset."
        )
    values = dict(PRESETS[settings.preset] if settings.preset else FRAMEWORK_SETTINGS.get(framework, {}))
    if "normalize_samples" in metadata:
        values["samples"] = "int16" if metadata["normalize_samples"] == "0" else "float"
    integer_entries = {"sample_rate": "rate"}
    if framework == "nemo":
        raise_if_errors(
            f"The metadata of {settings.model} describes features that spkid does not compute:",
            [
                f"{entry}: expected {expected!r}, got {metadata[entry]!r}"
                for entry, expected in REQUIRED_NEMO_METADATA.items()
                if metadata.get(entry, expected) != expected
            ],
        )
        integer_entries |= {"feat_dim": "filters", "window_size_ms": "window_ms"}
    for entry, key in integer_entries.items():
        if entry in metadata:
            if not (metadata[entry].isdecimal() and int(metadata[entry])):
                raise SpkidError(
                    f"In the metadata of {settings.model}, {entry} must be a positive integer, "
                    f"got {metadata[entry]!r}."
                )
            values[key] = int(metadata[entry])
    return values
