"""The base class of the scorers that classify frames among the enrolled speakers."""

import numpy as np

from spkid.arrays import Array, Arrays, Batch, encode_labels
from spkid.core.data import Data
from spkid.core.method import Scorer
from spkid.core.sampling import sample_frames
from spkid.core.settings import Section
from spkid.errors import SpkidError
from spkid.models.frame_level.standardization import FrameStandardizer

MAX_TRAINING_FRAMES = 300_000


class FrameClassifier[S: Section](Scorer[S]):
    """A closed-set classifier with one output for each speaker. A speaker's model is that output's index."""

    learns = "classifier"
    trains_on = "enrol"
    can_enrol_new_speakers = False

    def fit_classifier(self, speaker_frames: list[Array]) -> Arrays:
        """Train on each speaker's standardized frames [T, D], and return the classifier's parameters."""
        raise NotImplementedError

    def compute_mean_outputs(self, frames: Array) -> Array:
        """Return each output's mean [speakers] over an utterance's standardized frames [T, D]."""
        raise NotImplementedError

    def train(self, data: Data) -> Arrays:
        speakers, speaker_indices = encode_labels(data.column("speaker"))
        if len(speakers) < 2:
            raise SpkidError(
                f"{self.name} discriminates between enrolled speakers, so it needs at least two, "
                f"got {len(speakers)}."
            )
        frames_per_speaker = max(MAX_TRAINING_FRAMES // len(speakers), 1)
        speaker_frames = [
            sample_frames(
                data.select(np.flatnonzero(speaker_indices == index)), frames_per_speaker, self.seed
            )
            for index in range(len(speakers))
        ]
        standardizer = FrameStandardizer.from_frames(np.concatenate(speaker_frames))
        classifier = self.fit_classifier(
            [standardizer.standardize_frames(frames) for frames in speaker_frames]
        )
        return {**standardizer.to_arrays(), **classifier, "speaker": speakers}

    def enrol_one(self, utterances: Batch) -> Arrays:
        speaker = utterances["speaker"][0]
        output_indices = np.flatnonzero(self.params["speaker"] == speaker)
        if not len(output_indices):
            raise SpkidError(
                f"{self.name} was trained without {speaker}. Train it again with all the speakers."
            )
        return {"output": output_indices[0]}

    def score(self, models: Batch, tests: Batch) -> Array:
        standardizer = FrameStandardizer.from_arrays(self.params)
        outputs = [
            self.compute_mean_outputs(standardizer.standardize_frames(frames)) for frames in tests["frames"]
        ]
        return np.array(outputs)[:, models["output"]]
