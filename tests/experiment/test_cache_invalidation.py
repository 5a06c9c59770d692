"""Results follow the content of the files and every setting, or the command explains why they do not."""

import errno
import fcntl
import json
import os
import shutil

import numpy as np
import pytest
import soundfile

from scripts.simulate import synthesize_voice
from spkid import Model, Speakers, Turn, export, write_rttm
from spkid.audio import file_digest
from spkid.config.load import load_config
from spkid.features.settings import FeatureSettings
from spkid.formats import digests
from spkid.formats.kaldi.ark import read_vectors
from tests import layouts
from tests.runs import list_built_archives, read_metrics, read_scores


@pytest.fixture
def corpus_copy(corpus, tmp_path):
    return shutil.copytree(corpus.parent, tmp_path / "copy")


def test_replaced_file_with_same_size_and_mtime_detected(
    run, spkid, corpus_copy, exp, expected_scores, monkeypatch
):
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    run(corpus=corpus_copy)
    with monkeypatch.context() as patch:
        patch.setattr(file_digest, "compute_file_digest", None)  # No file is read again.
        assert "stale" not in spkid("status", exp).stdout
    path = corpus_copy / "simulated012/session1/0.wav"
    old_stat = path.stat()
    soundfile.write(path, synthesize_voice(40, 0, 0, 1.5), 16000)
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert path.stat().st_size == old_stat.st_size
    assert "stale" in spkid("status", exp).stdout
    assert "feats-test" in list_built_archives(run(corpus=corpus_copy))
    trial = "simulated012", "simulated012-1-0"
    assert read_scores(exp)[trial] < expected_scores[trial] - 0.5


def test_restored_files_rebuild_nothing(run, spkid, corpus_copy, exp, tmp_path):
    run(corpus=corpus_copy)
    first = export(exp, tmp_path / "model.h5", far="0.01%")
    shutil.copytree(corpus_copy.rename(tmp_path / "backup"), corpus_copy, copy_function=shutil.copyfile)
    (tmp_path / ".model.h5.0123abcd.partial").touch()
    assert not list_built_archives(spkid("export", "--exp", exp, tmp_path / "model.h5"))
    assert (Model(first.path).key, Model(first.path).far) == (first.key, 0.0001)
    assert not list(tmp_path.glob(".*.partial"))
    shutil.rmtree(exp)
    run("--set", "description=Again", corpus=corpus_copy)
    assert export(exp, tmp_path / "again.h5").key == first.key


def test_archive_override_survives_source_experiment(run, spkid, exp, tmp_path, expected_scores):
    other = tmp_path / "other"
    run(exp=other, until="train-ubm")
    run("--set", "ubm.passes=9", until="prepare-data")
    spkid("adapt", "--exp", exp, "--ubm", other / "ubm.h5")
    run("--set", "ubm.gaussians=4", exp=other, until="train-ubm")
    spkid("clean", other)
    spkid("clean", exp)
    spkid("score", "--exp", exp)
    assert read_scores(exp) == expected_scores


def edit_saved_config(exp, old, new):
    text = (exp / "config.yaml").read_text()
    assert old in text
    (exp / "config.yaml").write_text(text.replace(old, new))


def test_failed_run_preserves_config_results_and_links(run, spkid, exp):
    run(until="evaluate")
    before = {path.name: path.read_bytes() for path in exp.iterdir() if path.is_file()}
    run("--set", "features.cepstra=20", "--set", "projection.nap=9000", until="evaluate", status=2)
    assert {path.name: path.read_bytes() for path in exp.iterdir() if path.is_file()} == before
    edit_saved_config(exp, "nap: up to 64", "nap: 9000")
    spkid("evaluate", "--exp", exp, status=2)
    assert not {"scores.txt", "metrics.json", "report.html"} & {path.name for path in exp.iterdir()}


def test_saved_config_edit_persists_until_overridden(run, spkid, exp, expected_scores):
    run()
    edit_saved_config(exp, "kernel: linear", "kernel: rbf")
    assert "svm.kernel" in run("--set", "svm.kernel=linear", status=2).stderr
    for command in (run, lambda: spkid("score", "--exp", exp), run):
        command()
        assert "kernel: rbf" in (exp / "config.yaml").read_text()
        assert read_scores(exp) != expected_scores
    run("--set", "svm.kernel=linear")
    run()
    assert read_scores(exp) == expected_scores


def test_fusion_config_edit_applies_to_inheriting_systems(run, exp):
    run(config="best", until="prepare-data")
    edit_saved_config(exp, "  vad: 40", "  vad: 33")
    run(config="best", until="prepare-data")
    systems = load_config(exp / "config.yaml").systems.values()
    assert [system[FeatureSettings].vad for system in systems] == [33, 50, 33, 33]


def test_missing_corpus_usable_only_with_prepared_settings(run, corpus_copy, exp, expected_scores):
    run(corpus=corpus_copy)
    shutil.rmtree(corpus_copy)
    for options in (["--trials", "nope.txt"], ["--set", "data.most_speakers=3"], ["--set", "seed=1"]):
        assert "does not exist" in run(*options, corpus=corpus_copy, status=2).stderr
    assert "is gone" in run(corpus=corpus_copy, until="evaluate").stderr
    assert read_scores(exp) == expected_scores


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("data: {most_speakers: 3}", "data.most_speakers"),
        ("svm: {sigma: 2}", "svm.sigma"),
        ("ivector: {rank: 5}", "ivector.rank"),
        ("norm: {utterances: 9}", "norm.utterances"),
        ("augment: {room: 1}", "augment.room"),
        ("{scorer: gmm-ubm, vector: ivector}", "vector"),
        ("svm: {c: 3}\nsystems: {a: {svm: {c: 2}}}", "svm.c"),
        ("svm: {kernel: rbf, sigma: 2}", None),
        ("{svm: {c: 3}, systems: {a: {scorer: cosine}, b: {}}}", None),
    ],
)
def test_unused_key_warning(run, tmp_path, text, key):
    (tmp_path / "base.yaml").write_text(text)
    stderr = run("--dry-run", config=tmp_path / "base.yaml").stderr
    warned_keys = [line.split()[1] for line in stderr.splitlines() if "changes nothing" in line]
    assert warned_keys == ([key] if key else [])


def test_repeated_options_not_dropped(run, spkid, corpus, exp):
    assert "--corpus takes one value" in run("--corpus", "other", status=2).stderr
    assert "--speakers takes" in spkid("speakers", "list", "--speakers=a", "--speakers", "b", status=2).stderr
    assert "svm.c=1 changes nothing" in run("--set", "svm.c=1", "--set", "svm.c=2", "--dry-run").stderr
    grid = ["--grid", "ubm.gaussians=2", "--grid", "ubm.gaussians=4"]
    table = spkid("sweep", "gmm-ubm", "--corpus", corpus, "--exp", exp, *grid, "--format", "csv").stdout
    assert len(table.strip().splitlines()) == 3


def test_evaluate_counts_all_rttm_files(spkid, tmp_path):
    for name, turns in {"a": [Turn(0, 2, "x")], "b": [Turn(0, 10, "x")]}.items():
        write_rttm(tmp_path / f"hypothesis-{name}", {name: turns})
        write_rttm(tmp_path / f"reference-{name}", {name: [Turn(0, 10, "x")]})
    options = [f"--rttm={tmp_path}/hypothesis-{name}" for name in "ab"]
    options += [f"--reference={tmp_path}/reference-{name}" for name in "ab"]
    assert json.loads(spkid("evaluate", *options, "--collar=0", "--json").stdout)["error"] == 40


def test_file_system_without_locks(run, exp, tmp_path, monkeypatch):
    run()
    export(exp, tmp_path / "model.h5")

    def fail_flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    with open(tmp_path / "model.h5") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)  # HDF5's own lock would now fail.
        monkeypatch.setattr(fcntl, "flock", fail_flock)
        assert Speakers(tmp_path / "model.h5", tmp_path / "store").enrol(
            "a", (synthesize_voice(50, 0, 0), 16000)
        )
    assert "has no file locks" in run(status=2).stderr


@pytest.fixture
def voxceleb(tmp_path):
    return layouts.write_voxceleb1(
        tmp_path / "vox", lambda speaker, take: synthesize_voice(speaker, take % 2, take, 1), train=4
    )


def test_export_kaldi_covers_voxceleb_trials(run, spkid, voxceleb, exp, tmp_path):
    run(corpus=voxceleb)
    spkid("export-kaldi", "--exp", exp, tmp_path / "data")
    models, tests = (read_vectors(tmp_path / f"data/{side}/vectors.scp") for side in ("enroll", "test"))
    speakers = {line.split()[0] for line in (tmp_path / "data/enroll/spk2utt").read_text().splitlines()}
    trials = [line.split() for line in (tmp_path / "data/trials").read_text().splitlines()]
    assert len(trials) == 66
    assert all(model in models and model in speakers and test in tests for model, test, _ in trials)
    run("--trials", tmp_path / "data/trials", corpus=tmp_path / "data", exp=tmp_path / "again")
    assert len(read_scores(tmp_path / "again")) == 66


def test_external_embeddings_use_corpus_names_with_trial_list(run, voxceleb, exp, tmp_path):
    names = [str(path.relative_to(voxceleb / "wav").with_suffix("")) for path in voxceleb.rglob("*.wav")]
    np.savez(tmp_path / "v.npz", **{name: np.eye(9)[int(name[5:7])] for name in names})
    changes = "vector=external", f"external.path={tmp_path}/v.npz", "scorer=cosine"
    run(*(f"--set={change}" for change in changes), config="gmm-ubm", corpus=voxceleb, until="evaluate")
    assert (read_metrics(exp)["eer"], read_metrics(exp)["targets"]) == (0, 18)


@pytest.mark.parametrize("config", ["gmm-svm", "gmm-ubm"])
def test_model_key_independent_of_thread_count(run, spkid, tmp_path, config):
    keys = []
    for jobs in (1, 2):
        run("--jobs", jobs, config=config, exp=tmp_path / str(jobs))
        keys.append(export(tmp_path / str(jobs), tmp_path / "model.h5", jobs=jobs).key)
    assert keys[0] == keys[1]


def test_rerun_retains_archive_override(run, spkid, exp, tmp_path):
    run("--set", "ubm.passes=1", exp=tmp_path / "other", until="train-ubm")
    run(until="prepare-data")
    spkid("score", "--exp", exp, "--ubm", tmp_path / "other/ubm.h5")
    assert not list_built_archives(run())
    assert "set aside: ubm" in run("--set", "features.cepstra=12").stderr


def test_saved_config_edit_cannot_change_named_scorer(run, spkid, exp):
    run(until="prepare-data")
    edit_saved_config(exp, "scorer: svm", "scorer: cosine")
    spkid("prepare-data", "--exp", exp)
    assert "scorer" in run(status=2).stderr
