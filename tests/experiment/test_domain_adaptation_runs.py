"""Domain adaptation, in experiments and exported models."""

from itertools import combinations

import numpy as np
import pytest

from spkid import Speakers, SpkidError, export, run
from spkid.arrays import make_text_column
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.systems.chain import attach_step
from spkid.systems.system import System
from tests.in_memory import InMemoryPasses
from tests.networks import write_network
from tests.runs import assert_same_scores, read_manifest_rows, read_scores, write_manifest

DIM = 24


def simulate_role(role, speaker_count, utterance_count, seed):
    """Return embeddings. Outside the background, they have another mean and four more nuisance directions."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(speaker_count), utterance_count)
    embeddings = rng.normal(size=(speaker_count, DIM))[labels] + rng.normal(0, 0.7, (len(labels), DIM))
    if role != "background":
        embeddings[:, :4] += rng.normal(0, 3, (len(labels), 4))
        embeddings += 3
    speakers = make_text_column(f"{label * (role != 'adapt'):03}" for label in labels)
    columns = {"raw": embeddings.astype(np.float32), "speaker": speakers, "model": speakers}
    return Data.from_columns(columns | {"role": make_text_column([role] * len(labels))})


def compute_simulated_eer(*overrides):
    """Train a back end in memory, and return its equal error rate in the target domain."""
    roles = {"background": simulate_role("background", 200, 6, 0), "adapt": simulate_role("adapt", 100, 4, 1)}

    def apply_back_end_steps(steps, data):
        return attach_step(steps[-1], data) if "vectors" in steps[-1].writes else data

    def train_method(method, steps):
        if not method.learns:
            return {}
        method.adaptation_data = apply_back_end_steps(steps, roles["adapt"])
        return method.train_in_passes(apply_back_end_steps(steps, roles[method.trains_on]), InMemoryPasses())

    system = System(load_config("pretrained", overrides), train_method)
    evaluation = apply_back_end_steps(system.steps, simulate_role("enrol", 200, 2, 2))
    models = system.scorer.enrol_with_names(evaluation.read(np.arange(0, 400, 2)))
    scores = system.score(models, evaluation.read(np.arange(1, 400, 2)))
    targets = np.sort(scores.diagonal())
    false_accept_rates = (scores[~np.eye(200, dtype=bool)] >= targets[:, None]).mean(1)
    return np.maximum(false_accept_rates, np.arange(200) / 200).min()


def test_adaptation_lowers_eer_under_domain_shift():
    eers = {
        method: compute_simulated_eer("scorer=plda", f"domain.method={method}")
        for method in ("none", "mean", "coral", "coral+", "kaldi")
    }
    cosine_eers = [
        compute_simulated_eer("scorer=cosine", f"domain.method={name}") for name in ("none", "mean")
    ]
    assert cosine_eers[1] < 0.9 * cosine_eers[0]
    assert eers["mean"] < eers["none"]
    for method in ("coral", "coral+", "kaldi"):
        assert eers[method] < 0.6 * eers["mean"]


@pytest.fixture
def rows(rows):
    """The corpus, whose enrollment serves as the role adapt."""
    return [row | {"role": row["role"].replace("enrol", "adapt")} for row in rows]


def center_embeddings(embeddings, rows, role):
    """Return all `embeddings`, less the mean of those of `role`."""
    mean = np.mean([embeddings[row["utterance"]] for row in rows if row["role"] == role], 0)
    return {name: embedding - mean for name, embedding in embeddings.items()}


def compute_cosine(left, right):
    return left @ right / np.linalg.norm(left) / np.linalg.norm(right)


@pytest.mark.parametrize(
    "roles, background_mean",
    [(["adapt"], True), (["adapt", "background"], True), (["adapt", "background"], False)],
)
def test_mean_subtraction_matches_formula(run_pairs, embeddings, rows, roles, background_mean, caplog):
    caplog.set_level("INFO", "spkid")
    scores = run_pairs(roles, {"domain.method": "mean", "domain.background_mean": background_mean})
    centered = center_embeddings(embeddings, rows, "adapt")
    assert_same_scores(scores, {pair: compute_cosine(*map(centered.get, pair)) for pair in scores})
    assert "not centred" not in caplog.text


def test_as_norm_cohort_centered_on_background_mean(run_pairs, embeddings, rows):
    scores = run_pairs(["adapt", "background"], {"domain.method": "mean", "norm.method": "as"})
    source = center_embeddings(embeddings, rows, "background")
    target = center_embeddings(embeddings, rows, "adapt")
    cohort = {}
    for row in rows:
        if row["role"] == "background":
            cohort.setdefault(row["speaker"], []).append(source[row["utterance"]])

    def standardize_score(name, other_name):
        cohort_scores = [compute_cosine(target[name], np.mean(speaker, 0)) for speaker in cohort.values()]
        return (compute_cosine(target[name], target[other_name]) - np.mean(cohort_scores)) / np.std(
            cohort_scores
        )

    assert_same_scores(
        scores, {pair: (standardize_score(*pair) + standardize_score(*pair[::-1])) / 2 for pair in scores}
    )


def test_plda_adaptation_settings_change_scores(run_pairs):
    variants = [{"domain.method": name} for name in ("mean", "coral", "coral+", "kaldi")]
    variants.append({"domain.method": "kaldi", "domain.within_scale": 1})
    scores = [run_pairs(["adapt", "background"], {"scorer": "plda"} | settings) for settings in variants]
    assert all(first != second for first, second in combinations(scores, 2))


@pytest.mark.parametrize(
    "roles, method, message",
    [
        (["background"], "mean", "role adapt, which has no utterances"),
        (["adapt"], "coral", "needs background speakers"),
        (["adapt", "background"], "kaldi", "adapts PLDA, and the scorer is cosine"),
    ],
)
def test_invalid_adaptation_rejected(run_pairs, roles, method, message):
    with pytest.raises(SpkidError, match=message):
        run_pairs(roles, {"domain.method": method})


def test_unused_adaptation_audio_reported(run_pairs, caplog):
    run_pairs(["adapt"], {})
    assert "the adapt utterances change nothing" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"scorer": "cosine", "domain.method": "coral", "norm.method": "as", "projection.wccn": True},
        {"scorer": "plda", "domain.method": "kaldi", "calibration.enabled": True},
    ],
)
def test_adapted_exported_model_matches_experiment(corpus, tmp_path, settings):
    rows = read_manifest_rows(corpus)
    adapt_speakers = sorted({row["speaker"] for row in rows if row["role"] == "enrol"})[:2]
    rows = [row | {"role": "adapt"} if row["speaker"] in adapt_speakers else row for row in rows]
    network_path = write_network(tmp_path / "n.onnx", framework="3d-speaker")
    manifest = write_manifest(tmp_path / "corpus.csv", rows)
    run("pretrained", manifest, tmp_path / "exp", settings | {"neural.model": str(network_path)})
    speakers = Speakers(export(tmp_path / "exp", tmp_path / "model.h5"), tmp_path / "speakers.db")
    test = next(row for row in rows if row["role"] == "test")
    name = test["speaker"]
    speakers.enrol(name, [row["path"] for row in rows if (row["speaker"], row["role"]) == (name, "enrol")])
    expected_score = read_scores(tmp_path / "exp")[name, test["utterance"]]
    assert speakers.verify(name, test["path"]).score == pytest.approx(expected_score, abs=2e-3)
