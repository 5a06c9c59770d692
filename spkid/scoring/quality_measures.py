"""Quality measures of both sides of a trial, for quality-aware calibration (QMF; Thienpondt et al., 2021).

One side's measures are columns by name, with a row for each speaker model or test. `group_indices`
[utterances] assigns each utterance to such a row.
"""

import logging
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from spkid.arrays import MIN_ACCURATE_NORM, Array, Arrays, Batch
from spkid.audio.framing import split_into_frames
from spkid.audio.waveform import Waveform
from spkid.core.method import NoSettings, Step
from spkid.features.postprocessing import estimate_snr_db, make_energy_vad
from spkid.features.settings import FeatureSettings
from spkid.ragged_offsets import RaggedOffsets
from spkid.scoring.calibration import train_calibration

log = logging.getLogger(__name__)

MeasureName = Literal["duration", "snr", "norm", "cohort"]
MEASURE_NAMES: tuple[str, ...] = get_args(MeasureName)
MEASURE_NAMES_ARRAY = "measures"
"""The array of a trained calibration that names its measures. Without it, they are the `quality` column."""
FRAME_SECONDS = 0.025
MIN_FRAME_POWER = 1e-20
CLIPPED_FRACTIONS = (0, 0.01, 0.02, 0.05, 0.1, 0.25)
"""The fractions of each measure's values to clip at both ends, in the order in which they are tried."""


def measure_signal(waveform: Waveform) -> Array:
    """Return [2]: the speech duration in seconds and the SNR in dB, by the default front end's energy VAD."""
    frame_samples = round(FRAME_SECONDS * waveform.rate)
    frame_blocks = split_into_frames(
        waveform.blocks(waveform.rate), frame_samples, frame_samples, extends_dc=True
    )
    log_energies = np.log(np.concatenate([frames.var(1) for frames in frame_blocks]) + MIN_FRAME_POWER)
    defaults = FeatureSettings()
    vad = make_energy_vad(defaults.vad or np.inf, defaults.vad_margin)
    is_speech = vad.detect_activity(log_energies, is_audible=vad.find_audible_frames(log_energies))
    snr_db = estimate_snr_db(log_energies, RaggedOffsets([len(log_energies)]))[0]
    return np.array([is_speech.sum() * FRAME_SECONDS, snr_db], np.float32)


def compute_signal_measures(signal: Array, group_indices: Array) -> Arrays:
    """Return each group's log total `duration` and duration-weighted `snr`.

    `signal` [utterances, 2] has the rows of `measure_signal`.
    """
    seconds, snr_db = signal.T
    total_seconds = np.bincount(group_indices, seconds)
    return {
        "duration": np.log(total_seconds),
        "snr": np.bincount(group_indices, seconds * snr_db) / total_seconds,
    }


def compute_log_norms(embeddings: Array) -> Array:
    """Return the logarithm [N] of the L2 norm of `embeddings` [N, D]. Their scale only shifts it."""
    return np.log(np.maximum(np.linalg.norm(embeddings.astype(np.float64), axis=1), MIN_ACCURATE_NORM))


def compute_norm_measure(log_norms: Array, group_indices: Array) -> Arrays:
    """Return each group's mean of `log_norms` [utterances], as `norm`."""
    return {"norm": np.bincount(group_indices, log_norms) / np.bincount(group_indices)}


def get_cohort_measure(statistics: Batch) -> Arrays:
    """Return the mean cohort score in one side's Z-norm or T-norm `statistics` as `cohort`, if it has one."""
    name = "z_mean" if "z_mean" in statistics else "t_mean"
    return {"cohort": statistics[name]} if name in statistics else {}


def stack_measures(measures: Batch, names: Sequence[str], row_count: int) -> Array:
    """Return one side's matrix [`row_count`, names], with NaN for a name that `measures` lacks."""
    matrix = np.full((row_count, len(names)), np.nan)
    for index, name in enumerate(names):
        matrix[:, index] = measures.get(name, np.nan)
    return matrix


def compute_trial_quality(model_measures: Array, test_measures: Array) -> Array:
    """Return [..., 2 × measures]: each measure's minimum over the two sides, then each one's maximum.

    The sides [..., measures] broadcast, and their order does not matter. Where one side is NaN, as the
    cohort mean of a model is under T-norm, the other is both the minimum and the maximum.
    """
    extremes = [np.fmin(model_measures, test_measures), np.fmax(model_measures, test_measures)]
    return np.concatenate(extremes, axis=-1, dtype=np.float32)


def train_quality_calibration(
    scores: Array, quality: Array, is_target: Array, penalty: float, outlier_fraction: float = 0
) -> Arrays:
    """Return the result of `train_calibration` on the widest range of `quality` that keeps its terms.

    That function drops all quality terms unless the ratio rises with the score at every corner of the range.
    With eight measures, no trial is near most corners, and a single extreme value would decide.
    """
    for fraction in CLIPPED_FRACTIONS:
        clipped_quality = quality.clip(*np.quantile(quality, [fraction, 1 - fraction], axis=0))
        params = train_calibration(scores, clipped_quality, is_target, penalty, outlier_fraction)
        if params["weights"].reshape(1 + scores.shape[1], -1)[:, 1:].any():
            return params
    log.warning(
        "Warning: calibration omits all quality measures, as its %d target trials give no monotonic fit.",
        is_target.sum(),
    )
    return params


class SignalMeasurement(Step[NoSettings]):
    """Writes `signal`, the result of `measure_signal`. It runs beside a system, whatever its front end."""

    name = "signal"
    reads = ("waveform",)
    writes = ("signal",)
    runs_in_processes = True

    def apply(self, batch: Batch) -> Arrays:
        return {"signal": np.stack(list(map(measure_signal, batch["waveform"])))}
