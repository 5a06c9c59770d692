import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RECIPE = Path(__file__).parents[1] / "recipes" / "thesis"


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_table_cells_match_experiments(corpus, tmp_path):
    programs = [f"PYTHON={sys.executable}", f"SPKID={sys.executable} -m spkid"]
    command = ["make", "-C", RECIPE, f"CORPUS={corpus}", f"EXP={tmp_path}", "GAUSSIANS=64", *programs]
    subprocess.run(command, check=True, capture_output=True)
    cells = [
        f"{sweep}{'' if kernel else '-absolute'}/{section}.gaussians=64{kernel and ',svm.kernel=' + kernel}"
        for kernel in ("linear", "polynomial", "", "rbf")
        for sweep, section in (("em", "recording-gmm"), ("map", "ubm"))
    ]
    expected = [json.loads((tmp_path / cell / "metrics.json").read_bytes())["tic"] for cell in cells]
    lines = (tmp_path / "tables.md").read_text("utf-8").splitlines()
    assert [float(line.split("|")[2]) for line in lines if "TIC" in line] == pytest.approx(expected, abs=0.06)
    assert (tmp_path / "tables.png").read_bytes().startswith(b"\x89PNG")
