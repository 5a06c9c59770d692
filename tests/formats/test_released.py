"""Files that earlier versions wrote still open, and give the scores that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice, write_corpus
from spkid import Speakers, SpkidError
from spkid.formats.archive import Archive
from spkid.models.gmm.mixture import Gmm
from tests.runs import list_built_archives

pytestmark = pytest.mark.parametrize(
    "fixture_directory", sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda path: path.name
)


def test_released_model_and_store_scores(fixture_directory, tmp_path):
    expected = json.loads((fixture_directory / "expected.json").read_text())
    test_audio = fixture_directory / "test.flac"
    speakers = Speakers(fixture_directory / "model.h5", shutil.copy(fixture_directory / "store.db", tmp_path))
    scores = {match.name: match.score for match in speakers.identify(test_audio).ranking}
    assert scores == pytest.approx(expected["scores"], abs=0.01)
    assert speakers.model.threshold(speakers=2).score == pytest.approx(expected["threshold"])
    assert speakers.enrol("Zoé", test_audio, add=True).recordings == 3
    assert speakers.verify("Zoé", test_audio).score > expected["scores"]["Zoé"]


def test_released_stage_archives(fixture_directory):
    ubm = Archive(fixture_directory / "ubm.h5")
    features = Archive(fixture_directory / "feats-enrol.h5")
    statistics = Archive(fixture_directory / "stats-enrol.h5")
    assert ubm.origin["kind"] == "ubm"
    expected_names = [f"simulated00{speaker}-0-{take}" for speaker in (8, 9) for take in (0, 1)]
    assert features["utterance"].tolist() == expected_names
    sums = [Gmm.from_arrays(ubm).accumulate_statistics(frames)["sums"] for frames in features["frames"]]
    np.testing.assert_allclose(sums, statistics["sums"], rtol=1e-3, atol=0.01)


def test_released_store_upgraded_only_on_write(fixture_directory, tmp_path):
    store_path = Path(shutil.copy(fixture_directory / "store.db", tmp_path))
    test_audio = fixture_directory / "test.flac"
    speakers = Speakers(fixture_directory / "model.h5", store_path)
    expected = speakers.verify("007", test_audio)
    assert store_path.read_bytes() == (fixture_directory / "store.db").read_bytes()
    speakers.enrol("Omar", test_audio)
    assert [speaker.name for speaker in speakers.store.speakers()] == ["007", "Omar", "Zoé"]
    assert speakers.verify("007", test_audio).score == expected.score
    with pytest.raises(SpkidError, match="twice"):
        speakers.enrol("Zoé", (synthesize_voice(8, 0, 0, 1.5), RATE), add=True)


def test_released_archives_as_stage_inputs(fixture_directory, tmp_path, spkid):
    corpus = write_corpus(tmp_path, 8, 2, 0, takes=2, seconds=1.5)
    exp = tmp_path / "exp"
    if (fixture_directory / "project.tar.xz").exists():
        shutil.unpack_archive(fixture_directory / "project.tar.xz", tmp_path / "project")
        corpus = tmp_path / "project/corpus" / corpus.name
    filter_count = 40 if fixture_directory.name.startswith("v1") else 32
    released_settings = [f"features.filters={filter_count}", "features.cepstra=12", "ubm.gaussians=4"]
    spkid("prepare-data", corpus, "--exp", exp, *(f"--set={setting}" for setting in released_settings))
    inputs = ["--ubm", fixture_directory / "ubm.h5", "--feats-enrol", fixture_directory / "feats-enrol.h5"]
    assert not {"ubm", "feats-enrol"} & list_built_archives(spkid("adapt", "--exp", exp, *inputs))
    expected_sums = Archive(fixture_directory / "stats-enrol.h5")["sums"]
    np.testing.assert_allclose(Archive(exp / "stats-enrol.h5")["sums"], expected_sums, rtol=1e-3, atol=0.01)
    spkid("score", "--exp", exp)
