"""The reference speakers of the relative approach, and the anchor-model embedding.

`anchor_models` defines the normalized `offsets` and `centered_sums`.
"""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.method import Method, Vector
from spkid.core.sampling import select_longest_speakers
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.models.gmm.ubm import Ubm
from spkid.models.subspace.anchor_models import cluster_references, compute_reference_llrs
from spkid.parallel import map_in_threads

ReferenceKind = Literal["speakers", "clusters"]


class ReferenceSettings(Section, frozen=True):
    """Reference speakers: MAP-adapted models of background speakers, and of clusters of them."""

    speakers: Annotated[
        Size, doc("Number of reference speakers: those with the most audio.", ge=1, le=2000)
    ] = "up to 400"
    utterances: Annotated[int, doc("Maximum utterances per reference speaker.", ge=1, le=1000)] = 40
    relevance: Annotated[float, doc("MAP relevance factor of the reference models.", gt=0)] = 8.0
    clusters: Annotated[Size, doc("Number of clusters of similar reference speakers.", ge=1)] = "up to 32"


class ReferenceSpeakers(Method[ReferenceSettings]):
    """Trains the offsets [R, C, D] of the reference `speakers` and of their `clusters`."""

    name = "references"
    Settings = ReferenceSettings
    reads = ("counts", "sums")
    learns = "references"
    uses = (Ubm,)

    @cached_property
    def _ubm_means(self) -> Array:
        return self.part(Ubm).gmm.means.astype(np.float32)

    @cached_property
    def _ubm_deviations(self) -> Array:
        return np.sqrt(self.part(Ubm).gmm.diagonal_variances).astype(np.float32)

    @cached_property
    def _squared_norms(self) -> Arrays:
        return {kind: np.square(self.params[kind]).sum(2) for kind in ("speakers", "clusters")}

    def center_sums(self, counts: Array, sums: Array) -> Array:
        """Return the first-order statistics [..., C, D] about the UBM's means, in standard deviations."""
        return (sums - counts[..., None] * self._ubm_means) / self._ubm_deviations

    def convert_to_means(self, offsets: Array) -> Array:
        """Return the means [..., C, D] that the normalized `offsets` stand for."""
        return self._ubm_means + offsets * self._ubm_deviations

    def compute_map_offsets(self, counts: Array, centered_sums: Array) -> Array:
        """Return the offsets [..., C, D] after MAP adaptation with `references.relevance`."""
        return centered_sums / (counts[..., None] + self.settings.relevance)

    def compute_llrs(self, kind: ReferenceKind, counts: Array, centered_sums: Array) -> Array:
        """Return the total log-likelihood ratio [rows, R] of each reference model against the UBM."""
        return compute_reference_llrs(self.params[kind], self._squared_norms[kind], counts, centered_sums)

    def train(self, data: Data) -> Arrays:
        settings = self.settings
        speaker_rows = select_longest_speakers(data, settings.speakers, "references.speakers")
        reason = f"there are {len(speaker_rows)} reference speakers"
        cluster_count = fit_size(settings.clusters, len(speaker_rows), "references.clusters", reason)

        def adapt_to_speaker(rows: Array) -> Array:
            batch = data.select(rows).spread(settings.utterances, self.seed).read()
            counts = batch["counts"].sum(0)
            return self.compute_map_offsets(counts, self.center_sums(counts, batch["sums"].sum(0)))

        offsets = np.stack(list(map_in_threads(adapt_to_speaker, speaker_rows)))
        ubm_weights = self.part(Ubm).gmm.weights.astype(np.float32)
        return {"speakers": offsets, "clusters": cluster_references(offsets, ubm_weights, cluster_count)}


class AnchorSettings(Section, frozen=True):
    """Anchor models: an utterance's log-likelihood ratio per frame under each reference model."""

    against: Annotated[ReferenceKind, doc("The anchors: reference speakers, or their clusters.")] = "speakers"


class AnchorModelExtractor(Vector[AnchorSettings]):
    """Uses an utterance's scores against the R reference models as its embedding [R]."""

    name = "anchor"
    Settings = AnchorSettings
    reads = ("counts", "sums")
    uses = (ReferenceSpeakers,)

    def apply(self, batch: Batch) -> Arrays:
        references = self.part(ReferenceSpeakers)
        counts = batch["counts"]
        centered_sums = references.center_sums(counts, batch["sums"])
        llrs = references.compute_llrs(self.settings.against, counts, centered_sums)
        return {"raw": llrs / counts.sum(1, keepdims=True)}
