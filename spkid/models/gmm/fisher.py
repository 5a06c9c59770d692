"""Fisher vectors (Jaakkola and Haussler, 1998; Perronnin, Sánchez and Mensink, 2010)."""

from typing import Annotated

import numpy as np

from spkid.arrays import Arrays, Batch
from spkid.core.method import Vector
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.models.gmm.ubm import Ubm, UbmSettings


class FisherSettings(Section, frozen=True):
    """The Fisher vector: the gradient of the UBM's log-likelihood, scaled by the Fisher information."""

    weights: Annotated[bool, doc("Include the gradient for the weights, beside that for the means.")] = False
    variances: Annotated[bool, doc("Include the gradient for the standard deviations.")] = False
    power: Annotated[float, doc("Exponent of the power normalization; 1 disables it.", gt=0, le=1)] = 0.5


class FisherVectorExtractor(Vector[FisherSettings]):
    """Concatenates the per-frame gradients for the means, standard deviations and weights, in that order."""

    name = "fisher"
    is_supervector = True
    is_cached = False
    Settings = FisherSettings
    uses = (Ubm,)

    @property
    def reads(self) -> tuple[str, ...]:
        if self.config[UbmSettings].covariance == "full":
            raise SpkidError(
                "Fisher vectors need a diagonal UBM, but ubm.covariance is full. Set ubm.covariance=diagonal."
            )
        return ("counts", "sums", "squares") if self.settings.variances else ("counts", "sums")

    def apply(self, batch: Batch) -> Arrays:
        ubm = self.part(Ubm).gmm
        weights = ubm.weights.astype(np.float32)[:, None]
        means = ubm.means.astype(np.float32)
        variances = ubm.variances.astype(np.float32)
        counts = batch["counts"][:, :, None]
        frame_counts = counts.sum(1, keepdims=True)

        centered_sums = batch["sums"] - counts * means
        gradients = [centered_sums / np.sqrt(weights * variances)]
        if self.settings.variances:
            centered_squares = batch["squares"] - means * (batch["sums"] + centered_sums)
            gradients.append((centered_squares / variances - counts) / np.sqrt(2 * weights))
        if self.settings.weights:
            gradients.append((counts - frame_counts * weights) / np.sqrt(weights))

        embeddings = np.concatenate([gradient.reshape(len(gradient), -1) for gradient in gradients], axis=1)
        embeddings /= frame_counts[:, 0]
        return {"raw": np.copysign(abs(embeddings) ** self.settings.power, embeddings)}
