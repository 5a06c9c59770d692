"""Back ends that train on accumulated statistics, against training in memory."""

import tracemalloc

import numpy as np
import pytest

from spkid.arrays import group_rows
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.models.linear_transforms import SpeakerStatistics
from spkid.scoring import accumulation
from spkid.scoring.plda import PldaBackend, train_plda
from spkid.scoring.projection import EmbeddingProjection
from tests.in_memory import InMemoryPasses
from tests.scoring.embeddings import simulate_embeddings


@pytest.fixture
def data(monkeypatch):
    """Shuffled embeddings in several blocks. The speakers have from one to five."""
    monkeypatch.setattr(accumulation, "SCATTER_BLOCK_SIZE", 50)
    embeddings, labels = simulate_embeddings(speaker_count=150, utterances_per_speaker=5)
    rows = np.random.default_rng(0).permutation(len(labels))[:400]
    return Data.from_columns({"raw": embeddings[rows], "vectors": embeddings[rows], "speaker": labels[rows]})


def make_config(*overrides):
    return load_config("pretrained", ["scorer=plda", *overrides])


def compute_projected_products(data, *overrides):
    """Return the inner products of the projected embeddings, which no axis's sign affects."""
    config = make_config(*(f"projection.{override}" for override in overrides))
    params = EmbeddingProjection(config).train_in_passes(data, InMemoryPasses())
    vectors = EmbeddingProjection(config, params=params).apply(data.read())["vectors"]
    return vectors @ vectors.T


def test_accumulate_speaker_statistics_matches_numpy(data):
    statistics = accumulation.accumulate_speaker_statistics(data, "raw", InMemoryPasses())
    embeddings = data.column("raw").astype(np.float64)
    speakers = [embeddings[rows] for rows in group_rows(data.column("speaker"))]
    np.testing.assert_allclose(statistics.mean, embeddings.mean(0))
    np.testing.assert_allclose(statistics.total_covariance, np.cov(embeddings.T, bias=True))
    deviations = np.concatenate([speaker - speaker.mean(0) for speaker in speakers if len(speaker) > 1])
    np.testing.assert_allclose(statistics.within_covariance, np.cov(deviations.T, bias=True))


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "standardise=1",
        "centre=0 lda=3",
        "wccn=1",
        "nap=2",
        "nap=2 soft_nap=1 pca=5 whiten=1 lda=4 wccn=1",
    ],
)
def test_projection_accumulated_matches_in_memory(data, overrides):
    accumulated = compute_projected_products(data, "utterances=10", *overrides.split())
    np.testing.assert_allclose(accumulated, compute_projected_products(data, *overrides.split()), atol=2e-4)


def test_plda_accumulated_matches_in_memory(data):
    params = PldaBackend(make_config()).train_in_passes(data, InMemoryPasses())
    statistics = SpeakerStatistics.from_embeddings(data.column("raw"), group_rows(data.column("speaker")))
    np.testing.assert_allclose(params["between"], train_plda(statistics, 10, 0.1).between, rtol=1e-4)


@pytest.mark.parametrize("method_class", [EmbeddingProjection, PldaBackend])
def test_training_memory_below_embedding_size(method_class):
    embeddings = np.random.default_rng(0).standard_normal((40_000, 128), np.float32)
    speakers = np.arange(len(embeddings)) % 100
    data = Data.from_columns({"raw": embeddings, "vectors": embeddings, "speaker": speakers})
    method = method_class(make_config("projection.lda=50"))
    tracemalloc.start()
    try:
        method.train_in_passes(data, InMemoryPasses())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < embeddings.nbytes / 3


@pytest.mark.parametrize(
    "method_class, override, utterance_count, has_new_key",
    [
        (EmbeddingProjection, "vector=neural", 5000, False),
        (EmbeddingProjection, "vector=neural", 5001, True),
        (EmbeddingProjection, "vector=supervector", 5001, False),
        (PldaBackend, "projection.lda=128", 1 << 19, False),
        (PldaBackend, "projection.lda=128", (1 << 19) + 1, True),
    ],
)
def test_training_cache_key_changes_only_above_sample_size(
    method_class, override, utterance_count, has_new_key
):
    method = method_class(make_config(override))
    assert bool(method.get_training_cache_settings(Data(utterance_count, {}))) == has_new_key
