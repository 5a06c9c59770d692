"""Whole runs on varied audio formats, names and lists."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest
import soundfile
import soxr

from spkid import read_vectors
from spkid.formats.names import escape_id
from tests.limits import run_with_resource_limits
from tests.runs import assert_same_scores, read_manifest_rows, read_metrics, read_scores, write_manifest

requires_kaldi = pytest.mark.skipif(not shutil.which("compute-mfcc-feats"), reason="Kaldi is not on PATH")


@pytest.fixture
def write_transformed_corpus(corpus, tmp_path):
    """A function that rewrites the audio of `roles`, and returns the new manifest."""

    def write_corpus(transform, roles=("test",), rate=16000, extension="wav", **options):
        rows = read_manifest_rows(corpus)
        for row in rows:
            if row["role"] in roles:
                samples = soxr.resample(soundfile.read(row["path"])[0], 16000, rate)
                row["path"] = tmp_path / f"{row['utterance']}.{extension}"
                soundfile.write(row["path"], transform(samples), rate, **options)
        return write_manifest(tmp_path / "changed.csv", rows)

    return write_corpus


@pytest.mark.parametrize(
    ("transform", "options", "tolerance"),
    [
        (lambda samples: samples, {"extension": "FLAC"}, 1e-3),
        (lambda samples: np.column_stack([samples, -samples]), {}, 0.01),
        (lambda samples: samples + 0.3, {}, 0.01),
        (lambda samples: samples / 32, {"subtype": "FLOAT"}, 0.01),
        (lambda samples: samples / 32, {}, 0.15),
        (lambda samples: np.pad(samples, 32000), {}, 0.15),
        (lambda samples: samples, {"rate": 44100}, 0.1),
    ],
    ids=["flac", "opposite channels", "offset", "quiet", "quiet in 16 bits", "padded", "44.1 kHz"],
)
def test_scores_invariant_to_audio_encoding(
    run, write_transformed_corpus, exp, expected_scores, transform, options, tolerance
):
    run(corpus=write_transformed_corpus(transform, **options))
    assert (
        np.mean([abs(score - expected_scores[trial]) for trial, score in read_scores(exp).items()])
        < tolerance
    )


@pytest.mark.parametrize(
    ("roles", "rate"), [(("test",), 16000), (("background", "enrol", "test", "unknown"), 8000)]
)
def test_narrowband_speech_scored(run, spkid, write_transformed_corpus, exp, roles, rate):
    run(corpus=write_transformed_corpus(lambda samples: samples, roles, 8000), until="evaluate")
    assert f"rate: {rate}" in spkid("inspect", exp / "feats-test.h5").stdout
    assert read_metrics(exp)["tic"] > 33


def test_bad_audio_rejected_or_skipped(run, corpus, exp, tmp_path, expected_scores):
    rows = read_manifest_rows(corpus)
    empty, damaged = (row for row in rows if row["utterance"] in ("simulated012-1-0", "simulated013-1-0"))
    soundfile.write(tmp_path / "damaged.flac", np.tile(soundfile.read(damaged["path"])[0], 9), 16000)
    content = bytearray((tmp_path / "damaged.flac").read_bytes())
    content[100_000:120_000] = bytes(20_000)
    empty["path"] = tmp_path / "empty.wav"
    damaged["path"] = tmp_path / "damaged.flac"
    damaged["path"].write_bytes(content)
    empty["path"].touch()
    manifest = write_manifest(tmp_path / "bad.csv", rows)
    assert "empty.wav" in run(corpus=manifest, status=2).stderr
    assert not list(exp.rglob("*.h5"))
    assert "damaged.flac" in run("--skip-bad", corpus=manifest, until="evaluate").stdout
    assert len(read_metrics(exp)["left_out"]) == 2
    assert_same_scores(read_scores(exp), expected_scores)


def test_unusual_speaker_names_preserved(run, corpus, exp, tmp_path):
    names = ["007", "7", "Jean Luc", "عمر", "a/b <b>", "=1+1"]
    new_names = {f"simulated{12 + number:03}": name for number, name in enumerate(names)}
    rows = [
        {**row, "speaker": new_names.get(row["speaker"], row["speaker"])}
        for row in read_manifest_rows(corpus)
    ]
    run(corpus=write_manifest(tmp_path / "names.csv", rows), until="evaluate")
    assert {speaker for speaker, _ in read_scores(exp)} == set(map(escape_id, names))
    with h5py.File(exp / "models.h5") as file:
        assert set(file["model"].asstr()[:]) == set(names)
    assert "a/b <b>" not in (exp / "report.html").read_text("utf-8")


def test_single_speaker_or_no_tests_rejected_early(run, corpus, exp, tmp_path):
    for is_selected, message in (
        (lambda row: row["speaker"] == "simulated012", "two speakers"),
        (lambda row: row["role"] == "enrol", "tests"),
    ):
        manifest = write_manifest(tmp_path / "few.csv", list(filter(is_selected, read_manifest_rows(corpus))))
        assert message in run(corpus=manifest, status=2).stderr
    assert not (exp / "feats-enrol.h5").exists()


def test_feature_memory_bounded_for_long_file(tmp_path):
    with soundfile.SoundFile(tmp_path / "long.wav", "w", 48000, 1) as file:
        for _ in range(60):
            file.write(np.random.default_rng(0).integers(-9000, 9000, 48000 * 60, np.int16))
    code = f"""
        import tracemalloc
        from spkid.features.cepstra import build_cepstral_tables, compute_cepstra
        from spkid.features.settings import FeatureSettings
        from spkid.audio.clips import Clip, read_blocks
        tables = build_cepstral_tables(FeatureSettings())
        tracemalloc.start()
        blocks = read_blocks(Clip({str(tmp_path / "long.wav")!r}), 16000)
        frames, _ = compute_cepstra([blocks], FeatureSettings(), tables)
        print(len(frames), tracemalloc.get_traced_memory()[1] < 120e6)
    """
    assert run_with_resource_limits(code, 1000, 60).split() == ["359999", "True"]


def test_export_kaldi_round_trip(run, spkid, finished_experiment, exp, tmp_path, expected_scores):
    spkid("export-kaldi", "--exp", finished_experiment, tmp_path / "data")
    assert (
        "not empty" in spkid("export-kaldi", "--exp", finished_experiment, tmp_path / "data", status=2).stderr
    )
    result = spkid("evaluate", "--scores", tmp_path / "data/scores", "--trials", tmp_path / "data/trials")
    assert f"{read_metrics(finished_experiment)['tic']:.2f}%" in result.stdout
    passthrough_options = [
        f"--set=features.{setting}" for setting in ("kind=kaldi", "deltas=0", "vad=null", "normalise=none")
    ]
    run(*passthrough_options, corpus=tmp_path / "data")
    assert_same_scores(read_scores(exp), expected_scores, 0.05)


def test_export_kaldi_computes_vectors_that_run_did_not_store(run, spkid, exp, tmp_path):
    run()
    spkid("export-kaldi", "--exp", exp, tmp_path / "computed")
    assert not (exp / "vectors-test.h5").exists()
    spkid("make-supervectors", "--exp", exp)
    spkid("export-kaldi", "--exp", exp, tmp_path / "stored")
    for name in ("train", "enroll", "test"):
        computed = read_vectors(tmp_path / "computed" / name / "vectors.ark")
        stored = read_vectors(tmp_path / "stored" / name / "vectors.ark")
        assert list(computed) == list(stored)
        np.testing.assert_allclose(list(computed.values()), list(stored.values()), atol=1e-6)


@requires_kaldi
def test_kaldi_reads_export_and_spkid_trains_on_kaldi_features(
    run, spkid, finished_experiment, exp, tmp_path
):
    spkid("export-kaldi", "--exp", finished_experiment, tmp_path / "data")
    for name in ("train", "enroll", "test"):
        data_directory = tmp_path / "data" / name
        command = [
            "compute-mfcc-feats",
            f"scp:{data_directory}/wav.scp",
            f"ark,scp:{data_directory}/feats.ark,{data_directory}/feats.scp",
        ]
        subprocess.run(command, check=True, capture_output=True)
        (data_directory / "wav.scp").unlink()
    assert "features.kind=kaldi" in run(corpus=tmp_path / "data", status=2).stderr
    run("--set=features.kind=kaldi", corpus=tmp_path / "data", until="evaluate")
    assert read_metrics(exp)["tic"] > 50
