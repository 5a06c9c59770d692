"""Accept and reject decisions, and the checks of an enrollment, under default settings."""

import csv
import itertools
import signal
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress

import numpy as np
import pytest
import soundfile
from scipy.stats import norm

from scripts.simulate import RATE, synthesize_voice
from spkid import Speakers, SpkidError, UnsuitedAudio, embed, match, tune, write_vectors
from tests.runs import start_command, write_manifest


def read_paths_by_speaker(manifest, sex):
    paths = defaultdict(list)
    with open(manifest, newline="") as file:
        for row in csv.DictReader(file):
            if row["sex"] == sex and row["role"] != "background":
                paths[row["speaker"]].append(manifest.parent / row["path"])
    return list(paths.values())


def enrol_simulated_speakers(speakers, indices):
    for index in indices:
        speakers.enrol(
            f"simulated{index:03}", [(synthesize_voice(index, 0, take, 1.5), RATE) for take in (7, 8)]
        )


def test_pretrained_threshold_formula(campplus, tmp_path):
    first, second = ((synthesize_voice(1, 0, take), RATE) for take in (0, 1))
    assert match("pretrained", first, second).threshold == pytest.approx(norm.ppf(0.01) ** 2 / 2)
    speakers = Speakers("pretrained", tmp_path / "team.db")
    enrol_simulated_speakers(speakers, [1, 2, 3])
    assert speakers.verify("simulated001", first, far="0.1%").threshold == pytest.approx(
        norm.ppf(0.001) ** 2 / 2
    )
    assert speakers.identify(first).threshold == pytest.approx(norm.ppf(0.01 / 3) ** 2 / 2, abs=0.01)


def test_pretrained_false_accept_rate_on_children(real_data, campplus, tmp_path):
    speaker_paths = read_paths_by_speaker(real_data / "children.csv", "f")[:10]
    speakers = Speakers("pretrained", tmp_path / "team.db")
    for index, paths in enumerate(speaker_paths):
        speakers.enrol(str(index), paths[:4])
    decisions = np.array(
        [[speakers.verify(str(index), paths[-1]).accepted for index in range(10)] for paths in speaker_paths]
    )
    assert decisions.diagonal().sum() >= 9
    assert decisions[~np.eye(10, dtype=bool)].mean() <= 0.06


def test_threshold_independent_of_store_history(model):
    verdicts = []
    for order in ([12, 13], [14, 15, 13, 16, 12]):
        speakers = Speakers(model, ":memory:")
        enrol_simulated_speakers(speakers, order)
        for index in set(order) - {12, 13}:
            speakers.store.remove(f"simulated{index:03}")
        verdicts.append(speakers.verify("simulated012", (synthesize_voice(12, 1, 0), RATE)))
    assert verdicts[0] == verdicts[1]


def test_remove_erases_speaker_tuning_scores(model, rows, tmp_path):
    speakers = Speakers(model, tmp_path / "team.db")
    enrol_simulated_speakers(speakers, [12, 13])
    tune(
        speakers,
        write_manifest(tmp_path / "c.csv", [row for row in rows if row["role"] in ("enrol", "test")]),
    )
    scores = {True: [], False: []}
    for group in speakers.store.read_tuning().groups:
        scores["simulated013" in group.speakers] += group.scores
    speakers.store.remove("simulated013")
    content = speakers.store.path.read_bytes()
    assert b"simulated013" not in content
    assert {np.array(score, ">f8").tobytes() in content for score in scores[False]} == {True}
    erased_scores = set(scores[True]) - set(scores[False])
    assert {np.array(score, ">f8").tobytes() in content for score in erased_scores} == {False}


def test_identification_truth_value(model, files):
    speakers = Speakers(model, ":memory:")
    speakers.enrol("Ann", files("simulated012", "enrol"))
    assert speakers.identify(files("simulated012", "enrol")[0], far=0.05)
    assert not speakers.identify(files("simulated015", "test")[0])


def test_noisy_enrollment_raises_threshold(model, files):
    paths = files("simulated012", "enrol")
    rng = np.random.default_rng(0)
    recordings = [soundfile.read(path)[0] for path in paths]
    noisy = [(samples + rng.normal(0, samples.std() / 4, len(samples)), RATE) for samples in recordings]
    speakers = Speakers(model, ":memory:")
    speakers.enrol("clean", paths)
    speakers.enrol("noisy", noisy)
    assert speakers.verify("clean", paths[0]).threshold == pytest.approx(speakers.model.threshold().score)
    assert speakers.verify("noisy", paths[0]).threshold > speakers.model.threshold().score + 0.25


def test_verify_llr_orders_decisions_across_enrollments(model, files):
    rng = np.random.default_rng(0)
    recordings = [soundfile.read(path)[0] for path in files("simulated012", "enrol")]
    tests = [*files("simulated012", "test"), *files("simulated013", "test")]
    verdicts = []
    for noise_fraction in (0, 0.25):
        speakers = Speakers(model, ":memory:")
        noisy = [
            samples + rng.normal(0, noise_fraction * samples.std(), len(samples)) for samples in recordings
        ]
        speakers.enrol("Ann", [(samples, RATE) for samples in noisy])
        verdicts += [speakers.verify("Ann", path, far=0.2) for path in tests]
    assert len({verdict.threshold for verdict in verdicts}) > 1
    rejected_llrs = [verdict.llr for verdict in verdicts if not verdict]
    assert min(verdict.llr for verdict in verdicts if verdict) > max(rejected_llrs)


def test_memory_store_creates_no_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    speakers = Speakers(model, ":memory:")
    enrol_simulated_speakers(speakers, [12])
    path = speakers.store.path
    del speakers
    assert not path.exists()
    assert not list(tmp_path.iterdir())


def test_enrol_list_of_paths(model, files):
    paths = files("simulated012", "enrol")
    for audio in (paths, tuple(paths[:2]), iter(paths)):
        expected_count = 2 if isinstance(audio, tuple) else len(paths)
        assert Speakers(model, ":memory:").enrol("Ann", audio).recordings == expected_count


@pytest.mark.parametrize("sex", "fm")
def test_enrol_refuses_conversation(real_data, campplus, sex):
    speakers = Speakers("pretrained", ":memory:")
    for first, second in itertools.pairwise(read_paths_by_speaker(real_data / "libri.csv", sex)[:3]):
        turns = [soundfile.read(paths[index], 4 * RATE)[0] for index in range(3) for paths in (first, second)]
        with pytest.raises(UnsuitedAudio, match=r"different people, as in the samples at [\d.]+ s"):
            speakers.enrol("Ann", (np.concatenate(turns), RATE))


def test_add_refuses_other_speaker_short_audio(real_data, campplus):
    speakers = Speakers("pretrained", ":memory:")
    speaker_paths = read_paths_by_speaker(real_data / "accents.csv", "f")[:4]
    for index, (target_paths, impostor_paths) in enumerate(itertools.pairwise(speaker_paths)):
        speakers.enrol(str(index), target_paths[:4])
        with pytest.raises(UnsuitedAudio, match="Cannot add"):
            speakers.enrol(str(index), soundfile.read(impostor_paths[0], round(2.4 * RATE)), add=True)
        assert speakers.enrol(str(index), target_paths[5], add=True).recordings == 5


def test_interrupt_while_store_locked(model, tmp_path):
    speakers = Speakers(model, tmp_path / "team.db")
    enrol_simulated_speakers(speakers, [12])
    with closing(sqlite3.connect(speakers.store.path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        process = start_command("speakers", "list", "--speakers", speakers.store.path)
        try:
            assert "Waiting for" in process.stderr.readline()
            process.send_signal(signal.SIGTERM)  # It has SIGINT's handler, also in a background job.
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()


def test_trained_add_checks_short_recordings_together(model):
    def is_added(audio):
        team = Speakers(model, ":memory:")
        team.enrol("Ann", [(synthesize_voice(12, 0, take, 4), RATE) for take in range(3)])
        with suppress(UnsuitedAudio):
            return team.enrol("Ann", [(samples, RATE) for samples in audio], add=True).recordings > 3
        return False

    decisions = {}
    for speaker in range(12, 18):
        short_audio = [synthesize_voice(speaker, 0, take, 2) for take in range(4, 8)]
        decisions[speaker] = is_added(short_audio)
        assert decisions[speaker] == is_added([np.concatenate(short_audio)])
    assert decisions[12]
    assert not all(decisions.values())


def test_memory_store_refused_on_command_line(spkid, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", synthesize_voice(12, 0, 0), RATE)
    assert ":memory:" in spkid("enrol", model, "--speakers", ":memory:", "Ann", "a.wav", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]


def test_embed_iterator_of_paths(model, files):
    paths = files("simulated012", "enrol")
    assert len(embed(model, iter(paths)).vectors) == len(paths)


@pytest.mark.parametrize("magnitude", [1e-60, 1e60])
def test_write_vectors_refuses_magnitude_outside_float32(tmp_path, magnitude):
    with pytest.raises(SpkidError, match="float32"):
        write_vectors(tmp_path / "v.npz", {"a": np.full(4, magnitude)})
    assert not list(tmp_path.iterdir())
