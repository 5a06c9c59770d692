"""Extracting an embedding for each of many utterances."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from spkid.arrays import Array, Arrays, normalize_length
from spkid.errors import SpkidError, raise_combined_error
from spkid.formats.tagged_embedding import tag_embedding
from spkid.inference.batch.inputs import AudioInput, InputUtterance, list_utterances
from spkid.inference.batch.prefetch import iterate_batched_embeddings
from spkid.inference.model import Model, ModelSource
from spkid.inference.network_model import load_embedding_model
from spkid.inference.recording import Channel
from spkid.inference.recording_loop import AUDIO_ERRORS, map_recordings
from spkid.inference.system_steps import extract_embedding, get_batch_size
from spkid.models.neural.settings import PresetName
from spkid.parallel import use_threads

log = logging.getLogger(__name__)

MAX_MATRIX_VALUES = 2**28
"""The size of a matrix of embeddings that are compared with each other: 1 GiB in float32."""


@dataclass(frozen=True)
class Skipped:
    """A recording that could not be used, with the message and the `code` of its error."""

    audio: str
    error: str
    code: str


@dataclass(frozen=True)
class Embedded:
    """The embeddings by utterance name, and the recordings that were skipped."""

    vectors: Arrays
    skipped: list[Skipped]


def check_matrix_size(embedding_count: int, dim: int) -> None:
    """Raise `SpkidError` if so many embeddings of dimension `dim` exceed `MAX_MATRIX_VALUES`."""
    if embedding_count * dim > MAX_MATRIX_VALUES:
        raise SpkidError(
            f"At most {MAX_MATRIX_VALUES // dim:,} embeddings of dimension {dim:,} can be compared, got "
            f"{embedding_count:,}. Use the model `pretrained`, or fewer recordings."
        )


@dataclass
class BatchEmbeddingExtractor:
    """Extracts the embeddings of `utterances`. Unusable audio is listed in `skipped`."""

    model: Model
    utterances: Sequence[InputUtterance]
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def from_inputs(
        cls, model: ModelSource, inputs: Iterable[AudioInput], channel: Channel, needs_speakers: bool = False
    ) -> BatchEmbeddingExtractor:
        """Load `model`, and list the utterances of `inputs` as `list_utterances` does."""
        model = Model.from_source(model)
        model.get_embedding_system()  # Refuse a model without embeddings before any input is read.
        utterances, notes = list_utterances(inputs, channel, needs_speakers)
        for note in notes:
            log.info("%s", note)
        return cls(model, utterances)

    def iterate_embeddings(self, require_speech: bool = False) -> Iterator[tuple[InputUtterance, Array]]:
        """Yield each usable utterance with its embedding. Raise `SpkidError` if none is usable."""
        system = self.model.get_embedding_system()

        def embed_utterance(utterance: InputUtterance) -> Array:
            return extract_embedding(system, utterance.load_recording(), require_speech)

        errors = []
        if get_batch_size(system) > 1:
            results = iterate_batched_embeddings(system, self.utterances, require_speech)
        else:
            results = map_recordings(embed_utterance, self.utterances, AUDIO_ERRORS)
        for result, utterance in zip(results, self.utterances):
            if isinstance(result, SpkidError):
                errors.append(result)
                self.skipped.append(Skipped(str(utterance.clip), str(result), result.code))
            else:
                yield utterance, tag_embedding(result, self.model.key)
        if len(errors) == len(self.utterances):
            raise_combined_error("This audio cannot be used:", errors)

    def extract_normalized_matrix(self) -> tuple[list[InputUtterance], Array]:
        """Return the utterances that hold speech, and their length-normalized embeddings [utterances, D]."""
        utterances: list[InputUtterance] = []
        for utterance, embedding in self.iterate_embeddings(require_speech=True):
            if not utterances:
                check_matrix_size(len(self.utterances), len(embedding))
                matrix = np.empty((len(self.utterances), len(embedding)), np.float32)
            matrix[len(utterances)] = normalize_length(embedding)
            utterances.append(utterance)
        return utterances, matrix[: len(utterances)]


def embed(
    model: ModelSource,
    *audio: AudioInput,
    channel: Channel = None,
    jobs: int | None = None,
    preset: PresetName | None = None,
    whole_utterance: bool = False,
) -> Embedded:
    """Extract the embedding of each utterance in `audio`: recordings, directories, corpora or lists.

    `model` may also be an ONNX file or an `hf:` name, with the `neural` keys `preset` and `whole_utterance`.
    """
    model = load_embedding_model(model, preset, whole_utterance)
    extractor = BatchEmbeddingExtractor.from_inputs(model, audio, channel)
    with use_threads(jobs):
        embeddings = {utterance.name: embedding for utterance, embedding in extractor.iterate_embeddings()}
    return Embedded(embeddings, extractor.skipped)
