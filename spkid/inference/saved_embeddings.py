"""Embeddings that a model extracted earlier, in place of audio in an enrollment or a test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spkid.arrays import Array, Arrays, concatenate_batches, make_text_column
from spkid.errors import SpkidError
from spkid.features.augmentation import AugmentSettings
from spkid.formats.digests import compute_value_digest
from spkid.formats.tagged_embedding import get_model_key
from spkid.inference.enrollment import EnrollmentFeatures
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.scorer_capabilities import InvertsEmbeddings
from spkid.inference.system_steps import check_is_speech, split_at_pooling
from spkid.inference.trial_quality import get_measure_names


@dataclass(frozen=True)
class Embedding:
    """A `vector` from `Model.embed` or `spkid embed`, and the duration of its speech in `seconds`."""

    vector: Array
    seconds: float = 5.0
    name: ClassVar[str] = "the embedding"


LoadedSpeech = Recording | Embedding


def _check_embedding(embedding: Embedding) -> Array:
    """Return the vector as float32, or raise if it or its duration is invalid."""
    vector = np.asarray(embedding.vector, np.float32)
    if vector.ndim != 1 or not np.isfinite(vector).all() or not vector.any():
        raise SpkidError(
            f"An embedding must be a finite, nonzero vector, and this array has shape {vector.shape}. "
            "Give audio samples with their rate, as (samples, rate)."
        )
    if not 0 < embedding.seconds < math.inf:
        raise SpkidError(f"Expected an embedding's `seconds` above 0, got {embedding.seconds}.")
    return vector


def check_model_key(model: Model, vector: Array) -> None:
    """Raise `SpkidError` if `vector` is tagged with the key of another model than `model`."""
    if get_model_key(vector) not in (None, model.key):
        raise SpkidError(
            f"This embedding was extracted by another model than {model.path.name}. "
            "Use that model, or embed the audio again."
        )


def scores_one_embedding(model: Model) -> bool:
    """Return whether a recording's scores follow from its embedding and its duration."""
    scorer = model.systems[0].scorer
    reads_embedding = isinstance(scorer, InvertsEmbeddings) or scorer.reads in (("vectors",), ("raw",))
    return len(model.systems) == 1 and reads_embedding and not (scorer.uses_text or get_measure_names(model))


def convert_to_scorer_input(model: Model, embedding: Embedding) -> Arrays:
    """Return a table of one row with the columns that the scorer of `model` reads."""
    if not scores_one_embedding(model):
        raise SpkidError(f"{model.path.name} scores more than one embedding of a recording. Give the audio.")
    (system,) = model.systems
    scorer = system.scorer
    check_model_key(model, embedding.vector)
    vector = _check_embedding(embedding)
    if len(vector) != model.embedding_dim:
        raise SpkidError(
            f"Expected embedding dimension {model.embedding_dim} for {model.path.name}, got {len(vector)}. "
            "Give audio samples with their rate, as (samples, rate)."
        )
    seconds = np.array([embedding.seconds], float)
    if isinstance(scorer, InvertsEmbeddings):
        columns = scorer.invert_embeddings(vector[None], seconds)
    else:
        columns = {scorer.reads[0]: vector[None]}
    check_is_speech(system, columns, embedding.name)
    return columns | {"text": make_text_column([""]), "seconds": seconds}


def convert_to_enrollment_features(model: Model, embeddings: Sequence[Embedding]) -> EnrollmentFeatures:
    """Return the features that the audio of `embeddings` would give."""
    table = concatenate_batches([convert_to_scorer_input(model, embedding) for embedding in embeddings])
    (system,) = model.systems
    _, speaker_steps = split_at_pooling(system)
    if speaker_steps or system.config[AugmentSettings].enrolment:
        raise SpkidError(
            f"{model.path.name} enrolls a speaker from pooled statistics or augmented copies, not from "
            "embeddings. Give the audio."
        )
    digests = np.array([compute_value_digest(_check_embedding(item).tobytes()) for item in embeddings])
    return EnrollmentFeatures(
        {"opening": digests, "wave_digest": digests, "seconds": table["seconds"]}, [table]
    )
