"""Imports while jobs wait for worker processes."""

import sys

import pytest

from spkid.engine.preloading import ModulePreloader


@pytest.fixture
def preloader(tmp_path, monkeypatch):
    (tmp_path / "preloaded_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    preloader = ModulePreloader()
    preloader.module_names.append("preloaded_module")
    yield preloader
    sys.modules.pop("preloaded_module", None)


def test_suspend_job_imports_only_when_no_job_is_active(preloader):
    with preloader.run_job(), preloader.run_job(), preloader.suspend_job():
        assert "preloaded_module" not in sys.modules
        with preloader.suspend_job():
            assert "preloaded_module" in sys.modules


def test_finished_job_does_not_prevent_import(preloader):
    with preloader.run_job():
        with pytest.raises(ValueError, match="failed"), preloader.run_job():
            raise ValueError("failed")
        assert "preloaded_module" not in sys.modules
        with preloader.suspend_job():
            assert "preloaded_module" in sys.modules
