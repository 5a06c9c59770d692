"""Diarization and tracking, through the API and the commands."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

from scripts.simulate import synthesize_voice
from scripts.sounds import RATE, synthesize_sound
from spkid import Model, Speakers, SpkidError, Turn, diarize, evaluate_turns, read_rttm, track, write_rttm
from spkid.audio.clips import Clip, read_clip
from spkid.diarization import clustering, frame_labels, pipeline, vad_segmentation
from tests.networks import write_network

SPEAKER_NAMES = {12: "Ann", 13: "Bob", 19: "an impostor"}


class Conversation(NamedTuple):
    """Simulated audio and its reference turns."""

    samples: np.ndarray
    turns: list[Turn]

    @property
    def audio(self):
        return self.samples, RATE


def simulate_conversation(speaker_order):
    """Return a turn for each speaker in `speaker_order`. A pause follows every third turn."""
    parts = []
    turns = []
    for index, speaker in enumerate(speaker_order):
        start = sum(map(len, parts)) / RATE
        seconds = 4 + index % 3
        parts.append(synthesize_voice(speaker, 0, 10 + index, seconds))
        if index % 3 == 2:
            parts.append(np.zeros(2 * RATE, np.float32))
        turns.append(Turn(start, start + seconds, SPEAKER_NAMES[speaker]))
    return Conversation(np.concatenate(parts), turns)


@pytest.fixture(scope="module")
def conversation():
    return simulate_conversation([12, 13, 12, 19, 13, 19, 12, 13, 19])


TRACKING_THRESHOLD = 3
"""The model is trained on words, so its own threshold for free speech has an offset."""


@pytest.fixture
def enrolled_speakers(model, tmp_path):
    speakers = Speakers(model, tmp_path / "team.db")
    for speaker in (12, 13):
        utterances = [(synthesize_voice(speaker, 0, index, 6), RATE) for index in range(3)]
        speakers.enrol(SPEAKER_NAMES[speaker], *utterances)
    return speakers


def compute_metrics(reference, hypothesis, **options):
    return evaluate_turns({"talk": reference}, {"talk": hypothesis}, **options)["recordings"]["talk"]


def get_speaker_durations(turns):
    return sorted(frame_labels.compute_speaker_durations(turns).values())


@pytest.mark.parametrize("chunk_segment_count", [300, 25])
def test_diarize_finds_turns_and_speaker_count(model, conversation, chunk_segment_count, monkeypatch):
    monkeypatch.setattr(vad_segmentation, "CHUNK_SEGMENT_COUNT", chunk_segment_count)
    monkeypatch.setattr(clustering, "CHUNK_SEGMENT_COUNT", chunk_segment_count)
    turns = diarize(Model(model), conversation.audio)
    metrics = compute_metrics(conversation.turns, turns)
    assert metrics["speakers_found"] == 3
    assert metrics["error"] < 3
    assert turns[0].speaker == "speaker1"


def test_diarize_single_speaker(model):
    assert len(get_speaker_durations(diarize(model, simulate_conversation([13] * 6).audio))) == 1


def test_num_speakers_separates_similar_voices(model):
    model = Model(model).with_hyperparameters({"merge_threshold": -1e6})
    dialogue = simulate_conversation([12, 13] * 3)
    assert len(get_speaker_durations(diarize(model, dialogue.audio))) == 1
    assert compute_metrics(dialogue.turns, diarize(model, dialogue.audio, num_speakers=2))["error"] < 3


def test_num_speakers_above_segment_count(model, conversation, caplog):
    audio = conversation.samples[:RATE], RATE
    assert diarize(model, audio, num_speakers=5) == diarize(model, audio)
    assert "expected at least 5 speakers" in caplog.text


def test_diarize_music_returns_no_turns(model):
    assert diarize(Model(model), (synthesize_sound("chords", 0, 6), RATE)) == []


def test_diarize_one_second_of_speech(model, conversation):
    turns = diarize(Model(model), (conversation.samples[:RATE], RATE))
    assert [turn.speaker for turn in turns] == ["speaker1"]


def test_diarize_without_turns_warns(model, conversation, monkeypatch, caplog):
    monkeypatch.setattr(frame_labels.FrameLabels, "to_turns", lambda *_: [])
    assert diarize(model, conversation.audio) == []
    assert "no speech" in caplog.text


def test_track_names_only_enrolled_speakers(enrolled_speakers, conversation):
    turns = track(enrolled_speakers, conversation.audio, threshold=TRACKING_THRESHOLD)
    assert {turn.speaker for turn in turns} == {"Ann", "Bob", "unknown"}
    assert compute_metrics(conversation.turns, turns, enrolled=["Ann", "Bob"])["error"] < 3


def test_diarize_rejects_model_without_ubm_or_embeddings(exported, conversation):
    with pytest.raises(SpkidError, match="with a UBM"):
        diarize(Model(exported("vq") / "model.h5"), conversation.audio)


def test_build_diarizer_selects_neural_stages_for_user_network(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "load_segmentation_network", lambda: None)
    network_path = write_network(tmp_path / "n.onnx", framework="wespeaker")
    user_model = Model(exported("pretrained", "scorer=cosine", f"neural.model={network_path}") / "model.h5")
    actual = pipeline.build_diarizer(user_model)
    expected = pipeline.build_diarizer(Model("pretrained"))
    assert actual.segmenter.func is expected.segmenter.func is pipeline.segment_with_network
    assert actual.adapts_plda
    assert not expected.adapts_plda
    assert actual.resegmenter is expected.resegmenter


def test_diarize_track_and_evaluate_commands(spkid, model, enrolled_speakers, conversation, tmp_path):
    audio_path = tmp_path / "team talk.v2.wav"
    reference_path = tmp_path / "reference.rttm"
    hypothesis_path = tmp_path / "hypothesis.rttm"
    timeline_path = tmp_path / "timeline.svg"
    soundfile.write(audio_path, *conversation.audio)
    write_rttm(reference_path, {"team talk.v2": conversation.turns})
    spkid(
        "diarize",
        model,
        audio_path,
        "--rttm",
        hypothesis_path,
        "--timeline",
        timeline_path,
        "--num-speakers",
        3,
    )
    assert ">speaker3<" in timeline_path.read_text()
    result = spkid("evaluate", "--rttm", hypothesis_path, "--reference", reference_path, "--json")
    metrics = json.loads(result.stdout)
    assert metrics["error"] < 3
    assert metrics["right_counts"] == 1

    database_options = ["--speakers", enrolled_speakers.store.path]
    tracking_path = tmp_path / "tracking.rttm"
    result = spkid(
        "track",
        model,
        *database_options,
        audio_path,
        "--rttm",
        tracking_path,
        "--json",
        f"--threshold={TRACKING_THRESHOLD}",
    )
    assert json.loads(result.stdout)["team talk.v2"][0]["speaker"] == "Ann"
    assert read_rttm(tracking_path)["team talk.v2"][0].speaker == "Ann"
    result = spkid("evaluate", "--rttm", tracking_path, "--reference", reference_path, *database_options)
    assert "Identification error" in result.stdout

    assert "exists" in spkid("diarize", model, audio_path, "--rttm", reference_path, status=2).stderr
    write_rttm(tmp_path / "other.rttm", {"other": conversation.turns})
    result = spkid("evaluate", "--rttm", hypothesis_path, "--reference", tmp_path / "other.rttm", status=2)
    assert "lacks these recordings" in result.stderr


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({"max_speakers": 2}, 2), ({"min_speakers": 4}, 4), ({"min_speakers": 2, "max_speakers": 5}, 3)],
)
def test_diarize_respects_speaker_count_range(model, conversation, options, expected_count):
    durations = get_speaker_durations(diarize(model, conversation.audio, **options))
    assert len(durations) == expected_count
    assert durations[-2] > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_speakers": 3, "max_speakers": 2}, r"max_speakers \(2\) must be at least min_speakers \(3\)"),
        ({"num_speakers": 2, "max_speakers": 2}, "not both"),
        ({"num_speakers": 0}, "num_speakers must be at least 1, not 0"),
    ],
)
def test_diarize_rejects_invalid_speaker_count_range(model, conversation, options, message):
    with pytest.raises(SpkidError, match=message):
        diarize(model, conversation.audio, **options)


@pytest.mark.parametrize(
    "regions_text",
    [
        "1\t3.5\tone\n\\\t0\t9\n5,0\t16\n",
        "talk 1 1 3.5\ntalk 1 5 16\n",
        "SPEAKER talk 1 1 2.5 x x a\nSPEAKER talk 1 5 11 x x a\n",
    ],
)
def test_diarize_turns_cover_speech_regions(spkid, model, conversation, tmp_path, regions_text):
    soundfile.write(tmp_path / "talk.wav", *conversation.audio)
    (tmp_path / "speech").write_text(regions_text)
    result = spkid("diarize", model, tmp_path / "talk.wav", "--speech", tmp_path / "speech", "--json")
    turns = [Turn(**fields) for fields in json.loads(result.stdout)["talk"]]
    metrics = compute_metrics([Turn(1, 3.5, "a"), Turn(5, 16, "a")], turns, collar=0)
    assert metrics["missed"] + metrics["false_alarm"] < 0.01


def test_speech_regions_follow_channel_and_duration(spkid, model, conversation, tmp_path):
    audio_path = tmp_path / "7.wav"
    regions_path = tmp_path / "speech.txt"
    soundfile.write(audio_path, np.column_stack([conversation.samples] * 2), RATE)
    regions_path.write_text("7 1 0 3\n7 2 5 8\n")
    result = spkid("diarize", model, audio_path, "--speech", regions_path, "--channel", "right", "--json")
    turns = json.loads(result.stdout)["7"]
    assert (turns[0]["start"], turns[-1]["end"]) == (5, 8)
    regions_path.write_text("1500.5, 4000\n")
    assert "in seconds" in spkid("diarize", model, audio_path, "--speech", regions_path, status=2).stderr


def test_diarize_call_with_one_speaker_per_channel(model, enrolled_speakers):
    left = np.r_[synthesize_voice(12, 0, 20, 9), np.zeros(7 * RATE)]
    right = np.r_[np.zeros(7 * RATE), synthesize_voice(13, 0, 20, 9)]
    call = np.column_stack([left + right / 30, right / 3 + left / 90]), RATE
    reference = [Turn(0, 9, "Ann"), Turn(7, 16, "Bob")]
    assert compute_metrics(reference, diarize(model, call))["error"] < 2
    tracked_turns = track(enrolled_speakers, call, threshold=TRACKING_THRESHOLD)
    assert compute_metrics(reference, tracked_turns, enrolled=["Ann", "Bob"])["error"] < 2
    assert {turn.speaker for turn in diarize(model, call, max_speakers=1)} == {"speaker1"}


def test_diarize_call_with_several_speakers_on_one_channel(model, conversation):
    is_left = np.ones(len(conversation.samples), bool)
    for start, end, speaker in conversation.turns:
        is_left[round(start * RATE) : round(end * RATE)] = speaker != "Bob"
    call = np.column_stack([conversation.samples * is_left, conversation.samples * ~is_left])
    assert compute_metrics(conversation.turns, diarize(model, (call, RATE)))["error"] < 3


@pytest.mark.parametrize(("mix_labels", "end_seconds"), [([0, 0, 1, 1, -1], 8), ([0, 0, 1, 1, 2], 10)])
def test_diarize_call_with_absent_or_short_mix_cluster(model, monkeypatch, mix_labels, end_seconds):
    labels_by_recording = iter([[0, 0, -1, -1, -1], [-1, -1, 0, 1, 1], mix_labels])

    def label_frames(*_):
        return frame_labels.FrameLabels(np.array(next(labels_by_recording))[:, None], 2, 0)

    monkeypatch.setattr(pipeline.Diarizer, "label_frames", label_frames)
    left = np.r_[synthesize_voice(12, 0, 20, 4), np.zeros(6 * RATE)]
    right = np.r_[np.zeros(4 * RATE), synthesize_voice(13, 0, 20, 6)]
    expected = [(0, 4, "speaker1"), (4, end_seconds, "speaker2")]
    assert diarize(model, (np.column_stack([left, right]), RATE)) == expected


def test_diarize_call_numbers_speakers_by_channel(model):
    first = synthesize_voice(12, 0, 20, 6)
    second = synthesize_voice(13, 0, 20, 6)
    call = np.column_stack([np.r_[0 * first, second], np.r_[first, 0 * second]])
    assert [turn.speaker for turn in diarize(model, (call, RATE))] == ["speaker2", "speaker1"]


def test_diarize_command_overwrites_only_unedited_output(spkid, model, conversation, tmp_path):
    audio_path = tmp_path / "talk.wav"
    rttm_path = tmp_path / "a.rttm"
    soundfile.write(audio_path, *conversation.audio)
    command = ["diarize", model, audio_path, "--rttm", rttm_path, "--captions", tmp_path / "{name}.srt"]
    spkid(*command)
    spkid(*command, "--max-speakers", 1)
    assert (tmp_path / "talk.srt").read_text().startswith("1\n00:00:00,")
    assert "speaker2" not in rttm_path.read_text()
    edited_text = rttm_path.read_text().replace("speaker1", "speakerA")
    rttm_path.write_text(edited_text)
    assert "exists" in spkid(*command, status=2).stderr
    assert rttm_path.read_text() == edited_text


@pytest.mark.parametrize(
    ("dataset", "is_downmixed", "max_der", "max_der_with_count"),
    [("meetings", True, 15, 23), ("calls", True, 8, 8), ("calls", False, 11, 11)],
)
def test_pretrained_der_on_real_speech(
    real_data, campplus, hub, dataset, is_downmixed, max_der, max_der_with_count
):
    reference = read_rttm(real_data / dataset / "reference.rttm")
    model = Model("pretrained")
    hypothesis = {}
    hypothesis_with_count = {}
    for name, turns in reference.items():
        samples, rate = soundfile.read(real_data / dataset / f"{name}.flac", always_2d=True)
        audio = (samples.mean(1) if is_downmixed else samples), rate
        hypothesis[name] = diarize(model, audio)
        hypothesis_with_count[name] = diarize(model, audio, len({turn.speaker for turn in turns}))
    assert evaluate_turns(reference, hypothesis)["error"] < max_der
    # A meeting's speaker count includes people who speak only in overlaps.
    assert evaluate_turns(reference, hypothesis_with_count)["error"] < max_der_with_count


@pytest.mark.parametrize("delay", [0.37, 1.3, 4.1])
def test_pretrained_separates_similar_speakers_at_any_window_offset(real_data, campplus, hub, delay):
    name = "a7ccc3379af44b9f"
    turns = read_rttm(real_data / "calls/reference.rttm")[name]
    reference = [Turn(start + delay, end + delay, speaker) for start, end, speaker in turns]
    samples, rate = soundfile.read(real_data / "calls" / f"{name}.flac")
    hypothesis = diarize("pretrained", (np.pad(samples.mean(1), (round(delay * rate), 0)), rate))
    # Merging the two speakers gives 34.
    assert evaluate_turns({name: reference}, {name: hypothesis})["confusion"] < 20


def read_speech(real_data, speaker, start, seconds):
    """Return `seconds` of a LibriSpeech reader's joined utterances from `start`, at a fixed level."""
    paths = sorted((real_data / "LibriSpeech/test-other" / speaker).glob("*.opus"))[:12]
    samples = np.concatenate([read_clip(Clip(str(path)), RATE)[RATE // 3 : -RATE // 3] for path in paths])
    samples = samples[round(start * RATE) : round((start + seconds) * RATE)]
    return 0.05 * samples / samples.std()


def test_pretrained_tracks_short_interjection(real_data, campplus, hub, tmp_path):
    speakers = Speakers("pretrained", tmp_path / "team.db")
    speakers.enrol("guest", (read_speech(real_data, "3080/5040", 20, 15), RATE))
    parts = [("1998/29454", 0, 20), ("3080/5040", 0, 2.8), ("1998/29454", 20, 20)]
    samples = np.concatenate([read_speech(real_data, *part) for part in parts])
    (turn,) = [turn for turn in track(speakers, (samples, RATE)) if turn.speaker == "guest"]
    assert turn[:2] == pytest.approx((20, 22.8), abs=0.7)


def test_pretrained_ignores_delayed_echo_of_other_channel(real_data, campplus, hub):
    parts = []
    for start in (0, 4, 8):
        near, remote = (read_speech(real_data, name, start, 4) for name in ("1998/29454", "2033/164915"))
        echo = np.pad(remote / 2, (RATE // 8, 0))[: len(remote)]
        parts += [np.column_stack([near, 0 * near]), np.column_stack([echo, remote])]
    durations = get_speaker_durations(diarize("pretrained", (np.concatenate(parts), RATE)))
    assert durations == pytest.approx([12, 12], abs=2)


def test_diarize_pretrained_quiet_speaker(real_data, campplus, hub):
    parts = [
        gain * read_speech(real_data, speaker, start, 5)
        for start in (0, 5, 10)
        for speaker, gain in (("1998/29454", 1), ("3080/5040", 0.1))
    ]
    reference = [Turn(5 * index, 5 * index + 5, "ab"[index % 2]) for index in range(6)]
    assert compute_metrics(reference, diarize("pretrained", (np.concatenate(parts), RATE)))["error"] < 10
