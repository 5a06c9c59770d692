"""The manual's commands and code run, and its links resolve.

A block marked `sh` is run. One marked `bash` shows what a test cannot run.
"""

import os
import re
import subprocess
import sys
import tomllib
from itertools import groupby
from pathlib import Path

import pytest
import soundfile

from tests.layouts import encode_audio, write_audio
from tests.networks import write_nemo_network
from tests.runs import read_manifest_rows, read_metrics, write_manifest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("recipes/*/README.md"))]
CANNOT_RUN = "--executor slurm|--device cuda|download-librispeech"
WITHOUT_RECORDINGS = "\n## Without recordings\n"


def parse_code_blocks(text):
    """Return the language and the content of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.S | re.M)


def read_code_blocks(page, language):
    return [
        code
        for kind, code in parse_code_blocks((ROOT / "docs" / page).read_text("utf-8"))
        if kind == language
    ]


def extract_commands(text):
    return "".join(code for kind, code in parse_code_blocks(text) if kind == "sh")


def get_page_id(page):
    return str(page.relative_to(ROOT))


def run_shell(script, directory, **variables):
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **variables}
    return subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=variables, capture_output=True, text=True
    )


def run_page_script(script, directory):
    """Return the script's output. Each command must succeed, unless its comment says `exits with N`."""
    script = re.sub(r"^(.*?) +# exits with (\d+)$", r"s=0; \1 || s=$?; test $s = \2", script, flags=re.M)
    process = run_shell(f"set -x\n{script}", directory)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


# The benchmarks take minutes, and the plug-in has a test of its own.
SCRIPTS = {
    page: extract_commands(page.read_text("utf-8").partition(WITHOUT_RECORDINGS)[0])
    for page in PAGES
    if page.name not in ("benchmarks.md", "adding-a-system.md")
}
ON_REAL_SPEECH = [page for page, script in SCRIPTS.items() if "pretrained" in script]
ON_SIMULATED_VOICES = [page for page, script in SCRIPTS.items() if script and page not in ON_REAL_SPEECH]
EXPECTED_OUTPUT = {
    "tutorial.md": r"bob/friday/1.m4a: bob .*carol/friday/1.m4a: unknown",
    "pretrained.md": "new.m4a: Zoé",
    "authentication.md": "new.wav: Zoé .*other.wav: unknown",
    "diarization.md": "meeting: speaker1.*Diarization error.*Identification error",
    "README.md": r"\Athe same person.*TIC +100.00% .* 8 tests among 4 models.*TIC .* 8 tests among 4 models",
    "choosing.md": r"\ngmm-svm +MAP supervectors.*\npretrained +The CAM",
    "cluster.md": r"background +3 +27 .*Read 54 utterances",
    "configs.md": r"9 tests among 3 models.*\| sizes/ubm.gaussians=16 +\| +\d",
    "data.md": r"Read 68 utterances .*layout: manifest.*Read 27 utterances .*layout: pattern",
    "kaldi.md": r"36 target and 180 non-target trials.*exported/train/vectors.ark",
    "many-recordings.md": r"16 vectors.*16 recordings of 4 speakers.* 0 of 16 recordings",
    "metrics.md": r'"eer": 15.94.*"targets": 36,\s+"nontargets": 180,.*Wrote 216 log-likelihood',
    "networks.md": "xvector.ark: 54 vectors",
    "phone-adaptation.md": r"3 speakers, 48 test phones.*\| MLES \(E = 2\) +\| +\| \d",
    "report.md": r"9 tests among 3 models.*EER +15.94% .*\nscores.txt .* best\nother-scores.txt ",
    "search.md": r"1 added.*Zoé \(threshold .*accepted +\S+new.wav.*0 added, .* 3 unchanged",
    "stages.md": r"Read 68 utterances.*9 tests among 3 models.*Freed \d+ MB",
    "systems.md": r"\nvector: supervector\n.*\nscorer: svm\n",
    "systems-sequences.md": r"TIC +100.00% .* 9 tests among 3 models.*Wrong text +EER 0.00%",
    "systems-thesis.md": r"9 tests among 3 models.*9 target and 6 same-sex non-target trials",
}


@pytest.fixture(scope="module")
def real_speech(real_data, campplus, tmp_path_factory):
    """A directory with the files that the pages name. Alice, who is also Zoé, records on a phone."""
    directory = tmp_path_factory.mktemp("speech")
    speakers = [
        list(speaker_rows)
        for _, speaker_rows in groupby(
            read_manifest_rows(real_data / "accents.csv"), lambda row: row["speaker"]
        )
    ]

    def save_audio(row, name):
        samples, rate = soundfile.read(row["path"])
        if name.endswith(".m4a"):
            encode_audio(directory / name, samples, "aac", rate)
        else:
            write_audio(directory / name, samples, rate)

    for name, speaker_rows in zip(("alice", "carol", "bob", "dave"), speakers):
        longest_first = sorted(speaker_rows, key=lambda row: -soundfile.info(row["path"]).duration)
        for take, row in enumerate(longest_first[:4]):
            save_audio(row, f"recordings/{name}/{('monday', 'friday')[take % 2]}/{1 + take // 2}.m4a")
    zoe = "a.m4a", "b.wav", "zoe/1.wav", "zoe/2.wav", "zoe-1.wav", "zoe-2.wav", "new.wav", "new.m4a"
    for name, row in zip(zoe, sorted(speakers[0], key=lambda row: -soundfile.info(row["path"]).duration)):
        save_audio(row, name)
    save_audio(speakers[2][0], "other.wav")
    background = [row | {"role": "background"} for speaker_rows in speakers[4:12] for row in speaker_rows[:3]]
    write_manifest(
        directory / "corpus.csv",
        background + [row for speaker_rows in speakers[:3] for row in speaker_rows[3:5]],
    )

    save_audio({"path": real_data / "meetings/trn00.flac"}, "meeting.wav")
    save_audio({"path": real_data / "meetings/trn00.flac"}, "talks/trn00.wav")
    turns = (real_data / "meetings/reference.rttm").read_text("utf-8").splitlines(keepends=True)
    (directory / "true").mkdir()
    for name in ("true.rttm", "true/trn00.rttm"):
        (directory / name).write_text("".join(line for line in turns if " trn00 " in line), "utf-8")
    (directory / "meeting.json").write_text('{"segments": [{"start": 11, "end": 15, "text": " Hello."}]}')
    (directory / "text").mkdir()
    (directory / "text/trn00.vtt").write_text("WEBVTT\n\n00:11.000 --> 00:15.000\nHello.\n")
    (directory / "scored.uem").write_text("trn00 1 0 30\n")
    return directory


@pytest.fixture(scope="module")
def simulated_voices(corpus, tmp_path_factory):
    """A directory with the files that the pages name."""
    directory = tmp_path_factory.mktemp("voices")
    manifest_rows = read_manifest_rows(corpus)
    (directory / "recordings").mkdir()
    write_manifest(directory / "recordings/corpus.csv", manifest_rows[:135:2])
    write_manifest(
        directory / "corpus.csv", manifest_rows[:27] + manifest_rows[108:135]
    )  # Three to train, and three to test.
    (directory / "mine.yaml").write_text(read_code_blocks("configs.md", "yaml")[0])
    write_nemo_network(directory / "titanet.onnx")
    (directory / "digits").mkdir()
    for row in manifest_rows[:27]:
        (directory / "digits/{text}_{speaker}_{session}.wav".format(**row)).symlink_to(row["path"])

    for role, part in {"background": "train", "enrol": "enroll", "test": "test"}.items():
        (directory / "data" / part).mkdir(parents=True)
        for name, column in {"wav.scp": "path", "utt2spk": "speaker"}.items():
            lines = [f"{row['utterance']} {row[column]}\n" for row in manifest_rows if row["role"] == role]
            (directory / "data" / part / name).write_text("".join(lines))
    tests = [row for row in manifest_rows if row["role"] == "test"]
    trials = {
        f"{speaker} {row['utterance']}": speaker == row["speaker"]
        for speaker in sorted({row["speaker"] for row in tests})
        for row in tests
    }
    for name in ("data/trials", "trials.txt"):
        (directory / name).write_text(
            "".join(f"{t} {'' if same else 'non'}target\n" for t, same in trials.items())
        )
    scores = (f"{trial} {same + number % 7 / 5}\n" for number, (trial, same) in enumerate(trials.items()))
    (directory / "scores.txt").write_text("".join(scores))
    scores = (f"{trial} {same + number % 11 / 5}\n" for number, (trial, same) in enumerate(trials.items()))
    (directory / "other-scores.txt").write_text("".join(scores))
    for name in ("trials.txt", "scores.txt", "other-scores.txt"):
        lines = (directory / name).read_text().splitlines(keepends=True)
        (directory / f"dev-{name}").write_text("".join(f"dev-{line}" for line in lines))
    return directory


def check_page_output(page, files, directory):
    for item in files.iterdir():
        (directory / item.name).symlink_to(item)
    output = run_page_script(SCRIPTS[page], directory)
    assert re.search(EXPECTED_OUTPUT[page.name], output, re.S), output


@pytest.mark.parametrize("page", ON_REAL_SPEECH, ids=get_page_id)
def test_commands_run_on_real_speech(page, real_speech, tmp_path, request):
    if "diarize" in SCRIPTS[page]:
        request.getfixturevalue("hub")
    check_page_output(page, real_speech, tmp_path)


@pytest.mark.parametrize("page", ON_SIMULATED_VOICES, ids=get_page_id)
def test_commands_run_on_simulated_voices(page, simulated_voices, tmp_path):
    check_page_output(page, simulated_voices, tmp_path)


def test_tutorial_without_recordings(tmp_path):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    text = (ROOT / "docs/tutorial.md").read_text("utf-8").partition(WITHOUT_RECORDINGS)[2]
    printed = run_page_script(extract_commands(text), tmp_path)
    assert 1 < read_metrics(tmp_path / "exp/simulated")["eer"] < 15
    assert re.search(r"simulated085\S+ Omar.*simulated087\S+ unknown", printed, re.S)


@pytest.mark.parametrize("page", SCRIPTS, ids=get_page_id)
def test_runnable_commands_marked_sh(page):
    for kind, code in parse_code_blocks(page.read_text("utf-8")):
        for line in re.findall(r"^[ $]*(spkid .*)", code, re.M) if kind != "sh" else []:
            assert kind == "bash" and re.search(CANNOT_RUN, line), f"Put this in a block marked sh: {line}"


def test_plugin_as_file_and_package(tmp_path, corpus):
    for language, name in {
        "python": "spectrum.py",
        "yaml": "spectrum.yaml",
        "toml": "pyproject.toml",
    }.items():
        (tmp_path / name).write_text(*read_code_blocks("adding-a-system.md", language))
    (tmp_path / "recordings").symlink_to(corpus.parent)
    process = run_shell(*read_code_blocks("adding-a-system.md", "sh"), tmp_path)
    assert process.returncode == 0, process.stderr
    assert read_metrics(tmp_path / "exp/spectrum")["tic"] > 40
    assert read_metrics(tmp_path / "exp/windows/spectrum.window=64") != read_metrics(
        tmp_path / "exp/spectrum"
    )

    use = "spkid enrol spectrum.h5 --speakers team.db Zoé recordings/simulated012/session0"
    assert "Install the plug-in" in run_shell(use, tmp_path, PYTHONPATH=str(tmp_path)).stderr
    # What pip makes of the package, without the build tools that it would download.
    points = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"]
    ((group, named),) = points.items()
    (info := tmp_path / "spkid_spectrum-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: spkid-spectrum\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nspectrum = {named['spectrum']}\n")
    assert "Zoé is enrolled" in run_shell(use, tmp_path, PYTHONPATH=str(tmp_path)).stdout


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", item).lower().replace(" ", "-") for item in headings]
