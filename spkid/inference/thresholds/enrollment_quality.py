"""The `EnrollmentMeasures` of a speaker, from what a store keeps of their recordings."""

import math

import numpy as np

from spkid.arrays import Array
from spkid.inference.enrollment import EnrollmentFeatures, extract_enrollment_features
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.saved_embeddings import LoadedSpeech
from spkid.inference.thresholds.domain_distance import EnrollmentMeasures
from spkid.models.gmm.ubm import Ubm

MIN_DIVERGENCE = 1e-6


def _measure_ubm_distances(model: Model, features: EnrollmentFeatures) -> tuple[float, float]:
    """Return the log divergence and the log-likelihood deficit, or NaN for what `features` do not give."""
    if model.ubm_system is None:
        return math.nan, math.nan
    table = features.select_originals()[model.systems.index(model.ubm_system)]
    deficit = (
        float(np.average(table["deficit"], weights=table["seconds"])) if "deficit" in table else math.nan
    )
    gmm = model.ubm_system.get_method(Ubm).gmm
    if "counts" in table:
        counts = table["counts"].sum(0, dtype=np.float64)
    elif "frames" in table:
        counts = gmm.accumulate_statistics(np.concatenate(table["frames"], dtype=np.float32))["counts"]
    else:
        return math.nan, deficit
    is_occupied = counts > 0
    occupancy = counts[is_occupied] / counts.sum()
    divergence = float(occupancy @ np.log(occupancy / gmm.weights[is_occupied]))
    return math.log(max(divergence, MIN_DIVERGENCE)), deficit


def measure_enrollment(model: Model, features: EnrollmentFeatures) -> Array:
    """Return the `EnrollmentMeasures` of `features` as an array."""
    recordings = features.recordings
    channel_quality = recordings.get("channel", np.full((1, 3), np.nan))
    snr_db, crest_factor_db, decay_db = np.median(channel_quality, axis=0)
    return np.array(
        EnrollmentMeasures(
            *_measure_ubm_distances(model, features),
            -np.log(np.median(recordings["seconds"])),
            -snr_db,
            -crest_factor_db,
            -decay_db,
            np.log(recordings["seconds"].sum()),
        )
    )


def complete_measures(model: Model, measures: Array, test: LoadedSpeech) -> Array:
    """Return `measures` [..., measures] with the channel of `test` in place of an unknown enrollment channel.

    The offset is for impostors on the enrollment's channel, whose tests have the same measures.
    """
    if not (model.uses_offsets and isinstance(test, Recording)):
        return measures
    if not np.isnan(EnrollmentMeasures(*measures.T).negative_snr_db).any():
        return measures
    test_measures = EnrollmentMeasures(*measure_enrollment(model, extract_enrollment_features(model, [test])))
    # The divergence depends on the duration, so the test's would be too large.
    return np.where(np.isnan(measures), test_measures._replace(log_divergence=math.nan), measures)
