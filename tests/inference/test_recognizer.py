"""Enrollment, verification and identification with exported models, by the API and by the commands."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile

from scripts.simulate import synthesize_voice
from scripts.sounds import KINDS, RATE, synthesize_sound
from spkid import Model, Speakers, SpkidError, Utterance, export, run
from spkid.inference.speaker_store import SpeakerRecord
from tests.runs import write_manifest

ANN = "simulated012"
BOB = "simulated013"
IMPOSTOR = "simulated019"


@pytest.fixture
def speakers(model, files, tmp_path):
    """A store with Ann and Bob."""
    speakers = Speakers(model, tmp_path / "team.db")
    speakers.enrol("Ann", *files(ANN, "enrol"))
    speakers.enrol("Bob", *files(BOB, "enrol"))
    return speakers


def get_scores(identification):
    return {match.name: match.score for match in identification.ranking}


def assert_scores_match_experiment(exp, rows, store_path):
    lines = map(str.split, (exp / "scores.txt").read_text().splitlines())
    expected = {(name, utterance): float(score) for name, utterance, score in lines}
    tolerance = 2e-3 * np.std(list(expected.values()))
    speakers = Speakers(exp / "model.h5", store_path)
    for name in (ANN, BOB):
        first, *others = [row for row in rows if (row["speaker"], row["role"]) == (name, "enrol")]
        speakers.enrol(name, first["path"], text=first["text"])
        speakers.enrol(name, *(row["path"] for row in others), text=[row["text"] for row in others], add=True)
    for row in [row for row in rows if row["role"] == "test"][::8]:
        scores = get_scores(speakers.identify(row["path"], row["text"]))
        assert scores == pytest.approx(
            {name: expected[name, row["utterance"]] for name in (ANN, BOB)}, abs=tolerance
        )
        if speakers.model.supports_open_set:
            verdict = speakers.verify(BOB, soundfile.read(row["path"]), row["text"])
            assert verdict.score == pytest.approx(scores[BOB], abs=tolerance)


@pytest.mark.parametrize(
    "system",
    [
        *(["gmm-svm"], ["gmm-ubm"], ["ivector"], ["eigenvoices"], ["best"], ["dtw"], ["hmm"], ["vq"]),
        ["gmm-svm", "adapt.per=speaker", "svm.kernel=rbf", "augment.enrolment=2"],
        ["gmm-svm", "svm.impostors=enrolled", "calibration.enabled=true"],
    ],
    ids=" ".join,
)
def test_scores_match_score_stage(system, exported, rows, tmp_path):
    assert_scores_match_experiment(exported(*system), rows, tmp_path / "store")


def test_scores_without_background_independent_of_name(exported, rows, files, tmp_path):
    corpus = write_manifest(tmp_path / "corpus.csv", [row for row in rows if row["role"] != "background"])
    exp = exported("gmm-svm", corpus=corpus)
    assert_scores_match_experiment(exp, rows, tmp_path / "store")
    speakers = Speakers(exp / "model.h5", tmp_path / "store")
    speakers.enrol("Ann", *files(ANN, "enrol"))
    scores = get_scores(speakers.identify(files(ANN, "test")[0]))
    assert scores["Ann"] == pytest.approx(scores[ANN], abs=1e-4)


def test_enrol_under_background_speaker_name(speakers, files):
    names = [f"simulated{index:03}" for index in range(4)]
    for name in names:
        speakers.enrol(name, *files(ANN, "enrol"))
    assert len({speakers.verify(name, files(ANN, "test")[0]).score for name in ["Ann", *names]}) == 1


def test_enrol_arrays_matches_files(exported, files, tmp_path):
    exp = exported("gmm-svm", "adapt.per=speaker", "svm.kernel=rbf", "augment.enrolment=2")
    speakers = Speakers(exp / "model.h5", tmp_path / "store")
    speakers.enrol("files", *files(ANN, "enrol"))
    speakers.enrol("arrays", *(soundfile.read(path, dtype="int16") for path in files(ANN, "enrol")))
    test_path = files(ANN, "test")[0]
    expected = speakers.verify("files", test_path).score
    assert speakers.verify("arrays", test_path).score == pytest.approx(expected, abs=1e-4)


def test_enrol_add_and_replace(speakers, files):
    audio = files(ANN, "test")[0]
    bob_test = files(BOB, "test")[0]
    bob_score = speakers.verify("Bob", bob_test).score
    for name, options, message in [
        ("Ann", {}, "already enrolled"),
        ("Anne", {"add": True}, "nothing to add to"),
        ("Unknown", {}, "reserved"),
        ("a\nb", {}, "printable"),
    ]:
        with pytest.raises(SpkidError, match=message):
            speakers.enrol(name, audio, **options)
    assert speakers.enrol("Ann", audio, add=True).recordings == 4
    with pytest.raises(SpkidError, match="twice"):
        speakers.enrol("Ann", audio, add=True)
    assert speakers.enrol("Ann", audio, replace=True).recordings == 1
    assert speakers.verify("Bob", bob_test).score == bob_score


@pytest.mark.parametrize("kind", [*KINDS, "silence", "too short"])
def test_enrol_and_identify_refuse_non_speech(kind, model, tmp_path):
    special_samples = {
        "silence": np.zeros(RATE),
        "too short": synthesize_voice(12, 1, 0)[RATE : RATE + RATE // 8],
    }
    samples = special_samples[kind] if kind in special_samples else synthesize_sound(kind, 1)
    speakers = Speakers(model, tmp_path / "store")
    for function in (partial(speakers.enrol, "Ann"), speakers.identify):
        with pytest.raises(SpkidError, match="speech|silence"):
            function((samples, RATE))
    assert not (tmp_path / "store").exists()


def test_threshold_speaker_count_and_extrapolation(speakers, files):
    test_path = files(ANN, "test")[0]
    verdict = speakers.verify("Ann", test_path, far=0.2)
    identification = speakers.identify(test_path, far=0.2)
    assert identification.threshold == speakers.model.threshold(1 - 0.8**0.5).score > verdict.threshold
    assert not verdict.extrapolated
    assert speakers.verify("Ann", test_path, far=1e-6).extrapolated


def test_text_dependent_model_requires_enrolled_text(exported, files, tmp_path):
    speakers = Speakers(exported("dtw") / "model.h5", tmp_path / "store")
    speakers.enrol("Ann", files(ANN, "enrol")[0], text="one")
    speakers.enrol("Bob", files(BOB, "enrol")[1], text="two")
    test_path = files(ANN, "test")[0]
    assert [match.name for match in speakers.identify(test_path, "One!").ranking] == ["Ann"]
    for text, message in [("", "--text"), ("two", "Ann never enrolled 'two'")]:
        with pytest.raises(SpkidError, match=message):
            speakers.verify("Ann", test_path, text)


def test_enrol_verify_identify_commands(spkid, model, exported, files, tmp_path):
    store = ["--speakers", tmp_path / "team.db"]
    target = files(ANN, "enrol")[0]
    impostor = files(IMPOSTOR, "unknown")[0]
    spkid("enrol", model, *store, "Zoe\u0301 007", *files(ANN, "enrol"))
    assert spkid("verify", model, *store, "Zoé 007", target, "--far=5%").stdout.startswith("accepted")
    rejected = spkid("verify", model, *store, "Zoé 007", impostor, "--json", "--far", "0,1%", status=1)
    assert json.loads(rejected.stdout).items() >= {"accepted": False, "far": 0.001}.items()
    results = json.loads(spkid("identify", model, *store, target, impostor, "--json", "--far=5%").stdout)
    assert [result["name"] for result in results] == ["Zoé 007", None]
    assert f"{impostor}: unknown" in spkid("identify", model, *store, impostor).stdout
    soundfile.write(tmp_path / "tone.wav", synthesize_sound("tone"), RATE)
    for arguments, message in [
        ([model, *store, "Bob", target], "Bob is not enrolled"),
        ([model, *store, "Zoé 007", tmp_path / "tone.wav"], "not speech"),
        ([model, *store, "Zoé 007", target, "--far", "0.5"], "% sign"),
        ([model, *store, "Zoé 007", target, "--far", "0"], "above 0"),
        ([exported("gmm-ubm") / "model.h5", *store, "Zoé 007", target], "another model"),
        ([model.with_name("ubm.h5"), *store, "Zoé 007", target], "spkid export"),
        ([target, *store, "Zoé 007", target], "not a spkid archive"),
    ]:
        assert message in spkid("verify", *arguments, status=2).stderr
    assert json.loads(spkid("speakers", "list", *store, "--json").stdout)[0]["recordings"] == 3
    spkid("speakers", "remove", *store, "Zoé 007")
    assert json.loads(spkid("speakers", "list", *store, "--json").stdout) == []


def test_export_overwrites_only_same_model(spkid, model, exported, tmp_path):
    path = tmp_path / "model.h5"
    export(model.parent, path)
    result = spkid("export", "--exp", model.parent, path, "--far", "5%", "--json")
    assert json.loads(result.stdout)["far"] == 0.05
    assert Model(path).key == Model(model).key
    assert Model(path).threshold() == Model(model).threshold(0.05)
    assert "is not this model" in spkid("export", "--exp", exported("gmm-ubm"), path, status=2).stderr


def test_export_refuses_jointly_trained_scorer(spkid, corpus, tmp_path):
    spkid("prepare-data", corpus, "--config", "mlp", "--exp", tmp_path)
    assert "cannot enrol one more" in spkid("export", "--exp", tmp_path, tmp_path / "m", status=2).stderr


def test_run_on_arrays_matches_files(rows, corpus, tmp_path):
    label_columns = ("speaker", "role", "session", "sex", "text")
    utterances = [
        Utterance(
            soundfile.read(row["path"]), *(row[column] for column in label_columns), name=row["utterance"]
        )
        for row in rows
    ]
    settings = {"ubm.gaussians": 16}
    actual = run("gmm-ubm", utterances, tmp_path / "arrays", settings)
    expected = run("gmm-ubm", corpus, tmp_path / "files", settings)
    assert actual["targets"] == expected["targets"] == 36
    assert (tmp_path / "arrays/scores.txt").read_text() == (tmp_path / "files/scores.txt").read_text()


def test_commands_expand_audio_directory(spkid, model, files, tmp_path):
    directory = files(ANN, "enrol")[0].parent
    store = ["--speakers", tmp_path / "store"]
    recording_count = json.loads(spkid("enrol", model, *store, "Zoé", directory, "--json").stdout)[
        "recordings"
    ]
    assert recording_count == len(list(directory.glob("*.wav"))) > 1
    assert spkid("identify", model, *store, directory).stdout.count(".wav: ") == recording_count
    assert "no audio files" in spkid("identify", model, *store, tmp_path, status=2).stderr


def test_missing_name_and_misplaced_store_errors(spkid, model, files, tmp_path):
    store_path = tmp_path / "store"
    audio = files(ANN, "enrol")
    assert "NAME" in spkid("enrol", model, "--speakers", store_path, *audio, status=2).stderr
    spkid("enrol", model, "--speakers", store_path, "Zoé", *audio)
    stderr = spkid("inspect", store_path, status=2).stderr
    assert "--speakers" in stderr
    assert "delete" not in stderr


def test_enrol_distinguishes_recordings_with_same_prefix(speakers):
    beep = 0.3 * np.sin(np.arange(1600) / 3)
    first, second = ((np.r_[beep, synthesize_voice(12, 1, take)], RATE) for take in (7, 8))
    assert speakers.enrol("Cy", first, second).recordings == 2
    with pytest.raises(SpkidError, match="twice"):
        speakers.enrol("Cy", second, add=True)


def test_identify_and_track_continue_past_bad_file(spkid, speakers, files, tmp_path):
    shutil.copytree(files(ANN, "test")[0].parent, tmp_path / "new")
    soundfile.write(tmp_path / "new/1-silent.wav", np.zeros(RATE), RATE)
    arguments = [speakers.model.path, "--speakers", speakers.store.path, tmp_path / "new"]
    result = spkid("identify", *arguments, "--json", status=2)
    assert ["error" in record for record in json.loads(result.stdout)] == [False, True, False, False]
    assert "1-silent.wav: it is all silence" in result.stderr
    result = spkid("track", *arguments, "--rttm", tmp_path / "hypothesis.rttm", "--json", status=2)
    assert list(json.loads(result.stdout)) == ["0", "1", "2"]
    assert "1-silent.wav" in result.stderr


@pytest.mark.parametrize("bias", [np.nan, np.inf, 7e35])
def test_invalid_score_raises_error(speakers, files, bias):
    speaker_model = speakers.store.read_speaker_model("Ann")
    speaker_model[0]["bias"] = np.array([bias], np.float32)
    speakers.store.update_speaker("Ann", lambda stored_tables: SpeakerRecord(speaker_model, stored_tables))
    for function in (partial(speakers.verify, "Ann"), speakers.identify):
        with pytest.raises(SpkidError, match="team.db is damaged"):
            function(files(IMPOSTOR, "unknown")[0])
