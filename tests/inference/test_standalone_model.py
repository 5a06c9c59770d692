"""A model that is written and used with no corpus, and with none of the code that runs experiments."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from scripts.simulate import RATE, synthesize_voice
from spkid import Model, Speakers
from spkid.audio.quality import QualityMeasures
from spkid.config.load import load_config
from spkid.inference import recognizer
from spkid.inference.enrollment import build_speaker_model
from spkid.inference.model_file import ModelContents, ModelMetadata
from spkid.systems.system import System

METADATA = ModelMetadata(
    key="standalone",
    far=0.1,
    has_fusion=False,
    fusion_uses_quality=False,
    threshold_offset=0,
    min_speech_seconds=0.5,
    max_steadiness=0.7,
    training_quality=QualityMeasures(0, 0, 0, 0, 0),
)


@pytest.fixture
def speakers(tmp_path):
    """An empty store, team.db, of a model, model.h5, that needs no training."""
    config = load_config("gmm-ubm", ["vector=recording-gmm", "scorer=cosine", "norm.method=none"])
    system = System(config, lambda method, _: {"mean": np.float32(0)} if method.learns else {})
    held_out_scores = {"impostors": np.linspace(0.99, 0, 100), "targets": np.ones(1)}
    contents = ModelContents(
        [system], METADATA, fusion={}, held_out_scores=held_out_scores, training_recordings={}
    )
    contents.write_file(tmp_path / "model.h5")
    return Speakers(Model(tmp_path / "model.h5"), tmp_path / "team.db")


def test_speakers_avoids_experiment_imports(speakers, tmp_path):
    audio = (synthesize_voice(1, 0, 0, 2), RATE)
    speakers.enrol("Zoé", audio)
    assert speakers.verify("Zoé", audio)
    code = "import sys, spkid; spkid.Speakers('model.h5', 'team.db'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"spkid.engine", "spkid.corpora", "spkid.experiment"} & set(modules)


def test_enrol_retries_after_concurrent_update(speakers, monkeypatch):
    recordings = [(synthesize_voice(1, 0, take, 2), RATE) for take in range(3)]
    speakers.enrol("Zoé", recordings[0])
    concurrent_recordings = [recordings[1]]

    def build_after_concurrent_update(*arguments):
        with closing(sqlite3.connect(speakers.store.path, timeout=0)) as connection:
            connection.execute("BEGIN EXCLUSIVE")  # It fails if the model is built under a lock.
        if concurrent_recordings:
            speakers.enrol("Zoé", concurrent_recordings.pop(), add=True)
        return build_speaker_model(*arguments)

    monkeypatch.setattr(recognizer, "build_speaker_model", build_after_concurrent_update)
    assert speakers.enrol("Zoé", recordings[2], add=True).recordings == 3
