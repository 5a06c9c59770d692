"""The memory that a training declares, against its measured peak."""

import tracemalloc

import numpy as np
import pytest

from spkid.arrays import make_text_column
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.models.gmm.ubm import Ubm
from spkid.models.subspace.ivector import IvectorExtractor
from spkid.scoring.plda import PldaBackend
from spkid.scoring.projection import EmbeddingProjection
from tests.in_memory import InMemoryPasses
from tests.mixtures import make_random_gmm

ROW_COUNT = 700


def make_data(**shapes):
    """Return a table of random float32 columns, whose rows have these shapes."""
    rng = np.random.default_rng(0)
    columns = {name: rng.random((ROW_COUNT, *shape), np.float32) for name, shape in shapes.items()}
    return Data.from_columns(
        columns | {"speaker": make_text_column(str(row % 70) for row in range(ROW_COUNT))}
    )


def measure_peak_bytes(method, data):
    method.train_in_passes(data, InMemoryPasses())  # This imports and fills caches.
    tracemalloc.start()
    try:
        method.train_in_passes(data, InMemoryPasses())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ivector_training_memory_bytes_near_peak():
    config = load_config("ivector-kaldi", ["ubm.gaussians=128", "ivector.rank=100"])
    ubm = Ubm(config, params=make_random_gmm(128, 72).to_arrays())
    extractor = IvectorExtractor(config, {Ubm: ubm})
    peak_bytes = measure_peak_bytes(extractor, make_data(counts=[128], sums=[128, 72]))
    assert 0.5 < extractor.training_memory_bytes / peak_bytes < 2


@pytest.mark.parametrize("transforms", [["nap=50"], ["pca=100", "lda=50"]])
def test_projection_training_memory_bytes_near_peak(transforms):
    overrides = [f"projection.{override}" for override in ["nap=0", f"utterances={ROW_COUNT}", *transforms]]
    projection = EmbeddingProjection(
        load_config("gmm-svm", ["ubm.gaussians=128", "features.cepstra=24", *overrides])
    )
    assert (
        0.5 < projection.training_memory_bytes / measure_peak_bytes(projection, make_data(raw=[128 * 48])) < 2
    )


def test_plda_training_memory_bytes_near_peak():
    backend = PldaBackend(
        load_config("ivector-kaldi", ["ivector.rank=300", "projection.lda=0", "plda.passes=2"])
    )
    assert 0.5 < backend.training_memory_bytes / measure_peak_bytes(backend, make_data(vectors=[300])) < 2
