"""Calibration folds reuse the statistics that `storage.skip` keeps out of the archives."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from spkid.experiment.calibration import plan
from spkid.experiment.planning import spooled_rows
from spkid.models.gmm.statistics import FirstOrderStatisticsStep
from tests.runs import assert_same_scores, read_scores

FOLD_OPTIONS = ["--set", "calibration.enabled=true", "--set", "scorer=cosine", "--jobs", 1]
SKIP_OPTIONS = [*FOLD_OPTIONS, "--set", "storage.skip=[stats, adapted, vectors]"]


@pytest.fixture(autouse=True)
def _share_ubm(monkeypatch):
    monkeypatch.setattr(plan, "MIN_SPEAKERS_TO_SHARE_PARAMS", 3)


@pytest.fixture
def count_by_sound(monkeypatch):
    """How often the statistics of each sound are computed, outside an enrollment's archive."""
    counts = Counter()
    apply_step = FirstOrderStatisticsStep.apply

    def count_and_apply(self, batch):
        if len(batch["sound"]) == 1:
            counts.update(batch["sound"].tolist())
        return apply_step(self, batch)

    monkeypatch.setattr(FirstOrderStatisticsStep, "apply", count_and_apply)
    return counts


def test_folds_compute_skipped_statistics_once(run, exp, tmp_path, count_by_sound, rows):
    run(*SKIP_OPTIONS)
    assert len(count_by_sound) >= sum(row["role"] == "background" for row in rows)
    assert set(count_by_sound.values()) == {1}
    assert not (exp / "stats-background.h5").exists()
    run(*FOLD_OPTIONS, exp=tmp_path / "stored")
    assert_same_scores(read_scores(exp), read_scores(tmp_path / "stored"))


def test_full_spool_changes_no_score(run, exp, tmp_path, count_by_sound, monkeypatch):
    run(*SKIP_OPTIONS)
    count_by_sound.clear()
    monkeypatch.setattr(spooled_rows, "MAX_SPOOL_BYTES", 50_000)
    run(*SKIP_OPTIONS, exp=tmp_path / "full")
    assert min(count_by_sound.values()) == 1 < max(count_by_sound.values())
    assert read_scores(exp) == read_scores(tmp_path / "full")


def test_full_disk_for_spool_changes_no_score(run, exp, tmp_path, count_by_sound, monkeypatch):
    run(*SKIP_OPTIONS)
    count_by_sound.clear()
    monkeypatch.setattr(
        spooled_rows, "tempfile", SimpleNamespace(TemporaryFile=partial(open, "/dev/full", "r+b"))
    )
    run(*SKIP_OPTIONS, exp=tmp_path / "full")
    assert max(count_by_sound.values()) > 1
    assert read_scores(exp) == read_scores(tmp_path / "full")


def test_resumed_run_gives_same_scores(run, exp, tmp_path):
    run(*SKIP_OPTIONS)
    run(*SKIP_OPTIONS, exp=tmp_path / "resumed", until="make-supervectors")
    run(*SKIP_OPTIONS, exp=tmp_path / "resumed")
    assert read_scores(exp) == read_scores(tmp_path / "resumed")
