"""The config's `neural:` section."""

from typing import Annotated, Literal

import msgspec

from spkid.core.settings import Section, doc

DEFAULT_MODEL = "campplus"
MAX_WHOLE_SECONDS = 300
"""The memory of a single pass is proportional to the duration."""

PresetName = Literal["wespeaker", "nemo"]


class BaseNeuralSettings(Section, frozen=True):
    """The settings that are part of every cache key and model content key. A new field changes those keys."""

    model: Annotated[
        str, doc("campplus, the path of an ONNX file, or hf:OWNER/REPOSITORY/FILE@REVISION.")
    ] = DEFAULT_MODEL
    input: Annotated[
        Literal["auto", "frames", "transposed", "waveform"],
        doc("Input layout: Kaldi fbank as [1, frames, filters] or [1, filters, frames], or [1, samples]."),
    ] = "auto"
    rate: Annotated[int | None, doc("Input sample rate in Hz; null for auto.", ge=4000, le=96000)] = None
    samples: Annotated[
        Literal["auto", "float", "int16"], doc("Sample scale: a full scale of 1, or of 32,768.")
    ] = "auto"
    filters: Annotated[int, doc("Number of mel bins.", ge=2, le=256)] = 80
    window: Annotated[Literal["auto", "povey", "hamming"], doc("Window function of the fbank.")] = "auto"
    normalise: Annotated[Literal["none", "mean"], doc("Subtract each mel bin's mean over time (CMN).")] = (
        "mean"
    )
    exact: Annotated[bool, doc("Compute in float32, even where bfloat16 or int16 is faster.")] = False

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, each with the reason."""
        fbank_keys = ("filters", "window", "normalise")
        return self._mark_unused_if(self.input == "waveform", "neural.input is waveform", *fbank_keys)


class OutputNeuralSettings(BaseNeuralSettings, frozen=True):
    """The settings that are part of those keys if `output` is set."""

    output: Annotated[
        str | None, doc("The name of the output that holds the embedding; null if there is only one output.")
    ] = None


class WholeUtteranceNeuralSettings(OutputNeuralSettings, frozen=True):
    """The settings that are part of those keys if `whole_utterance` is set."""

    whole_utterance: Annotated[
        bool,
        doc(f"Embed up to {MAX_WHOLE_SECONDS} s in one pass, with no windows, pause removal or gain."),
    ] = False


class NeuralSettings(WholeUtteranceNeuralSettings, frozen=True):
    """Speaker embeddings from a pretrained ONNX network. `auto` follows the preset, or the metadata."""

    preset: Annotated[
        PresetName | None, doc("The toolkit that exported the network, if it has no metadata.")
    ] = None

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, each with the reason."""
        nemo_keys = self._mark_unused_if(
            self.preset == "nemo", "neural.preset is nemo", "window", "normalise"
        )
        return super().find_unused_keys() | nemo_keys


def select_hashed_settings(settings: NeuralSettings) -> BaseNeuralSettings:
    """Return `settings` without its trailing unset fields, so that a new field changes no existing key."""
    if settings.preset:
        return settings
    hashed_class = BaseNeuralSettings
    if settings.whole_utterance:
        hashed_class = WholeUtteranceNeuralSettings
    elif settings.output is not None:
        hashed_class = OutputNeuralSettings
    return msgspec.convert(settings, hashed_class, from_attributes=True)
