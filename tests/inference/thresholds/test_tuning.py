"""`tune`: a store's threshold from the user's own recordings."""

import csv
import json

import numpy as np
import pytest
import soundfile

from scripts.simulate import RATE, synthesize_voice
from spkid import Speakers, tune
from tests.runs import write_manifest


def test_tune_reports_rates_and_changes_threshold(spkid, model, rows, files, tmp_path):
    speakers = Speakers(model, tmp_path / "team.db")
    speakers.enrol("simulated012", *files("simulated012", "enrol"))
    test_path = files("simulated012", "test")[0]
    corpus = write_manifest(tmp_path / "c.csv", [row for row in rows if row["role"] in ("enrol", "test")])
    command = ["tune", model, "--speakers", speakers.store.path]
    untuned = speakers.verify("simulated012", test_path, far="10%")
    result = json.loads(spkid(*command, corpus, "--far", "10%", "--json").stdout)
    false_accepts = result["after"]["false_accepts"]
    false_rejects = result["after"]["false_rejects"]
    assert (false_accepts["trials"], false_rejects["trials"]) == (
        270,
        36,
    )  # No recording tests its own model.
    assert false_accepts["interval"][0] <= false_accepts["rate"] <= false_accepts["interval"][1]
    tuned = speakers.verify("simulated012", test_path, far="10%")
    assert tuned.score == untuned.score
    assert tuned.threshold != untuned.threshold
    assert tuned.llr != untuned.llr
    assert result["change"].startswith("The threshold went from")
    assert "a lower one needs 10,000" in tune(speakers, corpus, far="0.1%")["change"]
    small_corpus = write_manifest(
        tmp_path / "small.csv", [row for row in rows if row["speaker"] == "simulated012"]
    )
    assert "Tuning needs" in spkid(*command, small_corpus, status=2).stderr


def test_tune_false_accept_rate_on_unseen_recordings(model, tmp_path):
    speaker_indices = range(30, 42)

    def list_recordings(takes):
        return [
            (speaker, synthesize_voice(speaker, 0, take, 1.5))
            for speaker in speaker_indices
            for take in takes
        ]

    for index, (speaker, samples) in enumerate(list_recordings(range(6))):
        (tmp_path / f"corpus/s{speaker}").mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / f"corpus/s{speaker}/{index}.wav", samples, RATE)
    speakers = Speakers(model, tmp_path / "team.db")
    for speaker in speaker_indices:
        speakers.enrol(
            f"s{speaker}", [(synthesize_voice(speaker, 0, take, 1.5), RATE) for take in (10, 11, 12)]
        )
    tune(speakers, tmp_path / "corpus")
    decisions = [
        speakers.verify(f"s{claimed_speaker}", (samples, RATE), far=0.2).accepted
        for speaker, samples in list_recordings([20])
        for claimed_speaker in speaker_indices
        if claimed_speaker != speaker
    ]
    assert np.mean(decisions) == pytest.approx(0.2, abs=0.07)


def test_tune_duplicate_speaker_and_undo(spkid, real_data, campplus, tmp_path):
    with open(real_data / "libri.csv", newline="") as file:
        libri_rows = [row | {"path": real_data / row["path"]} for row in csv.DictReader(file)]
    names = sorted({row["speaker"] for row in libri_rows if row["role"] == "enrol"})[:6]
    rows = [
        row
        for name in names
        for role in ("enrol", "test")
        for row in [row for row in libri_rows if (row["speaker"], row["role"]) == (name, role)][:3]
    ]
    speakers = Speakers("pretrained", tmp_path / "team.db")
    speakers.enrol("Ann", *(row["path"] for row in rows[:3]))
    test_path = rows[3]["path"]
    untuned = speakers.verify("Ann", test_path, far="10%")
    command = ["tune", "pretrained", "--speakers", speakers.store.path]
    result = json.loads(spkid(*command, write_manifest(tmp_path / "c.csv", rows), "--json").stdout)
    assert result["one_person"] == [[names[0], "Ann"]]
    assert speakers.verify("Ann", test_path)
    assert speakers.verify("Ann", test_path, far="10%") != untuned
    spkid(*command, "--undo")
    assert speakers.verify("Ann", test_path, far="10%") == untuned
