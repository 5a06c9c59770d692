"""The HTML report, its plots and the text summary."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from spkid.errors import SpkidError
from spkid.evaluation.metrics.detection import DetectionScores
from spkid.evaluation.report.confusion import compute_confusion_matrix
from spkid.evaluation.report.error_curves import plot_det_curves
from spkid.evaluation.report.page import write_det_plot, write_report
from spkid.evaluation.report.speaker_map import compute_speaker_map
from spkid.evaluation.report.summary import format_metrics_summary
from tests.scored_trials import make_unlabelled_trials, simulate_result

NAMES = [
    "<b>",
    "<script>document.title=1</script>",
    '"><img src=x>',
    "$\\bad$",
    "عمر",
    "田中",
    "007",
    "x" * 200,
]
INSPECTION_SCRIPT = """<script>document.body.dataset.probe = JSON.stringify({
  heading: document.querySelector("h1").textContent,
  eer: document.querySelector("#eer strong").textContent,
  names: [...document.querySelectorAll(".matrix tr + tr th")].map(cell => cell.textContent),
  injected: document.querySelectorAll("main script, main img").length,
  layouts: [1200, 360].map(width => {
    document.body.style.width = width + "px";
    const plots = [...document.querySelectorAll("figure svg")].map(plot => plot.clientWidth);
    return {overflow: document.body.scrollWidth - width, narrowest: Math.min(...plots)};
  })})</script>"""
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    result = simulate_result(NAMES, name="<i>run</i>")
    result.metrics |= {
        "warnings": ["One <session>."],
        "left_out": ["a.wav: empty"],
        "wrong_text": {"eer": 1.5},
    }
    result.timings = {"train-ubm": 2.5}
    result.training_curves = {"UBM log-likelihood": np.array([-9.0, -8.0])}
    result.config = "seed: <0>"
    result.versions = {"numpy": "2.2"}
    result.description = "On <simulated> voices"
    directory = tmp_path_factory.mktemp("report")
    write_report(directory, result)
    return directory, result


def test_write_report_files_and_content(report):
    directory, result = report
    names = "det", "roc", "cmc", "scores", "open-set", "training-1", "confusion", "speakers", "duration"
    plots = {f"{name}.pdf" for name in names}
    assert {path.name for path in directory.iterdir()} == {"report.html", "det.png", "confusion.csv", *plots}
    page = (directory / "report.html").read_text("utf-8")
    assert not re.search(r"<script|<img|<link|href=\"[^#]|url\([^#]", page)
    assert "On &lt;simulated&gt; voices" in page.partition("<h2>")[0]
    worst = np.where(result.trials.target, result.scores, np.inf).argmin()
    path = result.test_info["path"][result.trials.test_index[worst]]
    for text in ("One <session>.", "a.wav: empty", "seed: <0>", "numpy 2.2", "train-ubm", "4 to 8 s", path):
        assert text in html.unescape(page)


def test_summary_includes_metrics_and_cautions(report):
    metrics = report[1].metrics
    text = format_metrics_summary(metrics)
    for label, name in {"minDCF": "min_dcf", "Cllr": "cllr"}.items():
        assert re.search(
            rf"{label} +{metrics[name]:.3f} +\(95%: {metrics[f'{name}_interval'][0]:.3f} to", text
        )
    assert re.search(rf"EER +{metrics['eer']:.2f}% +\(95%: {metrics['eer_interval'][0]:.2f} to", text)
    for part in ("One <session>.", "EER 1.50%", "Few trials", "not calibrated"):
        assert part in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_report_layout_in_browser(report, tmp_path):
    directory, result = report
    page = (directory / "report.html").read_text("utf-8")
    page = re.sub('<meta http-equiv="Content-Security-Policy".*', "", page)  # It would block the script.
    (tmp_path / "page.html").write_text(page + INSPECTION_SCRIPT, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path}/profile",
        (tmp_path / "page.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    page_state = json.loads(html.unescape(re.search('data-probe="([^"]*)"', dom)[1]))
    assert (page_state["heading"], page_state["eer"]) == ("<i>run</i>", f"{result.metrics['eer']:.2f}%")
    assert (page_state["names"], page_state["injected"]) == (sorted(NAMES), 0)
    assert all(layout["overflow"] == 0 and layout["narrowest"] >= 300 for layout in page_state["layouts"])


@pytest.mark.parametrize("kind", ["two speakers", "equal scores", "sparse", "many speakers"])
def test_write_report_edge_cases(tmp_path, kind):
    result = (
        simulate_result(2, 1, 0, distance=30)
        if kind == "two speakers"
        else simulate_result(1000, 1, 0, distance=4)
    )
    if kind == "equal scores":
        result = simulate_result()
        result.scores[:] = 1
        result = make_unlabelled_trials(result)
    if kind == "sparse":
        result = make_unlabelled_trials(result, result.trials.target | (np.arange(10**6) % 97 == 0))
    write_report(tmp_path, result)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"<strong>{result.metrics['eer']:.2f}%" in page
    assert len(page) < 400_000
    assert not re.search(r"\bnan\b|\bNone\b", page)


def test_confusion_matrix_counts():
    result = simulate_result(unknown_speakers=0)
    expected = np.zeros((8, 8), int)
    np.add.at(expected, (np.arange(48) // 6, result.scores.reshape(8, 48).argmax(0)), 1)
    confusion = compute_confusion_matrix(result.trials.models, result.scored_trials.identification)
    assert np.array_equal(confusion.counts, expected)


def test_speaker_map_clusters_similar_speakers():
    result = simulate_result(12)
    is_same_sex = result.model_info["sex"][:, None] == result.test_info["sex"]
    result.scores += 3 * is_same_sex.ravel()
    points = sorted(compute_speaker_map(result.scored_trials).points, key=lambda point: point.x)
    assert "".join(point.sex for point in points) in ("ffffffmmmmmm", "mmmmmmffffff")


def test_det_curve_linear_for_gaussian_scores():
    target = np.arange(200_000) % 2 == 0
    scores = np.random.default_rng(0).normal(size=len(target)) + 3 * target
    x, y = plot_det_curves([("", DetectionScores(scores, target))]).lines[0].get_data()
    is_central = (x > -2.5) & (y > -2.5)
    assert is_central.sum() > 50
    assert x[is_central] + y[is_central] == pytest.approx(-3, abs=0.05)


def test_write_det_plot_formats(tmp_path):
    result = simulate_result()
    write_det_plot(tmp_path / "det.pdf", result.trials, result.scores)
    assert (tmp_path / "det.pdf").read_bytes().startswith(b"%PDF")
    write_det_plot(tmp_path / "absent/det.png", result.trials, result.scores)
    assert (tmp_path / "absent/det.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SpkidError, match="must end in"):
        write_det_plot(tmp_path / "det.txt", result.trials, result.scores)
