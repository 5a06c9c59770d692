"""Decisions when the enrollment and the tests share a channel that the training data does not have."""

import csv
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import soxr

from scripts.simulate import RATE, synthesize_voice
from spkid import Model, Speakers, SpkidError, UnsuitedAudio, export, match, run
from spkid.audio.channel_simulation import (
    apply_filter,
    apply_telephone_codec,
    generate_hall_response,
    mix_at_snr,
)
from spkid.audio.quality import compute_channel_powers, compute_quality_measures, find_voice_channels
from tests.runs import write_manifest

CHANNELS = {
    "clean": lambda samples: samples,
    "gsm": lambda samples: apply_telephone_codec(samples, RATE, "GSM610"),
    "clipped": lambda samples: (1.5 * samples / samples.std()).clip(-1, 1) / 2,
    "noise": lambda samples: mix_at_snr(
        samples, np.random.default_rng(len(samples)).standard_normal(len(samples), np.float32), 15
    ),
    "reverberation": lambda samples: apply_filter(
        samples, generate_hall_response(np.random.default_rng(3), RATE), None
    ),
}


def convert_to_narrowband(samples):
    return soxr.resample(soxr.resample(samples, RATE, 8000), 8000, RATE)


def make_stereo_call(left, right):
    """Return frames [samples, 2] in which `left` speaks on one channel, and then `right` on the other."""
    return np.column_stack([np.r_[left, 0 * right], np.r_[0 * left, right]])


@pytest.fixture(scope="module")
def libri_rows(real_data):
    with open(real_data / "libri.csv", newline="") as file:
        return [row | {"path": real_data / row["path"]} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def female_speakers(libri_rows):
    """For each of ten speakers, the samples of three `enrol` recordings and of two `test` recordings."""

    def read_samples(name, role, count):
        paths = [row["path"] for row in libri_rows if (row["speaker"], row["role"]) == (name, role)][:count]
        return [soundfile.read(path, 8 * RATE, dtype="float32")[0] for path in paths]

    names = sorted({row["speaker"] for row in libri_rows if (row["role"], row["sex"]) == ("enrol", "f")})[:10]
    return {
        name: {"enrol": read_samples(name, "enrol", 3), "test": read_samples(name, "test", 2)}
        for name in names
    }


@pytest.fixture(scope="module")
def libri_model(libri_rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("libri")
    rows = [row for index, row in enumerate(libri_rows) if row["role"] == "enrol" or index % 8 == 0]
    run("gmm-svm", write_manifest(directory / "c.csv", rows), directory / "exp", {"ubm.gaussians": 128})
    return export(directory / "exp", directory / "model.h5")


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("model_fixture", ["libri_model", "campplus"])
def test_verify_false_accept_rate_on_shared_channel(
    female_speakers, tmp_path, request, model_fixture, channel
):
    model = request.getfixturevalue(model_fixture)
    is_pretrained = model_fixture == "campplus"
    speakers = Speakers("pretrained" if is_pretrained else model, tmp_path / "team.db")
    apply_channel = CHANNELS[channel]
    enrolled_names = list(female_speakers)[:4]
    impostor_names = list(female_speakers)[4:]
    enrollments = {
        name: [(apply_channel(samples), RATE) for samples in female_speakers[name]["enrol"]]
        for name in enrolled_names
    }
    if channel == "gsm" and not is_pretrained:
        for name, audio in enrollments.items():
            with pytest.raises(UnsuitedAudio, match="no sound above"):
                speakers.enrol(name, audio)
        return
    for name, audio in enrollments.items():
        speakers.enrol(name, audio)
    target_decisions = []
    impostor_decisions = []
    for name in enrolled_names:
        for test_name in [name, *impostor_names]:
            decisions = target_decisions if test_name == name else impostor_decisions
            for samples in female_speakers[test_name]["test"]:
                with suppress(UnsuitedAudio):
                    decisions.append(speakers.verify(name, (apply_channel(samples), RATE)).accepted)
    assert len(impostor_decisions) >= 24  # Of 48; the others were refused.
    assert sum(impostor_decisions) <= 3
    if is_pretrained or channel == "clean":
        assert sum(target_decisions) >= 5  # Of 8.


def test_match_accepts_single_utterances_of_one_session(female_speakers, libri_model):
    verdicts = [
        match(libri_model, *((samples, RATE) for samples in recordings["enrol"][:2]))
        for recordings in female_speakers.values()
    ]
    assert sum(map(bool, verdicts)) >= 7  # Of 10.


def test_match_refuses_narrowband_enrollment_only(model, files):
    first, second = (soundfile.read(path, dtype="float32")[0] for path in files("simulated012", "enrol")[:2])
    with pytest.raises(SpkidError, match=r"no sound above [34],\d+ Hz.*pretrained"):
        match(model, (convert_to_narrowband(first), RATE), (second, RATE))
    match(model, (first, RATE), (convert_to_narrowband(second), RATE))


def test_background_resampled_to_enrollment_bandwidth(exported, rows, tmp_path):
    narrowband_rows = [dict(row) for row in rows]
    for row in narrowband_rows:
        if row["role"] != "background":
            samples, _ = soundfile.read(row["path"])
            row["path"] = tmp_path / f"{row['utterance']}.wav"
            soundfile.write(row["path"], convert_to_narrowband(samples), RATE)
    model = Model(
        exported("gmm-ubm", corpus=write_manifest(tmp_path / "c.csv", narrowband_rows)) / "model.h5"
    )
    assert model.systems[0].steps[1].settings.rate == 8000
    match(model, narrowband_rows[-1]["path"], narrowband_rows[-2]["path"])


def test_compute_quality_measures_on_noise_bursts():
    times = np.arange(4 * RATE) / RATE
    envelope = np.where(times % 1 < 0.5, 0.1, 0.001)
    bursts = (np.random.default_rng(0).standard_normal(len(times)) * envelope).astype(np.float32)
    quality = compute_quality_measures(bursts)
    assert quality.bandwidth_hz == 8000
    assert quality.snr_db == pytest.approx(40, abs=2)
    assert quality.crest_factor_db > 8
    assert compute_quality_measures(convert_to_narrowband(bursts)).bandwidth_hz == pytest.approx(
        3900, abs=150
    )
    assert compute_quality_measures(bursts.clip(-0.03, 0.03)).crest_factor_db < 3


def test_verdict_unchanged_by_duplicate_speaker(female_speakers, campplus, tmp_path):
    speakers = Speakers("pretrained", tmp_path / "team.db")
    recordings = next(iter(female_speakers.values()))
    enrollments = [(samples, RATE) for samples in recordings["enrol"]]
    test_audio = (recordings["test"][0], RATE)
    speakers.enrol("Ann", *enrollments[:2])
    expected = speakers.verify("Ann", test_audio)
    speakers.enrol("Anna", enrollments[2])
    assert expected.accepted
    assert speakers.verify("Ann", test_audio) == expected


def test_enrol_refuses_different_speakers(libri_rows, campplus, tmp_path):
    female_paths, male_paths = (
        [row["path"] for row in libri_rows if (row["role"], row["sex"]) == ("enrol", sex)][:2] for sex in "fm"
    )
    speakers = Speakers("pretrained", tmp_path / "team.db")
    with pytest.raises(SpkidError, match="different people"):
        speakers.enrol("Ann", *female_paths, *male_paths)
    speakers.enrol("Ann", *female_paths)
    with pytest.raises(SpkidError, match="Cannot add"):
        speakers.enrol("Ann", *male_paths, add=True)


def test_stereo_call_requires_channel(spkid, model, tmp_path):
    agent = synthesize_voice(12, 0, 0, 3)
    call = make_stereo_call(agent, synthesize_voice(13, 0, 0, 3))
    assert not find_voice_channels(compute_channel_powers(np.column_stack([agent, agent / 9]), RATE))
    assert not find_voice_channels(compute_channel_powers(np.column_stack([agent, 0 * agent]), RATE))
    path = tmp_path / "calls/ann/call.wav"
    path.parent.mkdir(parents=True)
    soundfile.write(path, call, RATE)
    enrol_command = ["enrol", model, "--speakers", tmp_path / "team.db", "Ann", path]
    for command in (enrol_command, ["prepare-data", tmp_path / "calls", "--exp", tmp_path / "exp"]):
        assert "different voices" in spkid(*command, status=2).stderr
    spkid(*enrol_command, "--channel", "right")
    speakers = Speakers(model, tmp_path / "team.db")
    with pytest.raises(SpkidError, match="different voices"):
        speakers.verify("Ann", (call, RATE))
    target_score = speakers.verify("Ann", (call, RATE), channel=1).score
    assert target_score > speakers.verify("Ann", path, channel="left").score + 3


def test_stereo_call_with_late_second_speaker(model, tmp_path):
    call = make_stereo_call(
        np.tile(synthesize_voice(12, 0, 0, 10), 20), np.tile(synthesize_voice(13, 0, 0, 10), 6)
    )
    soundfile.write(tmp_path / "call.flac", call, RATE)
    for audio in (tmp_path / "call.flac", (call, RATE)):
        with pytest.raises(SpkidError, match="different voices"):
            Speakers(model, tmp_path / "team.db").enrol("Ann", audio)
