"""A multilayer perceptron (MLP) that classifies each frame by speaker."""

from math import ceil
from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, make_batch_slices
from spkid.core.settings import Section, doc
from spkid.models.frame_level.classifier import FrameClassifier
from spkid.models.gmm.mixture import log_sum_exp
from spkid.parallel import limit_blas_threads

TRAINING_BATCH_SIZE = 256
MIN_BATCHES_PER_EPOCH = 50
SCORING_BATCH_SIZE = 512


class MlpSettings(Section, frozen=True):
    """An MLP frame classifier. A score is the speaker's mean log posterior, minus the log prior."""

    hidden: Annotated[tuple[int, ...], doc("ReLU units in each hidden layer.", ge=1, le=4096)] = (1024,)
    epochs: Annotated[int, doc("Training epochs over the enrollment.", ge=1, le=1000)] = 20
    rate: Annotated[float, doc("Adam's learning rate.", gt=0, le=1)] = 0.002
    noise: Annotated[float, doc("Noise added to the training frames, in standard deviations.", ge=0)] = 0.4


class MlpScorer(FrameClassifier[MlpSettings]):
    """Trains with scikit-learn, and scores with NumPy from the saved `weightsN` and `biasesN` of layer N."""

    name = "mlp"
    Settings = MlpSettings

    def fit_classifier(self, speaker_frames: list[Array]) -> Arrays:
        from sklearn.neural_network import MLPClassifier

        settings = self.settings
        rng = np.random.default_rng(self.seed)
        classes = np.arange(len(speaker_frames))
        # An epoch has the same number of frames for each speaker, so that the class priors are equal.
        epoch_size = max(sum(map(len, speaker_frames)), TRAINING_BATCH_SIZE * MIN_BATCHES_PER_EPOCH)
        frames_per_speaker = ceil(epoch_size / len(classes))
        labels = classes.repeat(frames_per_speaker)

        def resample_frames(frames: Array) -> Array:
            return frames[np.resize(rng.permutation(len(frames)), frames_per_speaker)]

        network = MLPClassifier(
            settings.hidden,
            batch_size=TRAINING_BATCH_SIZE,
            learning_rate_init=settings.rate,
            random_state=np.random.RandomState(self.seed),
        )
        for _ in range(settings.epochs):
            inputs = np.concatenate([resample_frames(frames) for frames in speaker_frames])
            inputs += settings.noise * rng.standard_normal(inputs.shape, np.float32)
            with limit_blas_threads(1):  # On batches this small, more threads mostly wait for each other.
                network.partial_fit(inputs, labels, classes=classes)

        layers = list(zip(network.coefs_, network.intercepts_))
        if len(classes) == 2:
            # scikit-learn has only the second class's logit, relative to the first's. Add a logit of zero.
            weights, biases = layers[-1]
            layers[-1] = (np.hstack([0 * weights, weights]), np.hstack([0 * biases, biases]))
        params = {"curve.MLP training loss": np.array(network.loss_curve_)}
        for index, (weights, biases) in enumerate(layers):
            params[f"weights{index}"] = weights
            params[f"biases{index}"] = biases
        return params

    def _compute_logits(self, frames: Array) -> Array:
        activations = frames
        for index in range(len(self.settings.hidden) + 1):
            if index:
                np.maximum(activations, 0, out=activations)
            activations = activations @ self.params[f"weights{index}"]
            activations += self.params[f"biases{index}"]
        return activations

    def compute_mean_outputs(self, frames: Array) -> Array:
        speaker_count = len(self.params["speaker"])
        total_log_posteriors = np.zeros(speaker_count)
        for block in make_batch_slices(len(frames), SCORING_BATCH_SIZE):
            logits = self._compute_logits(frames[block])
            total_log_posteriors += logits.sum(0) - log_sum_exp(logits).sum()
        return total_log_posteriors / len(frames) + np.log(speaker_count)
