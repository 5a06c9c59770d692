import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import os, pytest

def test_plain():
    pass

@pytest.mark.skipif("PROGRAM" not in os.environ, reason="no program")
def test_marker():
    pass

@pytest.mark.parametrize("name", ["a b"])
def test_call(name):
    if "DATA" not in os.environ:
        pytest.skip("no data")
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)

    def run_suite(*options, **variables):
        command = [sys.executable, "-m", "pytest", "-p", "tests.skip_split", "-rp", *options]
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parents[1]), **variables}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        passed = {line.partition("::")[2] for line in result.stdout.splitlines() if line.startswith("PASSED")}
        return result.returncode, passed

    return run_suite


def test_split_runs_tests_once(run_pytest):
    assert run_pytest("--write-skipped=ids") == (0, {"test_plain"})
    assert run_pytest("--run-skipped=ids", PROGRAM="", DATA="") == (0, {"test_marker", "test_call[a b]"})


def test_skip_in_both_runs_fails_unless_allowed(run_pytest):
    run_pytest("--write-skipped=ids")
    assert run_pytest("--run-skipped=ids", PROGRAM="") == (1, {"test_marker"})
    assert run_pytest("--run-skipped=ids", "--allow-skip=no data", PROGRAM="") == (0, {"test_marker"})
