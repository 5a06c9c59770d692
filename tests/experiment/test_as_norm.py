"""AS-norm, in experiments and exported models."""

from itertools import permutations

import numpy as np
import pytest

from spkid import Speakers, SpkidError, export, run
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.experiment.planning import scoring
from spkid.scoring.normalization import compute_cohort_statistics
from spkid.systems.system import System
from tests.networks import write_network
from tests.runs import assert_same_scores, read_scores, write_manifest

TOP_N = 4


@pytest.fixture
def run_as_norm(run_pairs, rows, tmp_path):
    """A function that returns the scores of `run_pairs` with AS-norm, whose cohort is a separate corpus."""
    cohort = write_manifest(tmp_path / "background.csv", [row for row in rows if row["role"] == "background"])
    base_settings = {"norm.method": "as", "norm.top": TOP_N, "data.background": [str(cohort)]}
    return lambda settings: run_pairs([], base_settings | settings)


def compute_as_norm(pairs, embeddings, rows, top_n):
    """Return the AS-norm of Matějka and others (2017) for cosine scores, with WeSpeaker's cohort."""
    background = {}
    for row in rows:
        if row["role"] == "background":
            background.setdefault(row["speaker"], []).append(embeddings[row["utterance"]])
    global_mean = np.concatenate(list(background.values())).mean(0)

    def compute_cosine(left, right):
        left, right = left - global_mean, right - global_mean
        return left @ right / np.linalg.norm(left) / np.linalg.norm(right)

    def standardize_score(side, other_side):
        cohort_scores = [compute_cosine(side, np.mean(speaker, 0)) for speaker in background.values()]
        top_scores = sorted(cohort_scores)[-top_n:]
        return (compute_cosine(side, other_side) - np.mean(top_scores)) / np.std(top_scores)

    return {
        pair: np.mean([standardize_score(*sides) for sides in permutations(map(embeddings.get, pair))])
        for pair in pairs
    }


@pytest.mark.parametrize("top_n, max_model_bytes", [(TOP_N, 1 << 29), (1000, 0)])
def test_as_norm_matches_formula(run_as_norm, embeddings, rows, top_n, max_model_bytes, caplog, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_IN_MEMORY_MODEL_BYTES", max_model_bytes)
    monkeypatch.setattr(scoring, "MODEL_BATCH_SIZE", 5)
    monkeypatch.setattr("spkid.scoring.normalization.SPEAKER_MEAN_BATCH_SIZE", 3)
    scores = run_as_norm({"norm.top": top_n})
    assert_same_scores(scores, compute_as_norm(scores, embeddings, rows, top_n))
    assert ("norm.top is 1000, but the cohort has only" in caplog.text) == (top_n == 1000)


@pytest.mark.parametrize("scorer", ["cosine", "angle", "euclidean", "plda"])
def test_as_norm_symmetric(run_as_norm, scorer, tmp_path, monkeypatch):
    settings = {"scorer": scorer, "projection.lda": 6}
    scores_with_shared_statistics = run_as_norm(settings)
    (tmp_path / "exp/scores.h5").resolve().unlink()
    (tmp_path / "exp/scores.txt").unlink()
    monkeypatch.setattr(scoring, "_has_symmetric_statistics", lambda system: False)
    scores = run_as_norm(settings)
    assert_same_scores(scores, {pair[::-1]: score for pair, score in scores.items()})
    assert_same_scores(scores_with_shared_statistics, scores)


def test_as_norm_with_unenrolled_tests(run_as_norm, embeddings, rows, tmp_path):
    lines = (tmp_path / "trials").read_text().splitlines()
    models = sorted({line.split()[1] for line in lines})[::3]
    (tmp_path / "trials").write_text("\n".join(line for line in lines if line.split()[1] in models))
    scores = run_as_norm({})
    assert_same_scores(scores, compute_as_norm(scores, embeddings, rows, TOP_N))


def test_find_equivalent_models_skips_models_of_several_utterances():
    enrollment = Data.from_columns({"model": np.array(["a", "a", "b"]), "sound": np.array([1, 2, 3])})
    tests = Data.from_columns({"sound": np.array([3, 1, 4])})
    assert scoring._find_equivalent_models(enrollment, tests, np.array(["a", "b"])).tolist() == [1, -1, -1]


def test_finished_run_reads_no_embeddings(run_as_norm, monkeypatch):
    expected = run_as_norm({})
    monkeypatch.delattr("spkid.formats.embeddings.read_vectors")
    assert run_as_norm({}) == expected


def test_as_norm_rejects_small_cohort(run_as_norm, rows, tmp_path):
    one_speaker = write_manifest(
        tmp_path / "one.csv", [row for row in rows if row["role"] == "background"][:2]
    )
    with pytest.raises(SpkidError, match="at least 3 background speakers for its cohort, got 1"):
        run_as_norm({"data.background": [str(one_speaker)]})


@pytest.mark.parametrize("config", ["gmm-svm", "gmm-ubm", "kfd", "dtw"])
def test_as_norm_rejects_asymmetric_scorer(config):
    with pytest.raises(SpkidError, match="norm.method=as needs a scorer that compares two embeddings"):
        System(load_config(config, ["norm.method=as"]))


def test_as_norm_exported_model_matches_experiment(corpus, rows, tmp_path):
    network_path = write_network(tmp_path / "n.onnx", framework="3d-speaker")
    settings = {"scorer": "cosine", "norm.method": "as", "norm.top": TOP_N, "neural.model": str(network_path)}
    run("pretrained", corpus, tmp_path / "exp", settings)
    speakers = Speakers(export(tmp_path / "exp", tmp_path / "model.h5"), tmp_path / "speakers.db")
    test = next(row for row in rows if row["role"] == "test")
    name = test["speaker"]
    speakers.enrol(name, [row["path"] for row in rows if (row["speaker"], row["role"]) == (name, "enrol")])
    expected_score = read_scores(tmp_path / "exp")[name, test["utterance"]]
    assert speakers.verify(name, test["path"]).score == pytest.approx(expected_score, abs=2e-3)


@pytest.mark.parametrize(
    "top_n, expected", [(2, (4, 1)), (3, (3, (8 / 3) ** 0.5)), (None, (3, (8 / 3) ** 0.5))]
)
def test_compute_cohort_statistics_ignores_nan(top_n, expected):
    statistics = compute_cohort_statistics(np.array([[np.nan, 1, 5, np.nan, 3]]), top_n)
    np.testing.assert_allclose(np.ravel(statistics), expected)
