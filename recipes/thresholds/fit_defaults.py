"""Derive the default calibration of decisions from the calibrations of several exported models.

usage: fit_defaults.py OUT.json MODEL.h5...
The models need two sizes of UBM and two numbers of training speakers. Those with fewer speakers give only
the dependence of the means on that number.
"""

import sys
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from spkid import Model
from spkid.inference.thresholds.calibration import (
    DefaultCalibration,
    compute_ubm_terms,
    convert_training_quality,
)
from spkid.models.gmm.ubm import Ubm

DECIMALS = 3


def round_values(values):
    return np.round(values, DECIMALS).tolist()


def average_fields(items):
    """Return a struct whose numbers are the means of those of the structs `items`."""
    if not isinstance(items[0], msgspec.Struct):
        return round_values(np.mean(items, axis=0))
    return type(items[0])(*map(average_fields, zip(*map(msgspec.structs.astuple, items))))


def compute_ubm_means(domain, log_seconds):
    """Return the mean divergence and likelihood deficit of enrollments of this duration."""
    shortness = domain.max_log_seconds - log_seconds
    return domain.means[0] + domain.divergence_slope * shortness, domain.means[1]


def main(output_path, *model_paths):
    models = list(map(Model, model_paths))
    speaker_counts = np.array([len(set(model.contents.training_recordings["speaker"])) for model in models])
    component_counts = [model.ubm_system.get_method(Ubm).gmm.component_count for model in models]
    ubm_terms = np.array(list(map(compute_ubm_terms, component_counts, speaker_counts)))
    is_full = speaker_counts == speaker_counts.max()
    full_models = list(compress(models, is_full))
    calibrations = [model.calibration for model in full_models]
    mean = average_fields(calibrations)
    ubm_means = [compute_ubm_means(model.calibration.domain, mean.domain.max_log_seconds) for model in models]
    ubm_weights = np.linalg.lstsq(ubm_terms, ubm_means)[0]
    # A mean that is too high would accept more impostors, so the fit is lowered to the lowest model.
    ubm_weights[0] += (ubm_means - ubm_terms @ ubm_weights).min(0)
    log_scales = np.log([(item.domain.deviations[0], item.offset_slope) for item in calibrations])
    terms_without_speakers = ubm_terms[is_full] * [1, 1, 0]
    quantiles = [convert_training_quality(model.contents.metadata.training_quality) for model in full_models]
    defaults = DefaultCalibration(
        mean,
        min_deviations=round_values(np.min([item.domain.deviations for item in calibrations], axis=0)),
        ubm_weights=round_values(ubm_weights),
        log_scale_weights=round_values(np.linalg.lstsq(terms_without_speakers, log_scales)[0]),
        quantile_gaps=round_values(np.mean(quantiles, axis=0) - mean.domain.means[2:]),
    )
    Path(output_path).write_bytes(msgspec.json.format(msgspec.json.encode(defaults)) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
