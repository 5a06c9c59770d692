"""Domain adaptation, against the published formulas and Kaldi's program."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy.linalg import eigh, fractional_matrix_power

from spkid.arrays import group_rows
from spkid.models.linear_transforms import SpeakerStatistics
from spkid.scoring.domain_adaptation import DomainSettings, compute_coral_matrix
from spkid.scoring.plda import PldaModel, adapt_plda, train_plda
from tests.scoring.embeddings import simulate_embeddings


@pytest.fixture
def model():
    embeddings, labels = simulate_embeddings(speaker_count=100, utterances_per_speaker=4)
    return train_plda(SpeakerStatistics.from_embeddings(embeddings, group_rows(labels)), 10, 0.1)


@pytest.fixture
def target_embeddings():
    """Their variance is above the source's in some directions, and below it in others."""
    return np.random.default_rng(1).normal(6, [1, 2, 3, 4, 6, 9], (200, 6))


def compute_covariances(model):
    """Return the within-speaker and between-speaker covariances."""
    inverse = np.linalg.inv(model.transform)
    return inverse.T @ inverse, inverse.T @ np.diag(model.between) @ inverse


def adapt_model(model, embeddings, **settings):
    statistics = SpeakerStatistics.from_embeddings(embeddings, [np.arange(len(embeddings))])
    return adapt_plda(model, statistics, DomainSettings(**settings))


def test_compute_coral_matrix_matches_sun_2016(target_embeddings):
    source, _ = simulate_embeddings(speaker_count=50, utterances_per_speaker=4)
    source_covariance = np.corrcoef(source.T)
    target_covariance = np.cov(target_embeddings.T)
    whitening = fractional_matrix_power(source_covariance + np.eye(6), -0.5)
    expected = whitening @ fractional_matrix_power(target_covariance + np.eye(6), 0.5)
    np.testing.assert_allclose(
        compute_coral_matrix(source_covariance, target_covariance, 1), expected, atol=1e-4
    )


def test_compute_coral_matrix_matches_target_covariance(target_embeddings):
    source, _ = simulate_embeddings(speaker_count=50, utterances_per_speaker=4)
    matrix = compute_coral_matrix(np.cov(source.T), np.cov(target_embeddings.T))
    np.testing.assert_allclose(np.cov((source @ matrix).T), np.cov(target_embeddings.T), atol=0.05)


def test_adapt_plda_coral_plus_matches_lee_2019(model, target_embeddings):
    adapted = adapt_model(model, target_embeddings, method="coral+", within_scale=0.4)
    covariances = compute_covariances(model)
    coloring = fractional_matrix_power(np.cov(target_embeddings.T, bias=True), 0.5)
    coral = coloring @ fractional_matrix_power(sum(covariances), -0.5)
    for covariance, scale, actual in zip(covariances, (0.4, 0.8), compute_covariances(adapted)):
        eigenvalues, basis = eigh(coral @ covariance @ coral.T, covariance)
        assert eigenvalues.min() < 1 < eigenvalues.max()
        inverse = np.linalg.inv(basis)
        expected = covariance + scale * inverse.T @ np.diag(np.maximum(eigenvalues - 1, 0)) @ inverse
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.testing.assert_allclose(adapted.mean, target_embeddings.mean(0))


def test_adapt_plda_kaldi_matches_formula(model, target_embeddings):
    within, between = compute_covariances(model)
    deviations = target_embeddings - model.mean
    eigenvalues, basis = eigh(deviations.T @ deviations / len(deviations), within + between)
    inverse = np.linalg.inv(basis)
    excess = inverse.T @ np.diag(np.maximum(eigenvalues - 1, 0)) @ inverse
    actual = compute_covariances(adapt_model(model, target_embeddings, method="kaldi"))
    np.testing.assert_allclose(actual, [within + 0.3 * excess, between + 0.7 * excess], atol=1e-6)


def format_kaldi_array(array):
    return "[ " + "\n".join(" ".join(map(str, row)) for row in np.atleast_2d(array).tolist()) + " ]"


@pytest.mark.skipif(not shutil.which("ivector-adapt-plda"), reason="Kaldi is not installed")
@pytest.mark.parametrize("scales", [{}, {"within": 0.75, "between": 0.25}])
def test_adapt_plda_kaldi_matches_ivector_adapt_plda(model, target_embeddings, scales, tmp_path):
    arrays = model.mean, model.transform.T, model.between
    (tmp_path / "plda").write_text(f"<Plda> {' '.join(map(format_kaldi_array, arrays))} </Plda> ")
    lines = (f"u{index} {format_kaldi_array(row)}\n" for index, row in enumerate(target_embeddings))
    (tmp_path / "target.ark").write_text("".join(lines))
    options = [f"--{name}-covar-scale={scale}" for name, scale in scales.items()]
    command = ["ivector-adapt-plda", "--binary=false", *options, "plda", "ark:target.ark", "-"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    mean, transform, between = (np.array(part.split("]")[0].split(), float) for part in output.split("[")[1:])
    expected = PldaModel(mean, transform.reshape(6, 6).T, between)

    settings = {f"{name}_scale": scale for name, scale in scales.items()}
    actual = adapt_model(model, target_embeddings, method="kaldi", **settings)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-4)
    np.testing.assert_allclose(compute_covariances(actual), compute_covariances(expected), atol=1e-3)
