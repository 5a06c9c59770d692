"""GMM supervectors: the adapted means of all the components, stacked into one embedding."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.method import Vector
from spkid.core.settings import Section, doc
from spkid.models.gmm.mixture import Gmm
from spkid.models.gmm.ubm import Ubm


def compute_kl_scale(ubm: Gmm) -> Array:
    """Return sqrt(weight / variance) for each component and dimension, as float32 [C, D].

    The dot product of two supervectors that are scaled by this is the KL kernel.
    """
    return np.sqrt(ubm.weights[:, None] / ubm.diagonal_variances).astype(np.float32)


class SupervectorSettings(Section, frozen=True):
    """The GMM supervector: an utterance's adapted means, stacked."""

    scale: Annotated[
        Literal["kl", "raw"],
        doc("kl: the offsets from the UBM times √weight / σ, so that a dot product is the KL kernel."),
    ] = "kl"


class SupervectorExtractor(Vector[SupervectorSettings]):
    """Flattens the adapted means [C, D] of each utterance into an embedding [C × D]."""

    name = "supervector"
    is_supervector = True
    is_cached = False
    Settings = SupervectorSettings
    reads = ("means",)
    uses = (Ubm,)

    @cached_property
    def _ubm_means(self) -> Array:
        return self.part(Ubm).gmm.means.astype(np.float32)

    @cached_property
    def _kl_scale(self) -> Array:
        return compute_kl_scale(self.part(Ubm).gmm)

    def apply(self, batch: Batch) -> Arrays:
        means = batch["means"]
        if self.settings.scale == "kl":
            means = means - self._ubm_means
            means *= self._kl_scale
        return {"raw": means.reshape(len(means), -1)}
