"""Every shipped config, fusion, external embeddings and augmentation, from audio to scores."""

import h5py
import numpy as np
import pytest

from spkid.config.load import list_shipped_configs
from spkid.formats.kaldi.ark import write_ark
from tests.layouts import generate_noise, write_audio
from tests.runs import assert_same_scores, read_manifest_rows, read_metrics, read_scores, write_manifest


def compute_identification_accuracy(exp):
    """Return the fraction of tests whose top-scoring model is their speaker's. Chance is 1/6."""
    scores = read_scores(exp)
    enrolled = sorted({speaker for speaker, _ in scores})
    tests = {test for _, test in scores if test.split("-")[0] in enrolled}
    return np.mean(
        [test.startswith(max(enrolled, key=lambda speaker: scores[speaker, test])) for test in tests]
    )


@pytest.mark.parametrize("background", [True, False], ids=["background", "none"])
@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_fits_small_corpus_and_beats_chance(
    spkid, corpus, exp, store, name, background, request
):
    if name.startswith("pretrained"):
        request.getfixturevalue("campplus")
    rows = [row for row in read_manifest_rows(corpus) if background or row["role"] != "background"]
    manifest = write_manifest(exp.with_suffix(".csv"), rows)
    spkid("run", name, "--corpus", manifest, "--exp", exp, "--cache", store, "--until", "score")
    assert compute_identification_accuracy(exp) > 0.3


def test_wrong_text_rejected(run, exp, store):
    assert "Wrong text" in run("--cache", store, config="dtw", until="evaluate").stdout
    assert read_metrics(exp)["wrong_text"]["eer"] < 10


FUSION_CONFIG = "systems: {a: {extends: gmm-svm}, b: {extends: gmm-ubm}}\ncalibration: {changed: 0.5}\n"


def test_fusion_calibrated_on_held_out_speakers(run, exp, tmp_path):
    (tmp_path / "fusion.yaml").write_text(FUSION_CONFIG)
    run(config=tmp_path / "fusion.yaml", until="evaluate")
    assert read_metrics(exp)["calibrated"]
    assert read_metrics(exp)["cllr"] < 0.7

    def read_text_column(archive, name):
        with h5py.File(exp / f"{archive}.h5") as file:
            return file[name].asstr()[:].tolist()

    held_out = [
        {test.split("-")[0] for test in read_text_column(f"fold{fold}.a.scores", "utterance")}
        for fold in (1, 2)
    ]
    assert not held_out[0] & held_out[1]
    assert held_out[0] | held_out[1] == set(read_text_column("a.backend", "speaker"))
    assert held_out[0] == set(read_text_column("fold2.a.backend", "speaker"))
    with h5py.File(exp / "calibration.h5") as file:
        # 12 speakers have 2 models each, and 6 tests from the other sessions.
        assert (file["target"][:] & ~file["changed"][:]).sum() == 12 * 2 * 6
    all_pair_scores = read_scores(exp)
    listed_trials = list(all_pair_scores)[::-7]
    lines = (f"{int(test.startswith(speaker))} {speaker} {test}\n" for speaker, test in listed_trials)
    (tmp_path / "trials").write_text("".join(lines))
    run("--trials", tmp_path / "trials", config=tmp_path / "fusion.yaml")
    assert_same_scores(read_scores(exp), all_pair_scores, 0.01)


@pytest.mark.parametrize("extension", ["ark", "scp", "npz", "npy", "h5"])
def test_external_embedding_formats(run, corpus, exp, tmp_path, extension):
    names = [row["utterance"] for row in read_manifest_rows(corpus)]
    speaker_indices = [int(name[9:12]) for name in names]
    noise = np.random.default_rng(0).normal(0, 0.1, (len(names), 24))
    vectors = (np.eye(24)[speaker_indices] + noise).astype(np.float32)
    write_ark(tmp_path / "v", zip(names, vectors))
    np.savez(tmp_path / "v.npz", **dict(zip(names, vectors)))
    np.save(tmp_path / "v.npy", vectors)
    (tmp_path / "v.txt").write_text("\r\n".join(names))
    with h5py.File(tmp_path / "v.h5", "w") as file:
        file["ids"] = names
        file["embeddings"] = vectors
    overrides = [
        "vector=external",
        f"external.path={tmp_path}/v.{extension}",
        "scorer=cosine",
        "projection.centre=no",
    ]
    run(*(f"--set={override}" for override in overrides), config="gmm-ubm")
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    model = unit_vectors[[name.startswith("simulated012-0") for name in names]].mean(0)
    expected_score = unit_vectors[names.index("simulated013-1-1")] @ model / np.linalg.norm(model)
    assert read_scores(exp)["simulated012", "simulated013-1-1"] == pytest.approx(expected_score, abs=1e-5)


def test_missing_external_embedding_reported(run, tmp_path):
    np.savez(tmp_path / "v.npz", other=np.ones(3))
    assert (
        "simulated000-0-0"
        in run("--set=vector=external", f"--set=external.path={tmp_path}/v.npz", status=2).stderr
    )


def test_augmentation_seeded_and_uses_recorded_noises_and_responses(run, exp, tmp_path):
    def read_enrollment_frames():
        with h5py.File(exp / "feats-enrol.h5") as file:
            return file["utterance"].shape[0], file["frames"][:].tobytes()

    options = [
        f"--set=augment.{override}" for override in ("enrolment=2", "background=40", "speed=0.5", "codec=0.5")
    ]
    run(*options)
    first = read_enrollment_frames()
    assert first[0] == 18 * 3
    assert compute_identification_accuracy(exp) > 0.6
    run(*options, "--cache", tmp_path / "other", until="extract-feats")
    assert read_enrollment_frames() == first
    for key in ("noises", "responses"):
        write_audio(tmp_path / key / "one.wav", generate_noise(1, 1, 0.3))
        run(*options, f"--set=augment.{key}={tmp_path / key}", until="extract-feats")
        assert read_enrollment_frames() != first
