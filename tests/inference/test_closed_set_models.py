"""A system that was trained on its enrollment gives the best match, and has no threshold."""

import pytest

from spkid import Speakers, SpkidError, export, match
from tests.runs import write_manifest


@pytest.mark.parametrize("config", ["gmm-svm", "gmm-ubm", "thesis"])
def test_closed_set_model_identifies_without_threshold(exported, rows, files, tmp_path, config):
    corpus = write_manifest(tmp_path / "c.csv", [row for row in rows if row["role"] != "background"])
    exp = exported(config, corpus=corpus)
    speakers = Speakers(exp / "model.h5", tmp_path / "team.db")
    for name in ("simulated012", "simulated013"):
        speakers.enrol(name, *files(name, "enrol"))
    test_path = files("simulated012", "test")[0]
    result = speakers.identify(test_path)
    assert (result.name, result.threshold) == ("simulated012", None)
    assert not list(exp.glob("fold*"))
    for open_set_call in (
        lambda: speakers.verify("simulated012", test_path),
        lambda: speakers.identify(test_path, far="1%"),
        lambda: match(speakers.model, test_path, test_path),
        lambda: export(exp, tmp_path / "other.h5", far="1%"),
    ):
        with pytest.raises(SpkidError, match="pretrained"):
            open_set_call()


@pytest.mark.parametrize("config", ["dtw", "hmm"])
def test_export_text_dependent_closed_set_model(exported, rows, tmp_path, config):
    manifest_rows = [row | {"session": "one", "role": ""} for row in rows if row["role"] in ("enrol", "test")]
    model = exported(config, corpus=write_manifest(tmp_path / "corpus.csv", manifest_rows)) / "model.h5"
    assert not Speakers(model, tmp_path / "store").model.supports_open_set
