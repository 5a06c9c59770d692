"""Fixtures for tests of whole experiments."""

from itertools import permutations

import numpy as np
import pytest

from spkid import run as run_config
from spkid.config.sections import get_sections
from spkid.core.registry import load_registry
from tests.runs import SMALL_UBM_OPTIONS, read_scores, write_manifest

PAIR_CONFIG = """
vector: external
external: {path: embeddings.npz}
scorer: cosine
data: {trials: trials}
"""


@pytest.fixture(scope="session")
def finished_experiment(spkid, corpus, tmp_path_factory):
    """The directory of an uninterrupted `gmm-svm` run. Tests must not change it."""
    exp = tmp_path_factory.mktemp("finished")
    spkid("run", "gmm-svm", "--corpus", corpus, "--exp", exp, *SMALL_UBM_OPTIONS)
    return exp


@pytest.fixture(scope="session")
def expected_scores(finished_experiment):
    """The scores of `finished_experiment`, by model and test."""
    return read_scores(finished_experiment)


@pytest.fixture
def exp(tmp_path):
    """A new path for `--exp`."""
    return tmp_path / "exp"


@pytest.fixture
def run(spkid, corpus, exp):
    """A function that calls `spkid run` with a small UBM, and checks the exit `status`."""

    def run_experiment(*arguments, config="gmm-svm", corpus=corpus, exp=exp, until="score", status=0):
        options = "--corpus", corpus, "--exp", exp, "--until", until, *SMALL_UBM_OPTIONS
        return spkid("run", config, *options, *arguments, status=status)

    return run_experiment


@pytest.fixture
def embeddings(rows):
    """An embedding for each utterance, by name: its speaker's direction plus noise, at a random scale."""
    rng = np.random.default_rng(0)
    directions = {row["speaker"]: rng.normal(size=16) for row in rows}
    return {
        row["utterance"]: (directions[row["speaker"]] + rng.normal(size=16)) * rng.uniform(1, 5)
        for row in rows
    }


@pytest.fixture
def pair_rows(rows):
    """The utterances of the trial list of `pair_config`."""
    return [row for row in rows if row["role"] == "test"][:12]


@pytest.fixture
def pair_config(pair_rows, embeddings, tmp_path):
    """A config that scores the `embeddings` of all ordered pairs of `pair_rows` by their cosine."""
    trial_lines = [
        f"{int(model['speaker'] == test['speaker'])} {model['utterance']} {test['utterance']}"
        for model, test in permutations(pair_rows, 2)
    ]
    (tmp_path / "trials").write_text("\n".join(trial_lines))
    np.savez(tmp_path / "embeddings.npz", **embeddings)
    path = tmp_path / "config.yaml"
    path.write_text(PAIR_CONFIG)
    return path


@pytest.fixture
def run_pairs(pair_config, pair_rows, rows, exp, tmp_path):
    """A function that returns the scores of `pair_config`, on a corpus that also has the rows of `roles`."""

    def run_experiment(roles, settings):
        training_rows = [row for row in rows if row["role"] in roles]
        manifest = write_manifest(tmp_path / "corpus.csv", pair_rows + training_rows)
        run_config(pair_config, manifest, exp, settings)
        return read_scores(exp)

    return run_experiment


@pytest.fixture
def fresh_registry():
    """Makes the test load the plug-ins again, and unloads them afterwards."""
    load_registry.cache_clear()
    get_sections.cache_clear()
    yield
    load_registry.cache_clear()
    get_sections.cache_clear()
