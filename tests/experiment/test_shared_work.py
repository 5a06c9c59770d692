"""Each file is decoded once, and an untrained step processes each sound once."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice
from spkid import Model, Speakers, diarize, export
from spkid.audio import waveform
from spkid.features.extractor import Features
from spkid.formats.archive import Archive
from tests import layouts
from tests.runs import (
    assert_same_scores,
    list_built_archives,
    read_manifest_rows,
    read_scores,
    write_manifest,
)

PLUGIN_OPTIONS = ["--set", "vector=counted", "--set", "scorer=cosine", "--set", "projection.wccn=true"]


@pytest.fixture
def count_plugin_calls(tmp_path, monkeypatch, fresh_registry):
    """A function that returns the counting plug-in's number of calls per waveform digest."""
    monkeypatch.setenv("SPKID_PLUGINS", str(Path(__file__).parents[1] / "counted.py"))
    monkeypatch.setenv("COUNTED", str(tmp_path / "counted"))
    return lambda: Counter((tmp_path / "counted").read_text().split())


@pytest.fixture
def decoded_paths(monkeypatch):
    """The path of every file that is decoded, once per decoding."""
    paths = []
    read_blocks = waveform.read_blocks

    def record_and_read_blocks(clip, rate):
        paths.append(clip.path)
        return read_blocks(clip, rate)

    monkeypatch.setattr(waveform, "read_blocks", record_and_read_blocks)
    return paths


@pytest.mark.parametrize("max_in_memory_seconds", [600, 1])
def test_fusion_with_folds_and_copies_decodes_files_once(
    run, corpus, decoded_paths, monkeypatch, max_in_memory_seconds
):
    monkeypatch.setattr(waveform, "MAX_IN_MEMORY_SECONDS", max_in_memory_seconds)
    run("--set", "augment.background=40", "--set", "augment.enrolment=1", config="best")
    assert sorted(decoded_paths) == sorted(row["path"] for row in read_manifest_rows(corpus))


@pytest.mark.parametrize("roles", [("background", "enrol", "test"), ("enrol", "test")])
def test_waveform_method_processes_utterances_once(run, corpus, exp, tmp_path, count_plugin_calls, roles):
    rows = [row for row in read_manifest_rows(corpus) if row["role"] in roles]
    run(*PLUGIN_OPTIONS, config="gmm-ubm", corpus=write_manifest(tmp_path / "c.csv", rows))
    export(exp, tmp_path / "model.h5")
    assert list(count_plugin_calls().values()) == [1] * len(rows)


def test_utterance_on_both_trial_sides_computed_once(run, exp, tmp_path, count_plugin_calls):
    corpus = layouts.write_voxceleb1(
        tmp_path / "vox", lambda speaker, take: synthesize_voice(speaker, take % 2, take, 1), train=4
    )
    run(*PLUGIN_OPTIONS, config="gmm-ubm", corpus=corpus)
    assert set(count_plugin_calls().values()) == {1}
    shared = read_scores(exp)
    run(
        *PLUGIN_OPTIONS,
        "--set",
        "storage.skip=[raw]",
        config="gmm-ubm",
        corpus=corpus,
        exp=tmp_path / "plain",
    )
    assert_same_scores(shared, read_scores(tmp_path / "plain"))


def test_waveform_method_supports_augmentation_export_and_diarization(
    run, corpus, exp, tmp_path, count_plugin_calls
):
    run(*PLUGIN_OPTIONS, "--set", "augment.background=30", "--set", "augment.enrolment=1", config="gmm-ubm")
    assert Archive(exp / "raw-background.h5").count_rows("raw") == 108 + 30
    model = export(exp, tmp_path / "model.h5")
    speakers = Speakers(model, tmp_path / "team.db")
    speaker_rows = [row for row in read_manifest_rows(corpus) if row["speaker"] == "simulated012"]
    speakers.enrol("simulated012", *(row["path"] for row in speaker_rows if row["role"] == "enrol"))
    expected_score = read_scores(exp)["simulated012", speaker_rows[-1]["utterance"]]
    assert speakers.verify("simulated012", speaker_rows[-1]["path"]).score == pytest.approx(
        expected_score, abs=1e-3
    )
    conversation = np.concatenate(
        [synthesize_voice(speaker, 0, take, 6) for take, speaker in enumerate((12, 13, 12))]
    )
    turns = diarize(model, (conversation, RATE), 2)
    labels = [next(turn.speaker for turn in turns if turn.end > time) for time in (3, 9, 15)]
    assert labels == ["speaker1", "speaker2", "speaker1"]


def test_verify_decodes_once_and_runs_front_ends_once_per_sound(
    run, corpus, exp, tmp_path, decoded_paths, monkeypatch
):
    run("--set", "augment.background=20", config="best")
    speakers = Speakers(export(exp, tmp_path / "m.h5"), tmp_path / "team.db")
    first, second, *_ = read_manifest_rows(corpus)
    speakers.enrol("Zoé", first["path"])
    settings_per_call = []
    apply = Features.apply

    def record_and_apply(self, batch):
        settings_per_call.append(self.settings)
        return apply(self, batch)

    monkeypatch.setattr(Features, "apply", record_and_apply)
    decoded_paths.clear()
    speakers.verify("Zoé", second["path"])
    assert decoded_paths == [second["path"]]
    assert list(Counter(settings_per_call).values()) == [1] * 3


def test_model_embed_time_range(tmp_path, run, exp):
    run()
    model = Model(export(exp, tmp_path / "m.h5").path)
    first = synthesize_voice(12, 0, 0, 2)
    second = synthesize_voice(13, 0, 0, 2)
    both = np.concatenate([first, second]), RATE
    np.testing.assert_allclose(model.embed(both, len(first) / RATE), model.embed((second, RATE)), atol=1e-5)
    assert model.embed(both, end=2) @ model.embed((second, RATE)) < 0.9


def test_new_seed_rebuilds_only_random_methods(run):
    run(config="thesis")
    rebuilt = list_built_archives(run("--set", "seed=1", config="thesis"))
    assert "raw-test" in rebuilt
    assert "feats-test" not in rebuilt


def test_fusion_members_with_different_rates_enroll_separate_copies(run, corpus, exp, tmp_path):
    members = "{narrow: {features: {rate: 8000}}, wide: {}}"
    run("--set", f"systems={members}", "--set", "augment.enrolment=2", config="gmm-ubm")
    speakers = Speakers(export(exp, tmp_path / "model.h5"), tmp_path / "team.db")
    speaker_rows = [row for row in read_manifest_rows(corpus) if row["speaker"] == "simulated012"]
    speakers.enrol("simulated012", *(row["path"] for row in speaker_rows if row["role"] == "enrol"))
    expected_score = read_scores(exp)["simulated012", speaker_rows[-1]["utterance"]]
    assert speakers.verify("simulated012", speaker_rows[-1]["path"]).score == pytest.approx(
        expected_score, abs=1e-3
    )


def test_step_with_wrong_row_count_rejected(run, monkeypatch):
    apply = Features.apply

    def drop_first_row(self, batch):
        return {name: column[1:] for name, column in apply(self, batch).items()}

    monkeypatch.setattr(Features, "apply", drop_first_row)
    assert "features must give" in run(status=2).stderr


def test_changed_trial_list_processes_only_new_audio(run, exp, tmp_path, count_plugin_calls):
    corpus = layouts.write_voxceleb1(
        tmp_path / "vox", lambda speaker, take: synthesize_voice(speaker, take % 2, take, 1), train=4
    )
    lines = (corpus / "veri_test2.txt").read_text().splitlines(keepends=True)
    (tmp_path / "short.txt").write_text("".join(line for line in lines if "00002.wav" not in line))
    run(*PLUGIN_OPTIONS, "--trials", tmp_path / "short.txt", config="gmm-ubm", corpus=corpus)
    assert len(count_plugin_calls()) == 16 + 6
    run(*PLUGIN_OPTIONS, config="gmm-ubm", corpus=corpus)
    assert list(count_plugin_calls().values()) == [1] * (16 + 12)
    run(*PLUGIN_OPTIONS, config="gmm-ubm", corpus=corpus, exp=tmp_path / "fresh")
    assert_same_scores(read_scores(exp), read_scores(tmp_path / "fresh"))


@pytest.mark.parametrize("config", ["gmm-svm", "ivector"])
def test_changed_roles_and_names_decode_only_new_audio(run, corpus, exp, tmp_path, decoded_paths, config):
    rows = read_manifest_rows(corpus)
    options = "--set", "augment.background=0", "--set", "augment.enrolment=0"
    run(*options, config=config, corpus=write_manifest(tmp_path / "first.csv", rows[::2]))
    swapped_roles = {"enrol": "test", "test": "enrol"}
    changed_rows = [
        row | {"utterance": f"new-{index}", "role": swapped_roles.get(row["role"], row["role"])}
        for index, row in enumerate(rows)
    ]
    manifest = write_manifest(tmp_path / "second.csv", changed_rows)
    run(*options, config=config, corpus=manifest)
    assert sorted(decoded_paths) == sorted(row["path"] for row in rows)
    run(*options, config=config, corpus=manifest, exp=tmp_path / "fresh")
    assert_same_scores(read_scores(exp), read_scores(tmp_path / "fresh"))
    for name in ("frames", "wave_digest"):
        datasets = (Archive(path / "feats-test.h5").describe_datasets() for path in (exp, tmp_path / "fresh"))
        assert next(datasets)[name] == next(datasets)[name]


def test_shards_reuse_rows_of_earlier_run(run, spkid, corpus, exp, tmp_path, decoded_paths, expected_scores):
    rows = read_manifest_rows(corpus)
    run(corpus=write_manifest(tmp_path / "first.csv", rows[::2]), until="extract-feats")
    run(until="prepare-data")
    for shard in ("2/2", "1/2"):
        spkid("extract-feats", "--exp", exp, "--shard", shard)
    run()
    assert sorted(decoded_paths) == sorted(row["path"] for row in rows)
    assert_same_scores(read_scores(exp), expected_scores)


def test_changed_augmentation_reuses_no_copy(run, exp, tmp_path):
    options = "--set", "augment.enrolment=1"
    run(*options, "--set", "augment.noise=0")
    run(*options, "--set", "augment.noise=1")
    run(*options, "--set", "augment.noise=1", exp=tmp_path / "fresh")
    assert_same_scores(read_scores(exp), read_scores(tmp_path / "fresh"))


def test_damaged_archive_of_earlier_run_ignored(run, corpus, exp, tmp_path, expected_scores):
    run(corpus=write_manifest(tmp_path / "first.csv", read_manifest_rows(corpus)[::2]), until="extract-feats")
    (exp / "feats-test.h5").resolve().write_bytes(b"truncated")
    run()
    assert_same_scores(read_scores(exp), expected_scores)
