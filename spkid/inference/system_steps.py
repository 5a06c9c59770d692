"""Running a system's steps on one recording, in memory."""

from collections.abc import Sequence

import msgspec
import numpy as np

from spkid.arrays import Array, Batch
from spkid.core.data import Data
from spkid.core.settings import GeneralSettings
from spkid.errors import NoSpeech
from spkid.inference.recording import Recording, make_recording_table
from spkid.inference.scorer_capabilities import ClassifiesSpeech
from spkid.models.neural.extractor import Neural
from spkid.systems.chain import StepSequence, apply_step
from spkid.systems.system import System

NOT_SPEECH_MESSAGE = "it is not speech, but mostly silence, noise, tones or music"

FrontEndCache = dict[bytes, Data]
"""The outputs of the untrained steps for one recording, which the systems of a fusion share."""


def split_at_pooling(system: System) -> tuple[StepSequence, StepSequence]:
    """Return the steps that take recordings one by one, and the rest, from the first that pools a speaker."""
    index = next(
        (index for index, step in enumerate(system.steps) if step.pools_enrollment), len(system.steps)
    )
    return system.steps[:index], system.steps[index:]


def apply_steps(steps: StepSequence, data: Data, cache: FrontEndCache | None = None) -> Data:
    """Return `data` with the columns that `steps` write. `cache` is read and updated."""
    cache = {} if cache is None else cache
    key = data.column("sound").tobytes() if "sound" in data.sources else b""
    is_untrained = True
    for step in steps:
        key += msgspec.json.encode([step.name, step.settings, step.config[GeneralSettings].seed])
        is_untrained = is_untrained and not (step.learns or step.dependencies)
        if is_untrained and key in cache:
            data = cache[key]
            continue
        data = data.with_columns(apply_step(step, data.read()))
        if is_untrained:
            cache[key] = data
    return data


def _make_not_speech_error(recording_name: str) -> NoSpeech:
    return NoSpeech(f"{recording_name}: {NOT_SPEECH_MESSAGE}")


def check_is_speech(system: System, batch: Batch, recording_name: str) -> None:
    """Raise `NoSpeech` if the scorer has a speech classifier, and that rejects the first row of `batch`."""
    if isinstance(system.scorer, ClassifiesSpeech) and not system.scorer.classify_speech(batch)[0]:
        raise _make_not_speech_error(recording_name)


def get_batch_size(system: System) -> int:
    """Return how many windows the network of `system` takes at a time: 1, unless it runs on a GPU."""
    return system.get_method(Neural).batch_size if Neural in system else 1


def extract_embedding(system: System, recording: Recording, require_speech: bool = False) -> Array:
    """Return the result of `extract_embeddings` for one recording, or raise its error."""
    (result,) = extract_embeddings(system, [recording], require_speech)
    if isinstance(result, NoSpeech):
        raise result
    return result


def extract_embeddings(
    system: System, recordings: Sequence[Recording], require_speech: bool = False
) -> list[Array | NoSpeech]:
    """Return the embedding [D] of each recording, as the scorer of `system` compares it.

    With `require_speech`, a recording that the scorer's speech classifier rejects gets an error instead.
    """
    batch = apply_steps(system.steps, make_recording_table(recordings)).read()
    results: list[Array | NoSpeech] = list(system.scorer.get_embeddings(batch))
    if require_speech and isinstance(system.scorer, ClassifiesSpeech):
        for row in np.flatnonzero(~system.scorer.classify_speech(batch)).tolist():
            results[row] = _make_not_speech_error(recordings[row].name)
    return results
