"""Lists as NeMo, Lhotse, SpeechBrain, Common Voice, CN-Celeb and Kaldi's recipes write them."""

import gzip
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.corpora import DataSettings, load_corpus
from spkid.corpora.layouts import json_lines
from spkid.corpora.source import CorpusSource
from spkid.errors import SpkidError
from tests import layouts
from tests.layouts import generate_noise, write_audio


def write_json_lines(path, records):
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def make_recording(name, *files, **fields):
    sources = [{"type": "file", "channels": channels, "source": str(path)} for path, channels in files]
    return {
        "id": name,
        "sources": sources,
        "sampling_rate": 16000,
        "num_samples": 1600,
        "duration": 0.1,
    } | fields


def make_supervision(name, recording_id, speaker, start=0, duration=0.1, channel=0):
    segment = {"recording_id": recording_id, "start": start, "duration": duration, "channel": channel}
    return {"id": name, **segment, "speaker": speaker, "gender": "F", "language": "English"}


@pytest.mark.parametrize("name", ["train.json", "train.jsonl.gz"])
def test_nemo_manifest(tmp_path, load_and_validate, get_rows, name):
    layouts.write_speaker_directories(tmp_path)
    lines = [
        {"audio_filepath": "s0/0.wav", "offset": 0, "duration": 0.1, "label": 7},
        {"audio_filepath": str(tmp_path / "s0/1.wav"), "offset": None, "duration": None, "label": 7},
        {"audio_filepath": "s1/0.wav", "offset": 0.05, "duration": 0.04, "label": "Zoé", "text": "-"},
    ]
    assert sorted(
        get_rows(
            load_and_validate(write_json_lines(tmp_path / name, lines)), "name", "speaker", "start", "end"
        )
    ) == [
        ("s0/0", "7", 0, 0.1),
        ("s0/1", "7", 0, -1),
        ("s1/0-00000050-00000090", "Zoé", 0.05, 0.09),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"audio_filepath": "s0/0.wav"}', "line 1: it has no label"),
        ('{"audio_filepath": "s0/0.wav", "label": "a"}\n{"label": "a"}', "line 2: .*audio_filepath"),
        ('{"audio_filepath": "s0/0.wav",\n "label": "a"}', "line 1: .*one whole JSON object"),
        ('{"id": "a", "tracks": []}', "mixed or padded"),
        ('{"id": "a", "recording_id": "r"}', "need their recordings"),
    ],
)
def test_json_errors_name_line(tmp_path, load_corpus_at, text, message):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(SpkidError, match=message):
        load_corpus_at(tmp_path / "list.json")


KEYS = st.sampled_from(["audio_filepath", "label", "offset", "duration", "supervisions", "recording", "id"])


@given(
    st.lists(st.dictionaries(KEYS, st.none() | st.integers() | st.text(max_size=3) | st.just([])), max_size=3)
)
def test_arbitrary_json_raises_spkid_error(tmp_path_factory, records):
    path = write_json_lines(tmp_path_factory.mktemp("json") / "list.json", records)
    with pytest.raises(SpkidError):
        load_corpus(DataSettings(corpus=str(path)), 0)


@pytest.mark.parametrize("file_name", ["", "x_recordings_all.jsonl.gz", "x_supervisions_all.jsonl.gz"])
def test_lhotse_recordings_and_supervisions(tmp_path, load_corpus_at, get_rows, file_name):
    layouts.write_speaker_directories(tmp_path)
    recordings = [
        make_recording("whole", (tmp_path / "s0/0.wav", [0])),
        make_recording("two-files", ("s0/1.wav", [0]), ("s1/0.wav", [1])),
        make_recording("stereo", ("s2/0.wav", [0, 1])),
    ]
    supervisions = [
        make_supervision("a", "whole", "ann"),
        make_supervision("b", "two-files", "bob", 0.02, 0.05, channel=1),
        make_supervision("c", "stereo", "bob", channel=1),
        make_supervision("d", "stereo", "ann", channel=[0, 1]),
    ]
    write_json_lines(tmp_path / "x_recordings_all.jsonl.gz", recordings)
    write_json_lines(tmp_path / "x_supervisions_all.jsonl.gz", supervisions)
    assert sorted(
        get_rows(load_corpus_at(tmp_path / file_name), "name", "path", "start", "end", "channel", "sex")
    ) == [
        ("a", f"{tmp_path}/s0/0.wav", 0, -1, -1, "f"),
        ("b", f"{tmp_path}/s1/0.wav", 0.02, 0.07, -1, "f"),
        ("c", f"{tmp_path}/s2/0.wav", 0, -1, 1, "f"),
        ("d", f"{tmp_path}/s2/0.wav", 0, -1, -1, "f"),
    ]


def test_lhotse_cuts_relative_times_and_splits(tmp_path, load_corpus_at, get_rows):
    layouts.write_speaker_directories(tmp_path)

    def make_cut(name, file, speaker, **fields):
        supervisions = [make_supervision(name, file, speaker, -0.01, 0.05)]
        source = make_recording(file, (file, [0]), **fields)
        return {
            "id": name,
            "start": 0.03,
            "duration": 0.06,
            "supervisions": supervisions,
            "recording": source,
        }

    faster = make_cut("fast", "s0/0.wav", "ann", transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}])
    write_json_lines(tmp_path / "cuts_train.jsonl", [make_cut("a", "s0/0.wav", "ann"), faster])
    write_json_lines(tmp_path / "cuts_dev.jsonl", [make_cut("b", "s1/0.wav", "bob")])
    write_json_lines(
        tmp_path / "cuts_test.jsonl", [make_cut(f"c{n}", f"s2/{n}.wav", "cat") for n in range(2)]
    )
    corpus = load_corpus_at(tmp_path)
    assert get_rows(corpus, "speaker", "role", "start", "end") == [
        (speaker, role, 0.03, 0.07)
        for speaker, role in (("ann", "background"), ("cat", "enrol"), ("cat", "test"))
    ]


@pytest.mark.parametrize("times", [("0,8000", "2000,6000"), ("0,-1", "0.25,0.75")])
def test_speechbrain_times_in_samples(tmp_path, load_and_validate, get_rows, times):
    for take in range(2):
        write_audio(tmp_path / f"{take}.wav", np.resize(generate_noise(0, take), 8000), 8000)
    lines = f"a--0,1.0,$data_root/0.wav,{times[0]},ann\na--1,1.0,{tmp_path}/1.wav,{times[1]},ann\n"
    (tmp_path / "train.csv").write_text("ID,duration,wav,start,stop,spk_id\n" + lines)
    actual_rows = get_rows(load_and_validate(tmp_path / "train.csv"), "name", "start", "end")
    assert sorted(actual_rows) == [("a--0", 0, -1), ("a--1", 0.25, 0.75)]


@pytest.mark.parametrize("file_name", ["", "validated.tsv"])
def test_common_voice_manifest(tmp_path, load_and_validate, get_rows, file_name):
    lines = ["client_id\tpath\tsentence\tup_votes\tage\tgender\taccents\tlocale\tsegment"]
    for number, sex in enumerate(["female_feminine", "male_masculine", "do_not_wish_to_say"]):
        write_audio(tmp_path / f"clips/cv_{number}.wav", generate_noise(number, 0))
        lines.append(f'c{number}\tcv_{number}.wav\t"Come in, she said.\t2\t\t{sex}\t\ten\t')
    (tmp_path / "validated.tsv").write_text("\n".join(lines))
    assert get_rows(load_and_validate(tmp_path / file_name), "name", "speaker", "sex") == [
        ("cv_0", "c0", "f"),
        ("cv_1", "c1", "m"),
        ("cv_2", "c2", ""),
    ]


def test_cnceleb_layout(tmp_path, load_and_validate, get_rows):
    root = tmp_path / "CN-Celeb_flac"
    trials = []
    for number in (0, 800, 801):
        write_audio(root / f"data/id{number:05}/live_broadcast-01-001.flac", generate_noise(number, 0))
    for number in (800, 801):
        write_audio(root / f"eval/enroll/id{number:05}-enroll.flac", generate_noise(number, 1))
        write_audio(root / f"eval/test/id{number:05}-live_broadcast-01-001.flac", generate_noise(number, 0))
        trials += [
            f"id{number:05}-enroll test/id{other:05}-live_broadcast-01-001.wav {int(other == number)}\n"
            for other in (800, 801)
        ]
    (root / "eval/lists").mkdir()
    (root / "eval/lists/trials.lst").write_text("".join(trials))
    for corpus in (load_and_validate(root), load_and_validate(tmp_path)):
        assert get_rows(corpus, "role", "speaker") == [
            ("background", "id00000"),
            *((role, speaker) for role in ("enrol", "test") for speaker in ("id00800", "id00801")),
        ]
        assert corpus.trials.target.tolist() == [True, False, False, True]


def test_voxceleb_lists_outside_audio_directory(tmp_path, load_corpus_at, get_rows):
    root = layouts.write_voxceleb1(tmp_path / "vox1")
    columns = "name", "role", "sex"
    assert get_rows(load_corpus_at(root / "wav"), *columns) == get_rows(load_corpus_at(root), *columns)
    assert len(load_corpus_at(root / "wav").trials) == 66
    shutil.rmtree(root / "wav/id10005")
    assert load_corpus_at(root / "wav").trials is None


def test_kaldi_disjoint_test_directory_split(tmp_path, load_corpus_at, get_rows):
    layouts.write_speaker_directories(tmp_path)
    for part, speakers in {"train": [0], "test": [1, 2]}.items():
        directory = tmp_path / "data" / part
        directory.mkdir(parents=True)
        takes = [(speaker, take) for speaker in speakers for take in range(4)]
        (directory / "wav.scp").write_text("".join(f"s{s}-{t} s{s}/{t}.wav\n" for s, t in takes))
        (directory / "utt2spk").write_text("".join(f"s{s}-{t} s{s}\n" for s, t in takes))
    assert set(get_rows(load_corpus_at(tmp_path / "data"), "speaker", "role")) == {
        ("s0", "background"),
        *((speaker, role) for speaker in ("s1", "s2") for role in ("enrol", "test")),
    }


@pytest.mark.parametrize(
    ("cut_channel", "supervision_channel", "expected"),
    [(1, None, 1), (0, None, 0), ([1], None, 1), ([0, 1], None, -1), (1, [0, 1], 1), ([0, 1], 1, 1)],
)
def test_lhotse_cut_selects_channel(tmp_path, cut_channel, supervision_channel, expected):
    supervisions = (
        [make_supervision("s", "r", "a", channel=supervision_channel)] if supervision_channel else []
    )
    cut = {"id": "c", "start": 0, "duration": 0.1, "channel": cut_channel, "supervisions": supervisions}
    path = write_json_lines(
        tmp_path / "cuts.jsonl", [cut | {"recording": make_recording("r", ("a.wav", [0, 1]))}]
    )
    listing = json_lines.read_listing(CorpusSource(str(path), DataSettings(), needs_speakers=False))
    assert [row.channel for row in listing.rows] == [expected]
