"""A system trained and scored on made-up frames, with no audio and no archives."""

import numpy as np

from spkid.arrays import make_text_column, ragged
from spkid.config.load import load_config
from spkid.core.data import Data
from spkid.parallel import sum_arrays
from spkid.systems.chain import attach_step
from spkid.systems.system import System

DIMS = 5
SOUNDS = np.random.default_rng(0).normal(0, 3, (4, DIMS))


def simulate_utterances(speakers, takes, seed, length=200):
    """Each speaker shifts four shared sounds in a way of their own."""
    rng = np.random.default_rng(seed)
    names = []
    frames = []
    for speaker in speakers:
        sounds = SOUNDS + np.random.default_rng(100 + speaker).normal(0, 0.7, SOUNDS.shape)
        for _ in range(takes):
            names.append(f"s{speaker:02}")
            frames.append(rng.normal(sounds[rng.integers(len(sounds), size=length)]).astype(np.float32))
    labels = make_text_column(names)
    seconds = np.full(len(names), length / 100)
    data = Data.from_columns(
        {"speaker": labels, "model": labels, "seconds": seconds, "frames": ragged(frames)}
    )
    return data.with_pooling({"frames": "concatenate"})


class InMemoryPasses:
    def total(self, function, data, blocks):
        return sum_arrays(function(data.read(rows)) for rows in blocks)

    def run_once(self, function, resumable=True):
        return function()


def attach_steps(steps, data):
    """The data has its frames already."""
    for step in steps[2:]:
        data = attach_step(step, data)
    return data


class TrainedSystem:
    """A shipped config with `changes`, its speakers' `models` and their `scores` on the `tests`."""

    def __init__(self, config, *changes, speakers=4, background=True):
        self.enrolment = simulate_utterances(range(speakers), 3, seed=1)
        self.background = simulate_utterances(range(20, 40), 3, seed=2) if background else self.enrolment
        self.system = System(
            load_config(config, ["ubm.gaussians=4", "norm.method=none", *changes]), self.learn
        )
        self.enrolled = attach_steps(self.system.steps, self.enrolment).read()
        self.models = self.system.scorer.enrol_with_names(self.enrolled)
        self._tests = attach_steps(self.system.steps, simulate_utterances(range(speakers), 2, seed=3))
        self.tests = self._tests.read()
        self.scores = self.system.scorer.score(self.models, self.tests)

    def learn(self, method, steps):
        data = self.enrolment if method.trains_on == "enrol" else self.background
        return method.train_in_passes(attach_steps(steps, data), InMemoryPasses()) if method.learns else {}

    def get_speaker_frames(self, speaker):
        return np.concatenate(self.enrolled["frames"][self.enrolled["speaker"] == speaker])

    def assert_identifies_all(self):
        assert self.models["model"][self.scores.argmax(1)].tolist() == self.tests["speaker"].tolist()

    def assert_trials_independent(self):
        """One test against one model scores as it does among the others."""
        model = {name: column[1:2] for name, column in self.models.items()}
        alone = self.system.scorer.score(model, self._tests.read(np.array([3])))
        np.testing.assert_allclose(alone, self.scores[3:4, 1:2], rtol=1e-3, atol=1e-3)
