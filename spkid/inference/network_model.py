"""A model that is only an ONNX network. It extracts embeddings, and has no back end or threshold."""

import os
from pathlib import Path

from spkid.audio.quality import QualityMeasures
from spkid.core.settings import Config, GeneralSettings
from spkid.errors import SpkidError
from spkid.inference.model import Model, ModelSource
from spkid.inference.model_file import ModelContents, ModelMetadata, compute_content_key
from spkid.models.neural.front_end import PRESETS
from spkid.models.neural.hub import HUB_PREFIX
from spkid.models.neural.settings import NeuralSettings, PresetName
from spkid.scoring.projection import ProjectionSettings
from spkid.systems.system import System

NETWORK_EXTENSION = ".onnx"


def load_embedding_model(
    source: ModelSource, preset: PresetName | None = None, whole_utterance: bool = False
) -> Model:
    """Return the model for `source`, which may also be the path of an ONNX file or an `hf:` name.

    `preset` and `whole_utterance` are the `neural` keys of such a network.
    """
    name = "" if isinstance(source, Model) else os.fspath(source)
    if name.startswith(HUB_PREFIX) or name.lower().endswith(NETWORK_EXTENSION):
        if preset is not None and preset not in PRESETS:
            raise SpkidError(f"Expected a preset of {' or '.join(PRESETS)}, got {preset!r}.")
        return build_network_model(NeuralSettings(name, preset=preset, whole_utterance=whole_utterance))
    if preset or whole_utterance:
        raise SpkidError(
            f"A preset and whole utterances are options for an {NETWORK_EXTENSION} file or an {HUB_PREFIX} "
            "name. A model file has its own settings."
        )
    return Model.from_source(source)


def build_network_model(settings: NeuralSettings) -> Model:
    """Return a closed-set model whose embeddings are the network's output, with no normalization."""
    sections = [
        GeneralSettings(vector="neural", scorer="cosine"),
        ProjectionSettings(learn_from="none", centre=False, unit_length=False),
        settings,
    ]
    systems = [System(Config({type(section): section for section in sections}))]
    metadata = ModelMetadata(
        key=compute_content_key(systems, {}),
        far=0,
        has_fusion=False,
        fusion_uses_quality=False,
        threshold_offset=0,
        min_speech_seconds=0,
        max_steadiness=1,
        training_quality=QualityMeasures._make([0] * len(QualityMeasures._fields)),
    )
    contents = ModelContents(systems, metadata, fusion={}, held_out_scores={}, training_recordings={})
    return Model.from_contents(contents, Path(settings.model))
