"""The quality measures of a model's calibration, for its speaker models and test recordings."""

from collections.abc import Sequence

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.scoring.prefixes import add_prefix, select_by_prefix
from spkid.scoring.quality_measures import (
    MEASURE_NAMES_ARRAY,
    compute_log_norms,
    compute_norm_measure,
    compute_signal_measures,
    compute_trial_quality,
    get_cohort_measure,
    measure_signal,
    stack_measures,
)
from spkid.systems.measure_sources import find_cohort_system, find_embedding_system

MEASURE_PREFIX = "quality."
"""The prefix of a measure's column in the first table of a speaker model."""


def get_measure_names(model: Model) -> list[str]:
    """Return the measures that the model's calibration takes of both sides of a trial."""
    fusion = model.contents.fusion
    has_measures = model.contents.metadata.has_fusion and MEASURE_NAMES_ARRAY in fusion
    return fusion[MEASURE_NAMES_ARRAY].tolist() if has_measures else []


def compute_signal_column(model: Model, recording: Recording) -> Arrays:
    """Return the column `signal` [1, 2] for `recording`, or no column if the model does not need it."""
    if {"duration", "snr"}.isdisjoint(get_measure_names(model)):
        return {}
    return {"signal": measure_signal(recording.waveform)[None]}


def compute_speaker_measures(model: Model, signal: Array | None, outputs: Sequence[Batch]) -> Arrays:
    """Return the columns that a speaker model has for its measures.

    `signal` is [recordings, 2], and `outputs` has the enrollment after each system's steps.
    """
    return add_prefix(MEASURE_PREFIX, _measure_side(model, signal, outputs))


def compute_quality(model: Model, speaker_models: Sequence[Batch], outputs: Sequence[Batch]) -> Array | None:
    """Return the quality input of `apply_calibration` for one test's `outputs` against each speaker.

    A measure that neither side has, such as the SNR of saved embeddings, gets the training trials' mean.
    """
    fusion = model.contents.fusion
    if MEASURE_NAMES_ARRAY not in fusion:
        if not model.contents.metadata.fusion_uses_quality:
            return None
        return next((test["quality"] for test in outputs if "quality" in test), None)
    names = get_measure_names(model)
    model_measures = select_by_prefix(MEASURE_PREFIX, speaker_models[0])
    test_measures = _measure_side(model, outputs[0].get("signal"), outputs)
    if "cohort" in names and (index := find_cohort_system(model.systems)) is not None:
        model_measures |= get_cohort_measure(speaker_models[index])
        test_measures |= get_cohort_measure(
            model.systems[index].norm.compute_t_norm_statistics(outputs[index])
        )
    quality = compute_trial_quality(
        stack_measures(model_measures, names, len(speaker_models[0]["model"])),
        stack_measures(test_measures, names, 1),
    )
    return np.where(np.isnan(quality), fusion["quality_mean"], quality)


def _measure_side(model: Model, signal: Array | None, outputs: Sequence[Batch]) -> Arrays:
    """Return one row of the measures that do not depend on the cohort."""
    measures = {} if signal is None else compute_signal_measures(signal, np.zeros(len(signal), int))
    if "norm" in get_measure_names(model) and (index := find_embedding_system(model.systems)) is not None:
        log_norms = compute_log_norms(outputs[index]["raw"])
        measures |= compute_norm_measure(log_norms, np.zeros(len(log_norms), int))
    return measures
