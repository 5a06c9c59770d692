"""Validation of a corpus's audio, leak detection, and roles from trial lists."""

import numpy as np
import pytest

from scripts.simulate import synthesize_voice
from spkid.audio.fingerprint import is_same_recording
from spkid.audio.samples import convert_to_mono
from spkid.corpora.check import format_corpus_summary
from spkid.errors import SpkidError
from tests.layouts import encode_audio, generate_noise, write_audio, write_speaker_directories

MANIFEST_LINES = [
    "s0/0.wav,a,enrol",
    "s0/1.wav,a,test",
    "s1/0.wav,b,enrol",
    "s1/1.wav,b,test",
    "s2/0.wav,c,background",
]


def write_trial_list(tmp_path, *lines):
    (tmp_path / "trials").write_text("\n".join(lines) + "\n")
    return str(tmp_path / "trials")


def test_format_corpus_summary_counts_roles(write_manifest, load_and_validate):
    assert format_corpus_summary(load_and_validate(write_manifest(*MANIFEST_LINES))).splitlines()[
        2
    ].split() == [
        "enrol",
        "2",
        "2",
        "0.0",
        "16000",
    ]


def test_validate_corpus_rejects_or_skips_bad_audio(tmp_path, write_manifest, load_and_validate, get_rows):
    (tmp_path / "s1/0.wav").write_bytes(b"")
    write_audio(tmp_path / "s2/0.wav", np.zeros(800))
    with pytest.raises(
        SpkidError, match=r"(?s)--skip-bad.*s2/0.wav: it is all silence.*s1/0.wav: the file is empty"
    ):
        load_and_validate(write_manifest(*MANIFEST_LINES))
    corpus = load_and_validate(write_manifest(*MANIFEST_LINES, "gone.wav,a,test"), skip_bad=True)
    assert get_rows(corpus, "utterance") == [("s0/0",), ("s0/1",)]
    assert len(corpus.left_out) == 4
    assert "test s1/1: its speaker has no usable enrolment" in corpus.warnings[-1]


@pytest.mark.parametrize("speaker", [0, 2])
def test_validate_corpus_rejects_exact_copy(tmp_path, write_manifest, load_and_validate, speaker):
    write_audio(tmp_path / "copy.flac", np.c_[generate_noise(speaker, 0), generate_noise(speaker, 0)])
    with pytest.raises(SpkidError, match=f"same audio.*\n.*unknown copy .* s{speaker}/0 "):
        load_and_validate(write_manifest(*MANIFEST_LINES, "copy.flac,z,unknown"))


@pytest.mark.parametrize("seconds", [1, 7])
@pytest.mark.parametrize("copy", ["copy.mp3", "copy.m4a", "copy.opus", "quiet.wav", "narrow.wav"])
def test_validate_corpus_rejects_near_duplicate(tmp_path, write_manifest, load_and_validate, copy, seconds):
    for take in range(4):
        write_audio(tmp_path / f"s0/{take}.wav", synthesize_voice(0, 0, take, seconds))
    lines = [*MANIFEST_LINES, "s0/2.wav,a,enrol", "s0/3.wav,a,test"]
    assert len(load_and_validate(write_manifest(*lines)).columns["role"]) == len(lines)
    samples = synthesize_voice(0, 0, 2, seconds)
    if copy.endswith(".wav"):
        rate = 8000 if copy == "narrow.wav" else 16000
        write_audio(tmp_path / copy, convert_to_mono(samples, 16000, rate) / 3, rate)
    else:
        encode_audio(
            tmp_path / copy, samples, {"mp3": "libmp3lame", "m4a": "aac", "opus": "libopus"}[copy[5:]]
        )
    with pytest.raises(SpkidError, match=f"same audio.*\n.*{copy}.* and enrol s0/2 [^\n]*$"):
        load_and_validate(write_manifest(*lines, f"{copy},a,test"))


def test_validate_corpus_reports_every_near_duplicate(tmp_path, write_manifest, load_and_validate):
    samples = synthesize_voice(0, 0, 0, 3)
    write_audio(tmp_path / "s0/0.wav", samples)
    encode_audio(tmp_path / "one.mp3", samples, "libmp3lame")
    encode_audio(tmp_path / "two.m4a", samples, "aac")
    path = write_manifest(*MANIFEST_LINES, "one.mp3,a,test", "two.m4a,a,test")
    with pytest.raises(SpkidError, match="(?s)test one .*test two "):
        load_and_validate(path)
    assert len(load_and_validate(path, find_altered_copies=False).columns["role"]) == len(MANIFEST_LINES) + 2


@pytest.mark.parametrize("shared_signal", ["noise", "tones"])
def test_validate_corpus_accepts_shared_background_signal(
    tmp_path, write_manifest, load_and_validate, shared_signal
):
    tones = sum(np.sin(2 * np.pi * 120 * n * np.arange(48000) / 16000) / 10 for n in range(1, 8))
    for take in range(2):
        word = np.pad(synthesize_voice(0, 0, take, 0.5), (0, 40000))
        background_noise = generate_noise(9, 9, 3)
        noisy = word + background_noise * word.std() / background_noise.std()
        write_audio(
            tmp_path / f"s0/{take}.wav",
            noisy if shared_signal == "noise" else tones + generate_noise(0, take, 3) / 30,
        )
    assert len(load_and_validate(write_manifest(*MANIFEST_LINES)).columns["role"]) == len(MANIFEST_LINES)


def test_validate_corpus_accepts_shared_prefix(tmp_path, write_manifest, load_and_validate):
    write_audio(tmp_path / "s0/1.wav", np.r_[generate_noise(0, 0)[:1000], generate_noise(7, 7)[1000:]])
    columns = load_and_validate(write_manifest(*MANIFEST_LINES)).columns
    assert len(set(columns["digest"])) == len(MANIFEST_LINES) == len(set(columns["opening"])) + 1


@pytest.mark.parametrize("seconds", [1, 7])
def test_validate_corpus_rejects_copy_in_background_corpus(
    tmp_path, write_manifest, load_and_validate, seconds
):
    samples = synthesize_voice(0, 0, 1, seconds)
    write_audio(tmp_path / "s0/1.wav", samples)
    encode_audio(tmp_path / "other/somebody/x.mp3", samples, "libmp3lame")
    with pytest.raises(SpkidError, match="same audio.*\n.*test s0/1 .* and background .*x.mp3"):
        load_and_validate(write_manifest(*MANIFEST_LINES), background=(str(tmp_path / "other"),))


def test_same_recording_check_rejects_shared_partials():
    time = np.arange(3913) / 8000
    partials = sum(np.sin(2 * np.pi * 118 * n * (time - time**2 / 20)) / n for n in range(1, 9))
    first_take, second_take = (
        ((partials + generate_noise(1, take, 1)[: len(time)]) * np.hanning(len(time))).astype(np.float32)
        for take in (0, 1)
    )
    assert np.corrcoef(first_take, second_take)[0, 1] > 0.95
    assert not is_same_recording(first_take, second_take[:3304]) and is_same_recording(
        first_take, first_take[:3304] / 3
    )


def test_load_corpus_reads_videos_and_counts_other_files(tmp_path, load_and_validate, get_rows):
    write_speaker_directories(tmp_path, speakers=1)
    for take, name in enumerate(["1.MOV", "2.mkv"]):
        encode_audio(tmp_path / "dana" / name, generate_noise(5, take, 0.5), "aac")
    for name in ("a.txt", "b.TXT", "c.xyz"):
        (tmp_path / "dana" / name).touch()
    corpus = load_and_validate(tmp_path)
    assert get_rows(corpus, "speaker").count(("dana",)) == 2
    assert "3 file(s)" in corpus.ignored_file_notes[0] and "2 .txt, 1 .xyz" in corpus.ignored_file_notes[0]


def test_trial_list_background_excludes_unlabeled_speakers(tmp_path, write_manifest, load_and_validate):
    lines = [f"{name},s{name[1]}/{name[2]}.wav,{name}" for name in ("u00", "u01", "u10", "u02")]
    with pytest.raises(SpkidError, match="needs background"):
        trials = write_trial_list(tmp_path, "u00 u01 target", "u00 u10 nontarget")
        load_and_validate(write_manifest(*lines, header="utterance,path,speaker"), trials=trials)


@pytest.mark.parametrize(
    "enrollment_segment, test_segment, is_leak",
    [
        ("0,1,", "1,2,", False),
        ("0,1.5,", "1,2,", True),
        (",,", "1,2,", True),
        (",,A", ",,B", False),
        (",,", ",,B", True),
    ],
)
def test_validate_corpus_overlapping_segments(
    tmp_path, write_manifest, load_and_validate, enrollment_segment, test_segment, is_leak
):
    write_audio(tmp_path / "call.wav", np.c_[generate_noise(5, 0, 2), generate_noise(5, 1, 2)])
    (tmp_path / "link.wav").symlink_to(tmp_path / "call.wav")
    path = write_manifest(
        f"call.wav,a,enrol,{enrollment_segment}",
        f"link.wav,a,test,{test_segment}",
        header="path,speaker,role,start,end,channel",
    )
    if is_leak:
        with pytest.raises(SpkidError, match="same audio"):
            load_and_validate(path)
    else:
        assert len(load_and_validate(path).columns["role"]) == 2


def test_trial_list_model_with_several_utterances(tmp_path, write_manifest, load_and_validate, get_rows):
    lines = ["s0/0.wav,a,m1", "s0/1.wav,a,m1", "s0/2.wav,a,", "s1/0.wav,b,", "s1/1.wav,b,", "s2/0.wav,c,"]
    trials = write_trial_list(tmp_path, "m1 s0/2 target", "m1 s1/1 nontarget", "b s1/1 target")
    corpus = load_and_validate(write_manifest(*lines, header="path,speaker,model"), trials=trials)
    assert get_rows(corpus, "model", "utterance", role="enrol") == [
        ("b", "s1/0"),
        ("m1", "s0/0"),
        ("m1", "s0/1"),
    ]
    assert get_rows(corpus, "speaker", role="background") == [("c",)]


@pytest.mark.parametrize(
    "trial, lines, message",
    [
        ("s0/0 s0/0 target", MANIFEST_LINES, "same audio"),
        ("a s2/0 nontarget", MANIFEST_LINES, "same audio"),
        ("z s0/1 nontarget", MANIFEST_LINES, "the model z"),
        ("a s9/9 target", MANIFEST_LINES, "the test s9/9"),
        ("b s1/1 target", MANIFEST_LINES[:4], "needs background"),
    ],
)
def test_trial_list_errors(tmp_path, write_manifest, load_and_validate, trial, lines, message):
    with pytest.raises(SpkidError, match=message):
        load_and_validate(
            write_manifest(*lines),
            trials=write_trial_list(tmp_path, "a s0/1 target", "b s0/1 nontarget", trial),
        )


def test_skip_bad_removes_dependent_trials(tmp_path, write_manifest, load_and_validate, get_rows):
    (tmp_path / "s0/0.wav").write_bytes(b"")
    trial_list = write_trial_list(tmp_path, "a s0/1 target", "a s1/1 nontarget", "b s1/1 target")
    corpus = load_and_validate(write_manifest(*MANIFEST_LINES), trials=trial_list, skip_bad=True)
    trials = corpus.trials
    assert (list(trials.models[trials.model_index]), list(trials.tests[trials.test_index])) == (
        ["b"],
        ["s1/1"],
    )
    assert get_rows(corpus, "utterance", role="test") == [("s1/1",)] and "and 2 trials" in corpus.warnings[-1]


@pytest.mark.parametrize("sides", [["call.wav,a,test,A", "call.wav,b,test,B"], ["call.wav,a,test,"]])
def test_nist_sides_select_channels(tmp_path, write_manifest, load_and_validate, get_rows, sides):
    write_audio(tmp_path / "call.wav", np.c_[generate_noise(5, 0), generate_noise(5, 1)])
    header = "modelid\tsegmentid\tside\ttargettype"
    trials = write_trial_list(tmp_path, header, "a\tcall\ta\ttarget", "a\tcall\tb\tnontarget")
    corpus = load_and_validate(
        write_manifest(*MANIFEST_LINES, *sides, header="path,speaker,role,channel"), trials=trials
    )
    assert get_rows(corpus, "utterance", "channel", role="test") == [("call-a", 0), ("call-b", 1)]
