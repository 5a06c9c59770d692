"""Experiments on another toolkit's embeddings, and the export of neural embeddings for Kaldi."""

import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest

from spkid import embed, read_vectors, write_vectors
from spkid.arrays import normalize_length
from tests.networks import write_network
from tests.runs import assert_same_scores, read_manifest_rows, read_metrics, read_scores, write_manifest

CONFIG = """
vector: external
external: {path: [vox1/xvector.scp, vox2/xvector.scp]}
scorer: cosine
data: {corpus: vox1, background: vox2, trials: trials}
"""


def generate_embeddings(first_speaker, speaker_count):
    rng = np.random.default_rng(first_speaker)
    centers = {f"id{first_speaker + index}": rng.normal(1, 1, 8) for index in range(speaker_count)}
    return {
        f"{speaker}/video{take % 2}/{take:05}.wav": rng.normal(center, 0.5).astype(np.float32)
        for speaker, center in centers.items()
        for take in range(4)
    }


TEST_EMBEDDINGS = generate_embeddings(10270, 4)
BACKGROUND_EMBEDDINGS = generate_embeddings(20000, 24)
FIRST_KEY = next(iter(TEST_EMBEDDINGS))


def get_speaker(key):
    return key.partition("/")[0]


def write_data_directory(directory, embeddings):
    directory.mkdir(exist_ok=True)
    (directory / "utt2spk").write_text("".join(f"{key} {get_speaker(key)}\n" for key in embeddings))
    write_vectors(directory / "xvector.ark", embeddings)


@pytest.fixture
def run_external(spkid, tmp_path, exp):
    """A function that runs `CONFIG` on all pairs of `TEST_EMBEDDINGS`."""
    write_data_directory(tmp_path / "vox1", TEST_EMBEDDINGS)
    write_data_directory(tmp_path / "vox2", BACKGROUND_EMBEDDINGS)
    pairs = combinations(TEST_EMBEDDINGS, 2)
    lines = [f"{int(get_speaker(model) == get_speaker(test))} {model} {test}" for model, test in pairs]
    (tmp_path / "trials").write_text("\n".join(lines))
    (tmp_path / "config.yaml").write_text(CONFIG)

    def run_experiment(*settings, status=0):
        options = [f"--set={setting}" for setting in settings]
        return spkid("run", tmp_path / "config.yaml", "--exp", exp, *options, status=status)

    return run_experiment


def assert_centered_cosines(exp):
    mean = np.mean(list(BACKGROUND_EMBEDDINGS.values()), 0)
    directions = {key: normalize_length(embedding - mean) for key, embedding in TEST_EMBEDDINGS.items()}
    scores = read_scores(exp)
    assert len(scores) == 120
    assert_same_scores(scores, {pair: directions[pair[0]] @ directions[pair[1]] for pair in scores})


@pytest.mark.parametrize("directory", ["vox1", "meta", "."])
def test_evaluate_by_reads_voxceleb_metadata_near_utt2spk(run_external, exp, tmp_path, directory):
    nationalities = {"id10270": "UK", "id10271": "UK", "id10272": "India", "id10273": "India"}
    lines = [f"{speaker}\tf\t{nationality}\ttest\n" for speaker, nationality in nationalities.items()]
    table_path = tmp_path / directory / "vox1_meta.csv"
    table_path.parent.mkdir(exist_ok=True)
    table_path.write_text("".join(["VoxCeleb1 ID\tGender\tNationality\tSet\n", *lines]))
    run_external("evaluate.by=Nationality")
    breakdown = read_metrics(exp)["by"]["Nationality"]
    assert {name: metrics["targets"] for name, metrics in breakdown.items()} == {"India": 12, "UK": 12}


def test_added_corpus_reads_prefixed_keys(run_external, exp, tmp_path):
    embeddings = {f"background1/{key}": embedding for key, embedding in BACKGROUND_EMBEDDINGS.items()}
    write_vectors(tmp_path / "vox2/xvector.ark", embeddings)
    run_external()
    assert_centered_cosines(exp)


def test_run_needs_only_utt2spk_and_embeddings(run_external, exp):
    assert "no audio" in run_external().output
    assert_centered_cosines(exp)
    assert "duration" not in read_metrics(exp)["by"]


@pytest.mark.parametrize("setting", ["scorer=plda", "norm.method=as", "calibration.enabled=true"])
def test_trained_back_ends_run_without_audio(run_external, exp, setting):
    run_external(setting)
    assert read_metrics(exp)["eer"] < 20


def test_keys_match_without_audio_extension(run_external, tmp_path, exp):
    for directory in "vox1", "vox2":
        path = tmp_path / directory / "utt2spk"
        path.write_text(path.read_text().replace(".wav", ""))
    run_external()
    assert_centered_cosines(exp)


def test_utt2dur_duration_breakdown(run_external, tmp_path, exp):
    path = tmp_path / "vox1/utt2dur"
    path.write_text("".join(f"{key} {(0.5, 60)[index % 2]}\n" for index, key in enumerate(TEST_EMBEDDINGS)))
    run_external()
    assert len(read_metrics(exp)["by"]["duration"]) == 2
    path.write_text(f"{FIRST_KEY} nan")
    error = run_external(status=2).stderr
    assert "line 1 of utt2dur, expected seconds above 0, got 'nan'" in error
    assert "is not in utt2dur" in error


@pytest.mark.parametrize(
    ("key", "embedding", "message"),
    [
        (FIRST_KEY, TEST_EMBEDDINGS[FIRST_KEY], "match one key"),
        (FIRST_KEY, np.ones(8, np.float32), "another embedding in an earlier file"),
        ("id1/a/1.wav", list(TEST_EMBEDDINGS.values())[-1], "the embedding of a training utterance"),
    ],
)
def test_evaluated_utterance_in_background_rejected(run_external, tmp_path, key, embedding, message):
    write_data_directory(tmp_path / "vox2", BACKGROUND_EMBEDDINGS | {key: embedding})
    assert message in run_external(status=2).stderr


def test_files_of_different_dimensions_rejected(run_external, tmp_path):
    write_data_directory(tmp_path / "vox2", {key: row[:4] for key, row in BACKGROUND_EMBEDDINGS.items()})
    assert "Expected embedding dimension 8" in run_external(status=2).stderr


def test_audio_systems_rejected_without_audio(run_external, spkid, tmp_path):
    assert "This system needs audio" in run_external("vector=supervector", status=2).stderr
    arguments = "embed", "pretrained", tmp_path / "vox1", "--out", tmp_path / "out.npz"
    assert "has no audio" in spkid(*arguments, status=2).stderr


def test_export_kaldi_without_audio(run_external, spkid, tmp_path, exp):
    (tmp_path / "vox1/utt2dur").write_text("".join(f"{key} 2.5\n" for key in TEST_EMBEDDINGS))
    run_external()
    spkid("export-kaldi", "--exp", exp, tmp_path / "data")
    assert set((tmp_path / "data/test/utt2dur").read_text().split()[1::2]) == {"2.5"}
    assert not list(tmp_path.glob("data/*/wav.scp"))


@pytest.fixture
def exported_neural_experiment(spkid, corpus, tmp_path, exp):
    """The directory that `export-kaldi` writes for a plain cosine on a tiny network's embeddings."""
    rows = [row for row in read_manifest_rows(corpus) if row["role"] in ("enrol", "test")]
    manifest = write_manifest(tmp_path / "list.csv", rows)
    network = write_network(tmp_path / "n.onnx", framework="3d-speaker")
    config = tmp_path / "config.yaml"
    config.write_text(
        f"vector: neural\nscorer: cosine\nneural: {{model: {network}}}\nprojection: {{learn_from: none}}"
    )
    spkid("run", config, "--corpus", manifest, "--exp", exp, "--until", "score")
    spkid("export-kaldi", "--exp", exp, tmp_path / "data")
    return tmp_path / "data"


def test_export_kaldi_writes_network_output(exported_neural_experiment, tmp_path):
    directory = exported_neural_experiment / "test"
    actual = read_vectors(directory / "xvector.scp")
    expected = embed(tmp_path / "n.onnx", directory).vectors
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), atol=1e-4)


@pytest.mark.skipif(not shutil.which("ivector-mean"), reason="needs Kaldi")
def test_kaldi_scores_exported_xvectors(exported_neural_experiment):
    normalize = "ivector-normalize-length --scaleup=false"
    models = f"{normalize} scp:enroll/xvector.scp ark:- | ivector-mean ark:enroll/spk2utt ark:- ark:-"
    command = [
        "ivector-compute-dot-products",
        "cut -d' ' -f1,2 trials |",
        f"ark:{models} | {normalize} ark:- ark:- |",
        f"ark:{normalize} scp:test/xvector.scp ark:- |",
        "kaldi-scores",
    ]
    subprocess.run(command, cwd=exported_neural_experiment, check=True)
    actual, expected = (
        np.loadtxt(exported_neural_experiment / name, usecols=2) for name in ("kaldi-scores", "scores")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
