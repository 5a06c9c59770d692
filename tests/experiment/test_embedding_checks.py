"""Embeddings of extreme magnitude, and plug-ins that return invalid arrays."""

import numpy as np
import pytest

from spkid import SpkidError, group_vectors, run
from spkid.arrays import normalize_length
from tests.runs import assert_same_scores, read_manifest_rows, read_scores

PLUGIN = """
import numpy as np
from spkid.plugin import Backend, NoSettings, Vector

class Faulty(Vector[NoSettings]):
    name = "faulty"
    reads = ("seconds",)

    def apply(self, batch):
        raw = np.random.default_rng(0).normal(size=(len(batch["seconds"]), 8))
        return {"raw": EXPRESSION}

class Flat(Backend[NoSettings]):
    name = "flat"

    def enrol_one(self, utterances):
        return {"mean": utterances["vectors"].mean(0)}

    def score(self, models, tests):
        return tests["vectors"] @ models["mean"][0]
"""


pytestmark = pytest.mark.usefixtures("fresh_registry")


@pytest.fixture
def run_scaled(corpus, tmp_path):
    """Return the scores of external embeddings that are multiplied by `scale`."""
    names = [row["utterance"] for row in read_manifest_rows(corpus)]
    embeddings = np.random.default_rng(0).normal(size=(len(names), 8))

    def run_experiment(scale, settings):
        path = tmp_path / f"{scale}.npz"
        np.savez(path, **dict(zip(names, embeddings * scale)))
        config = tmp_path / "config.yaml"
        config.write_text(f"vector: external\nexternal: {{path: {path}}}")
        run(config, corpus, tmp_path / f"exp{scale}", settings)
        return read_scores(tmp_path / f"exp{scale}")

    return run_experiment


@pytest.mark.parametrize("scale, dtype", [(1e20, "f4"), (1e-25, "f4"), (1e200, "f8"), (1e-200, "f8")])
def test_normalize_length_scale_invariant(scale, dtype):
    vectors = np.array([[3 * scale, -4 * scale], [3, -4], [0, 0]], dtype)
    normalized = normalize_length(vectors)
    np.testing.assert_allclose(normalized, [[0.6, -0.8], [0.6, -0.8], [0, 0]], atol=1e-6)
    assert normalized.dtype == dtype


@pytest.mark.parametrize("scale", [1e20, 1e-25, 1e60, 1e-60])
def test_group_vectors_scale_invariant(scale):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(3, 192)).repeat([5, 4, 3], 0) + 0.3 * rng.normal(size=(12, 192))
    speakers = group_vectors("pretrained", dict(enumerate(embeddings * scale))).speakers
    assert list(speakers.values()) == ["speaker1"] * 5 + ["speaker2"] * 4 + ["speaker3"] * 3


@pytest.mark.parametrize(
    "settings",
    [{"scorer": "cosine"}, {"scorer": "plda", "projection.standardise": True, "projection.nap": 2}],
)
def test_scores_scale_invariant_within_limits(run_scaled, settings):
    expected_scores = run_scaled(1, settings)
    for scale in 1e14, 1e-14:
        assert_same_scores(run_scaled(scale, settings), expected_scores)


@pytest.mark.parametrize(
    "scale, settings, message",
    [
        (1e20, {}, "external gave embeddings whose largest absolute value"),
        (1e-25, {}, "external gave embeddings whose largest absolute value"),
        (1e-60, {}, "too small for float32"),
        (1e-12, {"projection.unit_length": False}, "embeddings of external reach the back end"),
    ],
)
def test_extreme_external_embeddings_rejected(run_scaled, scale, settings, message):
    with pytest.raises(SpkidError, match=message):
        run_scaled(scale, settings)


@pytest.mark.parametrize(
    "expression, scorer, message",
    [
        ("raw * np.nan", "cosine", "faulty gave NaN"),
        ("raw * 1e20", "cosine", "faulty gave embeddings whose largest"),
        ("raw[:, 0]", "cosine", "faulty must give `raw` as a numeric matrix"),
        ("raw[:, :1]", "cosine", "faulty gave embeddings of dimension 1"),
        ("raw", "flat", "flat must give its scores as a matrix"),
    ],
)
def test_invalid_plugin_output_error_names_plugin(corpus, tmp_path, monkeypatch, expression, scorer, message):
    (tmp_path / "faulty.py").write_text(PLUGIN.replace("EXPRESSION", expression))
    (tmp_path / "config.yaml").write_text(f"vector: faulty\nscorer: {scorer}")
    monkeypatch.setenv("SPKID_PLUGINS", str(tmp_path / "faulty.py"))
    with pytest.raises(SpkidError, match=message):
        run(tmp_path / "config.yaml", corpus, tmp_path / "exp")
