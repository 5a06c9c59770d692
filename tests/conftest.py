import csv
import logging
import os
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from scripts.simulate import write_corpus
from spkid import export
from spkid.cli import main

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The manifest of a small simulated corpus, with three words. Tests must not change it."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), 12, 6, 2, takes=3, seconds=1.5, words=True)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A cache directory for tests that can share archives."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def spkid():
    """Runs the command, checks its exit status, and returns click's result."""

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, ["--verbose", *map(str, arguments)], catch_exceptions=False)
        logging.getLogger("spkid").handlers.clear()
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def real_data():
    """The directory of real speech that SPKID_TEST_DATA names."""
    if not os.environ.get("SPKID_TEST_DATA"):
        pytest.skip("SPKID_TEST_DATA is not set")
    return Path(os.environ["SPKID_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache_home(tmp_path_factory):
    """Compiled networks stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def campplus():
    """The network's file, in the directory that SPKID_MODELS names."""
    if not os.environ.get("SPKID_MODELS"):
        pytest.skip("SPKID_MODELS is not set")
    return Path(os.environ["SPKID_MODELS"], "campplus.onnx")


@pytest.fixture(scope="session")
def hub():
    if not os.environ.get("SPKID_TEST_HUB"):
        pytest.skip("SPKID_TEST_HUB is not set")


@pytest.fixture(scope="session")
def rows(corpus):
    with open(corpus) as file:
        return [row | {"path": corpus.parent / row["path"]} for row in csv.DictReader(file)]


@pytest.fixture(scope="session")
def files(rows):
    """The recordings of a speaker in a role."""
    return lambda speaker, role: [r["path"] for r in rows if (r["speaker"], r["role"]) == (speaker, role)]


@pytest.fixture(scope="session")
def exported(corpus, store, spkid, tmp_path_factory):
    """A function that scores and exports an experiment, and returns its directory with `model.h5`."""

    @cache
    def run_and_export(config, *changes, corpus=corpus):
        experiment_directory = tmp_path_factory.mktemp("exp")
        settings = [word for change in ("ubm.gaussians=16", *changes) for word in ("--set", change)]
        spkid(
            "run",
            config,
            "--corpus",
            corpus,
            "--exp",
            experiment_directory,
            "--cache",
            store,
            "--until",
            "score",
            *settings,
        )
        export(experiment_directory, experiment_directory / "model.h5")
        return experiment_directory

    return run_and_export


@pytest.fixture(scope="session")
def model(exported):
    return exported("gmm-svm") / "model.h5"
