"""`Model`: a loaded model file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from spkid.arrays import Array
from spkid.errors import SpkidError
from spkid.formats.tagged_embedding import tag_embedding
from spkid.inference.hyperparameters import Hyperparameters, resolve_hyperparameters
from spkid.inference.model_file import ModelContents, read_model, resolve_model_path
from spkid.inference.recording import Audio, Channel, Recording
from spkid.inference.scorer_capabilities import HasFixedEmbeddingSpace
from spkid.inference.system_steps import extract_embedding
from spkid.inference.thresholds.base_threshold import (
    HeldOutScores,
    Threshold,
    compute_empirical_threshold,
    compute_llr_threshold,
)
from spkid.inference.thresholds.calibration import DecisionCalibration, make_default_calibration
from spkid.inference.thresholds.rates import Rate, compute_trial_rate, parse_rate
from spkid.inference.thresholds.score_scale import ImpostorScoreScale
from spkid.models.gmm.ubm import Ubm
from spkid.systems.system import System

CLOSED_SET_MESSAGE = (
    "was trained on its enrolled speakers or on too few others, so it has no threshold and gives only the "
    "best match. To reject impostors, use the model `pretrained`, or train again with other speakers as "
    "--background."
)


class Model:
    """The trained systems of an experiment. `path` is a file that `spkid export` wrote, or `"pretrained"`.

    Its arrays are read on first use.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolve_model_path(path)
        self.contents = read_model(self.path)

    @classmethod
    def from_source(cls, source: ModelSource) -> Model:
        """Return `source` if it is a model, and otherwise load it."""
        return source if isinstance(source, Model) else cls(source)

    @classmethod
    def from_contents(cls, contents: ModelContents, path: Path) -> Model:
        """Return a model that is not yet saved. `path` only names it in messages."""
        model = cls.__new__(cls)
        model.path = path
        model.contents = contents
        return model

    @property
    def systems(self) -> list[System]:
        return self.contents.systems

    @property
    def key(self) -> str:
        """The identifier by which a speaker store recognizes its model."""
        return self.contents.metadata.key

    @property
    def far(self) -> float:
        """The default false-accept rate."""
        return self.contents.metadata.far

    @property
    def min_speech_seconds(self) -> float:
        return self.contents.metadata.min_speech_seconds

    @property
    def uses_text(self) -> bool:
        """Whether it is text-dependent."""
        return any(system.scorer.uses_text for system in self.systems)

    @property
    def supports_open_set(self) -> bool:
        """Whether it has thresholds. If not, it only gives the best match among the enrolled speakers."""
        return "impostors" in self.contents.held_out_scores

    @property
    def has_llr_scorer(self) -> bool:
        """Whether a system's scorer gives log-likelihood ratios, which allow for channel and duration."""
        return any(system.scorer.is_calibrated for system in self.systems)

    @property
    def outputs_scorer_llrs(self) -> bool:
        """Whether its scores are one scorer's log-likelihood ratios, with no normalization or fusion."""
        is_single_system = len(self.systems) == 1 and not self.contents.metadata.has_fusion
        return is_single_system and self.systems[0].is_calibrated

    @property
    def held_out_scores(self) -> HeldOutScores:
        """The scores of its held-out trials, if it `supports_open_set`."""
        scores = self.contents.held_out_scores
        return HeldOutScores(scores["impostors"], scores["targets"])

    @property
    def uses_offsets(self) -> bool:
        """Whether it has thresholds, and scores that do not allow for the channel themselves."""
        return self.supports_open_set and not self.has_llr_scorer

    @cached_property
    def score_scale(self) -> ImpostorScoreScale:
        """The map between its scores and normalized scores, if it `supports_open_set`."""
        return ImpostorScoreScale(self.held_out_scores.impostors)

    @property
    def ubm_system(self) -> System | None:
        """Its first system that has a UBM."""
        return next((system for system in self.systems if Ubm in system), None)

    @cached_property
    def calibration(self) -> DecisionCalibration:
        """The calibration of its decisions, if it `uses_offsets`."""
        metadata = self.contents.metadata
        if metadata.calibration:
            return metadata.calibration
        component_count = self.ubm_system.get_method(Ubm).gmm.component_count if self.ubm_system else 1
        speaker_count = len(set(self.contents.training_recordings.get("speaker", ())))
        return make_default_calibration(component_count, speaker_count, metadata.training_quality)

    @cached_property
    def embedding_dim(self) -> int:
        """The dimension of the result of `embed`."""
        scorer = self.get_embedding_system().scorer
        if isinstance(scorer, HasFixedEmbeddingSpace):
            return scorer.embedding_dim
        return len(self.embed((np.random.default_rng(0).uniform(-0.1, 0.1, 16000), 16000)))

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        """The hyperparameters of diarization and grouping."""
        return resolve_hyperparameters(self.systems, self.contents.metadata.hyperparameters)

    def with_hyperparameters(self, values: Mapping[str, float | str]) -> Model:
        """Return a copy with these `hyperparameters` replaced. It opens the same speaker stores."""
        metadata = self.contents.metadata
        hyperparameters = resolve_hyperparameters(self.systems, {**metadata.hyperparameters, **values})
        metadata = msgspec.structs.replace(metadata, hyperparameters=msgspec.to_builtins(hyperparameters))
        return Model.from_contents(replace(self.contents, metadata=metadata), self.path)

    def resolve_far(self, far: Rate | None) -> float:
        """Return `far` as a fraction, or the model's default if it is None."""
        return self.far if far is None else parse_rate(far)

    def check_open_set(self, far: Rate | None = None) -> None:
        """Raise `SpkidError` if the model has no thresholds, or `far` is invalid."""
        if not self.supports_open_set:
            raise SpkidError(f"{self.path.name} {CLOSED_SET_MESSAGE}")
        self.resolve_far(far)

    def threshold(self, far: Rate | None = None, speakers: int = 1) -> Threshold:
        """Return the score at which an impostor matches any of `speakers` speakers at the rate `far`.

        It holds for audio like that of the held-out trials. A verdict has the threshold of its own trial.
        """
        if speakers < 1:
            raise SpkidError(f"Expected `speakers` of at least 1, got {speakers}.")
        self.check_open_set()
        rate = self.resolve_far(far)
        if self.outputs_scorer_llrs:
            threshold = compute_llr_threshold(rate, speakers)
            return threshold._replace(score=threshold.score + self.contents.metadata.threshold_offset)
        return compute_empirical_threshold(self.held_out_scores.impostors, compute_trial_rate(rate, speakers))

    def compute_false_reject_rate(self, far: Rate | None = None) -> float | None:
        """Return the fraction of held-out target trials below the threshold, or None if there are none."""
        threshold = self.threshold(far)
        targets = self.held_out_scores.targets
        return float(np.mean(targets < threshold.score)) if len(targets) else None

    def get_embedding_system(self) -> System:
        """Return the first system that has embeddings, or raise `SpkidError`."""
        for system in self.systems:
            if system.scorer.uses_embeddings:
                return system
        raise SpkidError(f"{self.path} scores frames, and has no embeddings. Use a model such as gmm-svm's.")

    def embed(
        self, audio: Audio | Recording, start: float = 0, end: float | None = None, channel: Channel = None
    ) -> Array:
        """Return the embedding [D] of `audio` from `start` to `end` seconds, by the first system with one."""
        system = self.get_embedding_system()
        recording = audio if isinstance(audio, Recording) else Recording.from_audio(audio, channel=channel)
        if start or end is not None:
            recording = recording.cut_segment(start, recording.audio_info.seconds if end is None else end)
        return tag_embedding(extract_embedding(system, recording), self.key)


ModelSource = Model | str | os.PathLike[str]
"""A model, the path of a model file, or `"pretrained"`."""
