"""The diarization error, against pyannote.metrics, md-eval and brute force."""

import json
import re
import shutil
import subprocess
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.evaluation.metrics.diarization import compute_error_totals, evaluate_turns
from spkid.evaluation.metrics.rttm_scoring import evaluate_rttm
from spkid.formats.rttm import Turn
from tests.limits import run_with_resource_limits


@st.composite
def draw_turns(draw, names):
    """Draw turns in which speakers overlap each other, but not themselves."""
    turns = []
    for name in names:
        times = sorted(draw(st.sets(st.integers(0, 300), max_size=8)))
        turns += [Turn(start / 10, end / 10, name) for start, end in zip(times[::2], times[1::2])]
    return turns


@given(draw_turns("abc"), draw_turns("bcde"), st.sampled_from([0, 0.25]), st.booleans())
def test_error_totals_match_pyannote(reference, hypothesis, collar, by_name):
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate
    from pyannote.metrics.identification import IdentificationErrorRate

    def make_annotation(turns):
        return Annotation.from_records(
            (Segment(start, end), track, speaker) for track, (start, end, speaker) in enumerate(turns)
        )

    metric = (IdentificationErrorRate if by_name else DiarizationErrorRate)(collar=2 * collar)
    oracle_output = metric(
        make_annotation(reference), make_annotation(hypothesis), uem=Timeline([Segment(0, 31)]), detailed=True
    )
    expected = [oracle_output[part] for part in ("total", "missed detection", "false alarm", "confusion")]
    assert list(compute_error_totals(reference, hypothesis, collar, by_name)[:4]) == pytest.approx(
        expected, abs=1e-6
    )


def test_self_overlap_counts_once():
    assert (
        compute_error_totals([Turn(0, 4, "a"), Turn(2, 6, "a")], [Turn(0, 6, "x")], 0, False).missed_seconds
        == 0
    )


def test_identification_error_weighted_by_speech():
    reference = {"one": [Turn(0, 6, "Ann"), Turn(6, 8, "Cy")], "two": [Turn(0, 2, "Ann")]}
    hypothesis = {"one": [Turn(0, 5, "Ann"), Turn(5, 8, "unknown")]}
    metrics = evaluate_turns(reference, hypothesis, 0, enrolled=["Ann"])
    assert (metrics["missed"], metrics["confusion"], metrics["error"]) == (20, 10, 30)
    assert metrics["right_counts"] == 1
    assert evaluate_turns(reference, hypothesis, 0, enrolled=["Ann", "Cy"])["confusion"] == 30


def test_evaluate_turns_normalizes_unicode():
    reference = {"cafe\u0301": [Turn(0, 9, "Zoe\u0301")]}
    hypothesis = {"café": [Turn(0, 9, "Zoé")]}
    assert evaluate_turns(reference, hypothesis, enrolled=["Zoé"])["error"] == 0


def test_twenty_thousand_speakers_within_memory_limit():
    code = """
        from spkid import Turn, evaluate_turns
        truth = [Turn(n, n + 1, f"true{n}") for n in range(20000)]
        found = [Turn(n + 0.25, n + 1.25, f"found{n}") for n in range(20000)]
        print(round(evaluate_turns({"a": truth}, {"a": found}, 0)["error"]))
        evaluate_turns({"a": [turn._replace(start=0) for turn in truth]}, {"a": found})
    """
    output = run_with_resource_limits(code, 500)
    assert output.splitlines()[0] == "25"
    assert "the limit is 100" in output


def generate_rttm(rng, names):
    lines = []
    for recording, channel in (("a", 1), ("b", 1), ("b", 2)):
        for name in names:
            times = np.sort(rng.uniform(0, 60, 10)).round(3).reshape(-1, 2)
            lines += [
                f"SPEAKER {recording} {channel} {a} {b - a:.3f} <NA> <NA> {name} <NA> <NA>\n"
                for a, b in times
            ]
    return "".join(lines)


@pytest.mark.skipif(not shutil.which("sctk"), reason="NIST's sctk is not installed")
@pytest.mark.parametrize("seed", range(6))
def test_evaluate_rttm_with_uem_matches_md_eval(spkid, tmp_path, seed):
    rng = np.random.default_rng(seed)
    reference, hypothesis, uem = (tmp_path / name for name in ("t.rttm", "f/f.rttm", "u"))
    hypothesis.parent.mkdir()
    reference.write_text(generate_rttm(rng, "xyz") + "NOSCORE a 1 20 6.5 <NA> <NA> <NA> <NA> <NA>\n")
    hypothesis.write_text(generate_rttm(rng, "pqrs"))
    uem.write_text("a 1 3 30\na 1 35 55\nb 1 0 50\n")
    skips_overlap = seed % 2
    command = [
        "sctk",
        "md-eval",
        "-c",
        "0.25",
        "-r",
        reference,
        "-s",
        hypothesis,
        "-u",
        uem,
        *["-1"][:skips_overlap],
    ]
    oracle_output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected = [
        float(re.search(f"{part} TIME = *([\\d.]+)", oracle_output)[1])
        for part in ("SCORED SPEAKER", "MISSED SPEAKER", "FALARM SPEAKER", "SPEAKER ERROR")
    ]
    metrics = json.loads(
        spkid(
            "evaluate",
            "--rttm",
            hypothesis.parent,
            "--reference",
            reference,
            "--uem",
            uem,
            "--json",
            *["--skip-overlap"][:skips_overlap],
        ).stdout
    )
    seconds = [metrics[part] * metrics["speech"] / 100 for part in ("missed", "false_alarm", "confusion")]
    assert [metrics["speech"], *seconds] == pytest.approx(expected, abs=0.011)


def collect_frames(turns, excluded_frames):
    """Return each speaker's set of scored 0.1 s frames."""
    frames = {}
    for start, end, speaker in turns:
        frames.setdefault(speaker, set()).update(range(round(10 * start), round(10 * end)))
    return {speaker: indices - excluded_frames for speaker, indices in frames.items()}


@given(draw_turns("abc"), draw_turns("bcde"), st.sampled_from([0, 2]), st.booleans())
def test_jaccard_error_matches_brute_force(reference, hypothesis, collar_frames, by_name):
    boundaries = [round(10 * time) for turn in reference for time in turn[:2]]
    collars = {frame + offset for frame in boundaries for offset in range(-collar_frames, collar_frames)}
    reference_frames = {name: frames for name, frames in collect_frames(reference, collars).items() if frames}
    hypothesis_frames = collect_frames(hypothesis, collars)
    candidates = [*hypothesis_frames, *[None] * len(reference_frames)]
    pairings = [list(reference_frames)] if by_name else permutations(candidates, len(reference_frames))

    def compute_error(frames, partner):
        partner_frames = hypothesis_frames.get(partner, set())
        return len(frames ^ partner_frames) / len(frames | partner_frames)

    expected = min(sum(map(compute_error, reference_frames.values(), pairing)) for pairing in pairings)
    actual = compute_error_totals(reference, hypothesis, collar_frames / 10, by_name)
    assert (actual.reference_speaker_count, actual.jaccard_error_sum) == pytest.approx(
        (len(reference_frames), expected), abs=1e-9
    )


def test_jaccard_pairing_differs_from_diarization_pairing():
    reference = [Turn(0, 20, "long"), Turn(20, 23, "short")]
    metrics = evaluate_turns({"a": reference}, {"a": [Turn(16, 23, "x")]}, 0)
    assert metrics["confusion"] == pytest.approx(100 * 3 / 23)  # x is paired with long.
    assert metrics["jaccard"] == pytest.approx(100 * (1 + 4 / 7) / 2)  # x is paired with short.


def test_evaluate_rttm_default_region_and_single_channel(tmp_path):
    reference, hypothesis, uem = (tmp_path / name for name in ("t.rttm", "f.rttm", "a.uem"))
    reference.write_text("SPEAKER a 0 10 20 <NA> <NA> x\n")
    hypothesis.write_text("SPEAKER a 1 0 40 <NA> <NA> y\n")
    uem.write_text("a NA 10 30\n")
    assert evaluate_rttm(reference, hypothesis, 0)["error"] == 100
    assert evaluate_rttm(reference, hypothesis, 0, uem=uem)["error"] == 0
