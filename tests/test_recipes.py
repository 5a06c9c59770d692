import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from scripts.simulate import synthesize_voice
from spkid.corpora import download
from spkid.formats.archive import Archive
from tests import layouts
from tests.networks import write_network
from tests.runs import read_metrics

ROOT = Path(__file__).parents[1]


def synthesize_speech(speaker, take):
    return synthesize_voice(speaker, take % 2, take, 1)


@pytest.fixture
def run_make(tmp_path):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes", ignore=shutil.ignore_patterns("exp*", "data"))

    def run_make(recipe, *arguments, spkid=f"{sys.executable} -m spkid", status=0):
        directory = tmp_path / "recipes" / recipe
        process = subprocess.run(
            ["make", "-C", directory, f"SPKID={spkid}", *arguments], capture_output=True, text=True
        )
        assert process.returncode == status, process.stderr
        return directory, process.stdout + process.stderr

    return run_make


def test_my_corpus_stages_without_background(run_make, tmp_path):
    corpus = tmp_path / "Zoé's recordings & more"
    for speaker in range(5):
        for take in range(4):
            layouts.write_audio(corpus / f"s{speaker}/{take}.wav", synthesize_speech(speaker, take))
    assert "CORPUS=" in run_make("my-corpus", status=2)[1]
    directory, output = run_make("my-corpus", "prepare-data", "train-ubm", f"CORPUS={corpus}")
    assert "Split 5 speakers" in output
    assert (directory / "exp/ubm.h5").exists() and not (directory / "exp/scores.txt").exists()
    run_make("my-corpus", f"CORPUS={corpus}")
    assert read_metrics(directory / "exp")["targets"] == 10
    output = run_make("my-corpus", f"CORPUS={corpus}", "CONFIG=gmm-ubm", "EXP=exp-ubm")[1]
    assert "top-1 accuracy" in output and "done in" not in output
    run_make("my-corpus", "compare")
    assert "exp-ubm" in (directory / "exp-compare/comparison.tex").read_text()
    run_make("my-corpus", "compare", f"CORPUS={corpus}", "SYSTEMS=vq msso", "EXP=other")
    assert read_metrics(directory / "other-compare/msso")["targets"] == 10


def test_voxceleb_trial_list_with_background(run_make, tmp_path):
    layouts.write_voxceleb1(tmp_path / "vox1", synthesize_speech)
    layouts.write_voxceleb2(tmp_path / "vox2", synthesize_speech)
    directory, output = run_make("voxceleb", f"CORPUS={tmp_path}/vox1", f"BACKGROUND={tmp_path}/vox2")
    listed = next((tmp_path / "vox1").rglob("veri_test2.txt")).read_text().splitlines()
    assert len((directory / "exp/scores.txt").read_text().splitlines()) == len(listed)
    assert read_metrics(directory / "exp")["targets"] == sum(line.startswith("1") for line in listed)


def test_voxceleb_neural_back_ends_on_three_lists(run_make, tmp_path):
    corpus = layouts.write_voxceleb1(tmp_path / "vox 1", synthesize_speech, train=0, evaluated=4)
    layouts.write_voxceleb2(tmp_path / "vox2", synthesize_speech, speakers=8)
    trial_lines = (corpus / "veri_test2.txt").read_text().splitlines(keepends=True)
    list_lines = {
        "veri_test2": trial_lines[:30],
        "list_test_all2": trial_lines,
        "list_test_hard2": trial_lines[::2],
    }
    for name, lines in list_lines.items():
        (corpus / f"{name}.txt").write_text("".join(lines))
    network_path = write_network(tmp_path / "n.onnx", framework="3d-speaker")
    variables = (
        f"CORPUS={corpus}",
        f"BACKGROUND={tmp_path}/vox2",
        f"OPTIONS=--set neural.model={network_path}",
    )
    directory, _ = run_make("voxceleb", "neural", *variables)

    experiments = [directory / "exp-neural" / name for name in ("cosine", "as-norm", "qmf", "plda")]
    target_counts = [sum(line.startswith("1") for line in lines) for lines in list_lines.values()]
    for experiment in experiments:
        list_metrics = read_metrics(experiment)["lists"]
        assert [list_metrics[f"Vox1-{letter}"]["targets"] for letter in "OEH"] == target_counts
    assert len({(experiment / "scores.txt").read_text() for experiment in experiments}) == 4
    assert len(Archive(directory / "exp-neural/qmf/calibration.h5")["measures"]) == 4

    run_make(
        "voxceleb",
        "neural",
        *variables,
        f"TRIALS={corpus}/veri_test2.txt",
        "BACK_ENDS=cosine plda",
        "EXP=one",
    )
    assert len((directory / "one-neural/plda/scores.txt").read_text().splitlines()) == 30


def test_timit_and_eigenvoices_targets(run_make, tmp_path):
    layouts.write_timit(tmp_path / "TIMIT", synthesize_speech, train=6, evaluated=4)
    directory, output = run_make(
        "timit", "all", "eigenvoices", f"CORPUS={tmp_path}/TIMIT", "OPTIONS=--set data.most_speakers=3"
    )
    assert (
        read_metrics(directory / "exp")["targets"],
        read_metrics(directory / "exp-eigenvoices")["targets"],
    ) == (
        6,
        3,
    )
    assert "session" in output


@pytest.fixture
def mirror(tmp_path):
    """A local server with two miniature parts, and their checksums."""
    layouts.write_librispeech(tmp_path / "source", synthesize_speech, train=3)
    (tmp_path / "served").mkdir()
    sums = {}
    for part in filter(Path.is_dir, (tmp_path / "source").iterdir()):
        with tarfile.open(packed := tmp_path / f"served/{part.name}.tar.gz", "w:gz") as archive:
            for entry in (part, part.with_name("SPEAKERS.TXT")):
                archive.add(entry, f"LibriSpeech/{entry.name}")
        sums[part.name] = hashlib.md5(packed.read_bytes()).hexdigest()
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sums
        server.shutdown()


def test_librispeech_downloads_checks_and_runs(run_make, mirror, tmp_path):
    url, sums = mirror
    script = (
        f"from spkid.corpora import download\ndownload.MD5.update({json.dumps(sums)})\nimport spkid.__main__"
    )
    (tmp_path / "miniature.py").write_text(script)
    options = [f"MIRROR={url}", f"PARTS={' '.join(sums)}"]
    directory, output = run_make("librispeech", *options, status=2)
    assert "does not have the published checksum" in output and not (directory / "data/LibriSpeech").exists()
    directory, output = run_make("librispeech", *options, spkid=f"{sys.executable} {tmp_path}/miniature.py")
    assert "100%" in output and read_metrics(directory / "exp")["targets"] == 6
    assert "Downloading" not in run_make("librispeech", "download", *options)[1]


def test_download_missing_part_error(spkid, mirror, tmp_path):
    part = next(part for part in download.MD5 if part not in mirror[1])
    assert "404" in spkid("download-librispeech", tmp_path, part, "--mirror", mirror[0], status=2).stderr


@pytest.mark.parametrize("recipe", [path.parent.name for path in ROOT.glob("recipes/*/Makefile")])
def test_recipe_paths_not_expanded(run_make, tmp_path, recipe):
    special_path = "a b `touch ran` $(touch ran) $HOME \"'"
    (tmp_path / "spkid").write_text('printf "<%s>\\n" "$@"')
    paths = [f"{name}={special_path}" for name in ("EXP", "CORPUS", "TALKS", "BACKGROUND", "DIGITS")]
    directory, output = run_make(recipe, *paths, f"PYTHON=sh {tmp_path}/spkid", spkid=f"sh {tmp_path}/spkid")
    arguments = [line for line in output.splitlines() if line.startswith("<") and "touch" in line]
    assert len(arguments) >= 2 and all(line.startswith(f"<{special_path}") for line in arguments)
    assert not (directory / "ran").exists()


@pytest.mark.parametrize("source", ["default", "relative", "absolute", "environment"])
def test_recipes_use_programs_from_venv(tmp_path, source):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes", ignore=shutil.ignore_patterns("exp*", "data"))
    custom_name = "my env $HOME"
    for name in (".venv", custom_name):
        (tmp_path / name / "bin").mkdir(parents=True)
        for program in ("spkid", "python"):
            (tmp_path / name / "bin" / program).write_text(f"#!/bin/sh\necho '{name}/{program}'\n")
            (tmp_path / name / "bin" / program).chmod(0o755)
    arguments = {"relative": [f"VENV={custom_name}"], "absolute": [f"VENV={tmp_path / custom_name}"]}
    variables = {"PATH": os.environ["PATH"]} | ({"VENV": custom_name} if source == "environment" else {})
    command = ["make", "--silent", "-C", tmp_path / "recipes/thesis", "CORPUS=c", *arguments.get(source, [])]
    output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
    expected_name = ".venv" if source == "default" else custom_name
    assert set(output.splitlines()) == {f"{expected_name}/spkid", f"{expected_name}/python"}
