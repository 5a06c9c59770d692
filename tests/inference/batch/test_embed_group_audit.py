"""The commands and functions `embed`, `group` and `audit`."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score

from scripts.simulate import synthesize_voice
from spkid import Model, SpkidError, audit, embed, group, group_vectors, read_vectors, write_vectors
from spkid.arrays import normalize_length
from spkid.clustering import agglomerative
from tests import layouts
from tests.runs import read_metrics, write_manifest


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """A directory with six recordings of each of four speakers, as s0/0.wav and so on."""
    root = tmp_path_factory.mktemp("recordings")
    return layouts.write_speaker_directories(
        root, lambda speaker, take: synthesize_voice(12 + speaker, 0, take, 4), 4, 6
    )


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def make_embeddings(speaker_count, row_count, noise_scale=0.6, dim=48):
    """Return length-normalized embeddings [rows, dim] around random speaker means, and their labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(speaker_count, size=row_count)
    means = rng.standard_normal((speaker_count, dim))
    embeddings = means[labels] + noise_scale * rng.standard_normal((row_count, dim))
    return normalize_length(embeddings).astype(np.float32), labels


@pytest.mark.parametrize("extension", ["npz", "ark", "h5"])
def test_embed_output_as_external_embeddings(spkid, model, recordings, tmp_path, extension):
    output_path = tmp_path / f"v.{extension}"
    for _ in range(2):
        spkid("embed", model, recordings, "--out", output_path)
    embeddings = read_vectors(output_path)
    assert len(embeddings) == 24
    np.testing.assert_allclose(embeddings["s1/2"], Model(model).embed(recordings / "s1/2.wav"), atol=1e-4)
    (tmp_path / "c.yaml").write_text(f"vector: external\nscorer: cosine\nexternal: {{path: {output_path}}}")
    spkid("run", tmp_path / "c.yaml", "--corpus", recordings, "--exp", tmp_path / "exp")
    assert read_metrics(tmp_path / "exp")["tic"] == 100


@pytest.mark.parametrize("extension", ["npz", "ark", "h5"])
def test_write_vectors_round_trip_over_several_chunks(tmp_path, extension):
    expected = {f"u{index}": row for index, row in enumerate(make_embeddings(3, 700, dim=100)[0])}
    path = tmp_path / f"v.{extension}"
    write_vectors(path, expected.items())
    actual = read_vectors(path)
    assert list(actual) == list(expected)
    np.testing.assert_array_equal(list(actual.values()), list(expected.values()))


def test_embed_names_match_across_input_types(model, recordings):
    list_path = recordings / "list.txt"
    list_path.write_text("path\ns0/0.wav\ns1/0.wav\n")
    for inputs in ([list_path], [recordings / "s0/0.wav", recordings / "s1/0.wav", recordings / "s0/0.wav"]):
        assert list(embed(model, *inputs).vectors) == ["s0/0", "s1/0"]
    assert "s1/5" in embed(model, recordings / "s0", recordings / "s1").vectors


@pytest.mark.parametrize(
    ("command", "output_name"), [("embed", "v.npz"), ("group", "g.csv"), ("audit", "a.csv")]
)
def test_batch_command_skips_bad_file_and_preserves_edited_output(
    spkid, model, recordings, tmp_path, command, output_name
):
    shutil.copytree(recordings, tmp_path / "copy")
    bad_path = tmp_path / "copy/s0/bad.wav"
    bad_path.write_text("no audio")
    output_path = tmp_path / output_name
    arguments = [command, model, tmp_path / "copy", "--out", output_path]
    (skipped,) = json.loads(spkid(*arguments, "--json", status=2).stdout)["skipped"]
    assert (skipped["audio"], skipped["code"]) == (str(bad_path), "not_audio")
    assert output_path.exists()
    output_path.write_text("mine")
    assert "exists" in spkid(*arguments, status=2).stderr
    assert output_path.read_text() == "mine"


def test_group_output_as_manifest(spkid, model, recordings, tmp_path):
    spkid("group", model, recordings, "--out", tmp_path / "g.csv")
    rows = read_csv_rows(tmp_path / "g.csv")
    speakers = [row["speaker"] for row in rows]
    assert adjusted_rand_score([os.path.dirname(row["path"]) for row in rows], speakers) == 1
    spkid("prepare-data", tmp_path / "g.csv", "--exp", tmp_path / "exp")
    spkid("embed", model, recordings, "--out", tmp_path / "v.npz")
    spkid("group", model, tmp_path / "v.npz", "--out", tmp_path / "v.csv")
    assert [row["speaker"] for row in read_csv_rows(tmp_path / "v.csv")] == speakers
    assert len(set(group(model, recordings, max_speakers=2).speakers.values())) == 2


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.6])
def test_build_dendrogram_matches_scipy(monkeypatch, threshold):
    monkeypatch.setattr(agglomerative, "TILE_SIZE", 64)
    embeddings, _ = make_embeddings(12, 200, noise_scale=1.2)
    expected = fcluster(linkage(embeddings, "average", "cosine"), 1 - threshold, "distance")
    for dendrogram in (
        agglomerative.build_dendrogram(embeddings),
        agglomerative.build_dendrogram(embeddings, threshold),
    ):
        assert (
            adjusted_rand_score(expected, dendrogram.assign_labels(dendrogram.count_clusters(threshold))) == 1
        )


@pytest.mark.parametrize(
    ("count_options", "expected_count"),
    [({}, 40), ({"num_speakers": 40}, 40), ({"max_speakers": 7}, 7), ({"min_speakers": 90}, 90)],
)
def test_group_vectors_speaker_count_on_large_input(monkeypatch, count_options, expected_count):
    monkeypatch.setattr(agglomerative, "MAX_EXACT_CLUSTERS", 50)
    monkeypatch.setattr(agglomerative, "TILE_SIZE", 64)
    embeddings, labels = make_embeddings(40, 1000, dim=192)
    speakers = list(
        group_vectors("pretrained", dict(enumerate(embeddings)), **count_options).speakers.values()
    )
    assert len(set(speakers)) == expected_count
    assert expected_count != 40 or adjusted_rand_score(labels, speakers) == 1


@pytest.mark.parametrize("channel_weight", [0, 3])
@pytest.mark.parametrize(("speaker_count", "row_count"), [(1, 1), (2, 30), (25, 200)])
def test_group_vectors_trained_model_on_common_channel(model, speaker_count, row_count, channel_weight):
    dim = Model(model).embedding_dim
    embeddings, labels = make_embeddings(speaker_count, row_count, noise_scale=1.5, dim=dim)
    embeddings += channel_weight / dim**0.5
    speakers = group_vectors(model, dict(enumerate(embeddings))).speakers
    assert adjusted_rand_score(labels, list(speakers.values())) == 1


def test_group_vectors_counts_duplicates_once(model):
    embeddings, labels = make_embeddings(6, 30, noise_scale=1.5, dim=Model(model).embedding_dim)
    rows = np.random.default_rng(0).permutation(60) % 30
    speakers = group_vectors(model, dict(enumerate(embeddings[rows]))).speakers
    assert adjusted_rand_score(np.array(labels)[rows], list(speakers.values())) == 1


def test_group_vectors_single_speaker():
    embeddings = dict(enumerate(make_embeddings(1, 30, dim=192)[0]))
    assert set(group_vectors("pretrained", embeddings).speakers.values()) == {"speaker1"}
    assert group_vectors("pretrained", {"a": embeddings[0]}).speakers == {"a": "speaker1"}
    with pytest.raises(SpkidError, match="cannot be of 31"):
        group_vectors("pretrained", embeddings, num_speakers=31)


def test_audit_finds_swapped_label(spkid, model, recordings, tmp_path):
    rows = [{"path": path, "speaker": f"={path.parent.name}"} for path in sorted(recordings.glob("*/*.wav"))]
    assert not audit(model, write_manifest(tmp_path / "c.csv", rows)).mislabelled
    rows[0]["speaker"] = "=s1"
    spkid("audit", model, write_manifest(tmp_path / "c.csv", rows), "--out", tmp_path / "a.csv")
    expected_row = {"path": str(rows[0]["path"]), "speaker": "'=s1", "likelier": "'=s0"}
    assert read_csv_rows(tmp_path / "a.csv") == [expected_row]


def test_group_and_audit_on_real_speech(real_data, campplus, tmp_path):
    test_rows = [row for row in read_csv_rows(real_data / "libri.csv") if row["role"] == "test"]
    names = sorted({row["speaker"] for row in test_rows})[:8]
    rows = [
        {"path": real_data / row["path"], "speaker": name}
        for name in names
        for row in [row for row in test_rows if row["speaker"] == name][:8]
    ]
    grouping = group("pretrained", write_manifest(tmp_path / "c.csv", rows))
    assert adjusted_rand_score([row["speaker"] for row in rows], list(grouping.speakers.values())) > 0.95

    impostor = next(row for row in test_rows if row["speaker"] not in names)
    rows.append({"path": real_data / impostor["path"], "speaker": names[6]})
    rows[0]["speaker"] = names[1]
    for row in rows[16:19]:
        row["speaker"] = "second name"
    for row in rows[24:32]:
        row["speaker"] = names[4]
    result = audit("pretrained", write_manifest(tmp_path / "c.csv", rows))
    relabellings = [(suspect.speaker, suspect.likelier) for suspect in result.mislabelled]
    assert relabellings == [(names[1], names[0]), (names[6], "")]
    assert result.one_voice == [[names[2], "second name"]]
    assert {name: list(map(len, clusters)) for name, clusters in result.two_voices.items()} == {
        names[4]: [8, 8]
    }


def test_embed_unlabelled_lists(model, recordings, tmp_path):
    paths = [recordings / "s0/0.wav", recordings / "s1/0.wav"]
    (tmp_path / "wav.scp").write_text("".join(f"u{index} {path}\n" for index, path in enumerate(paths)))
    lhotse_recordings = [
        {"id": f"u{index}", "sources": [{"source": str(path)}], "duration": 4}
        for index, path in enumerate(paths)
    ]
    (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, lhotse_recordings)))
    (tmp_path / "s.csv").write_text(f"utt,path,split\nu0,{paths[0]},dev\nu1,{paths[1]},train")
    for name in ("", "wav.scp", "r.jsonl", "s.csv"):
        assert list(embed(model, tmp_path / name).vectors) == ["u0", "u1"]
    latin1_path = os.fsdecode(bytes(tmp_path) + b"/Zo\xe9.wav")
    shutil.copy(paths[0], latin1_path)
    assert len(embed(model, latin1_path, paths[1].read_bytes()).vectors) == 2


def test_audit_refuses_input_as_output(spkid, model, recordings, tmp_path):
    manifest = tmp_path / "g.csv"
    spkid("group", model, recordings, "--out", manifest)
    assert "also an input" in spkid("audit", model, manifest, "--out", manifest, status=2).stderr


def test_group_vectors_refuses_wrong_dimension(model, recordings):
    with pytest.raises(SpkidError, match="Expected embedding dimension 192"):
        group_vectors("pretrained", embed(model, recordings / "s0").vectors)
