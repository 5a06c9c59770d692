"""MAP adaptation whose prior comes from the reference speakers, and not from the UBM alone."""

from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.data import Data
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.models.gmm.adaptation import AdaptSettings, MeanAdaptation, map_adapt_means
from spkid.models.gmm.ubm import Ubm
from spkid.models.subspace.anchor_models import (
    ComponentRegressions,
    combine_references,
    fit_component_regressions,
    predict_offsets,
)
from spkid.models.subspace.reference_speakers import ReferenceSpeakers


class ReferencePriorAdaptation(MeanAdaptation):
    """Base class of MAP from a prior for each utterance. A very large `adapt.relevance` returns the prior."""

    uses = (Ubm, ReferenceSpeakers)

    def estimate_prior(self, counts: Array, centered_sums: Array) -> Array:
        """Return the prior means [rows, C, D] as offsets from the UBM's, in standard deviations."""
        raise NotImplementedError

    def adapt_means(self, statistics: Batch) -> Array:
        references = self.part(ReferenceSpeakers)
        counts = statistics["counts"]
        sums = statistics["sums"]
        prior_offsets = self.estimate_prior(counts, references.center_sums(counts, sums))
        prior_means = references.convert_to_means(prior_offsets)
        return map_adapt_means(prior_means, counts, sums, self.config[AdaptSettings].relevance)


class SpeakerClusterAdaptation(ReferencePriorAdaptation):
    """The prior is the most likely cluster of reference speakers."""

    name = "speaker-clusters"

    def estimate_prior(self, counts: Array, centered_sums: Array) -> Array:
        references = self.part(ReferenceSpeakers)
        best_clusters = references.compute_llrs("clusters", counts, centered_sums).argmax(1)
        return references.params["clusters"][best_clusters]


class RswSettings(Section, frozen=True):
    """Reference speaker weighting (RSW): the prior is the most likely weighted sum of reference speakers."""

    nearest: Annotated[int, doc("Maximum references in the sum: the most likely ones.", ge=1, le=500)] = 20
    ridge: Annotated[float, doc("Ridge penalty: the precision of the prior on each weight.", gt=0)] = 10.0


class RswAdaptation(ReferencePriorAdaptation):
    """The prior is a weighted sum of the nearest reference speakers."""

    name = "rsw"
    Settings = RswSettings

    def estimate_prior(self, counts: Array, centered_sums: Array) -> Array:
        references = self.part(ReferenceSpeakers)
        offsets = references.params["speakers"]
        llrs = references.compute_llrs("speakers", counts, centered_sums)
        nearest_speakers = np.argsort(-llrs)[:, : self.settings.nearest]
        priors = [
            combine_references(offsets[speakers], row_counts, row_sums, self.settings.ridge)
            for speakers, row_counts, row_sums in zip(nearest_speakers, counts, centered_sums)
        ]
        return np.stack(priors)


class RmpSettings(Section, frozen=True):
    """Regression-based model prediction (RMP): a mean's prior is predicted from other MAP-adapted means."""

    sources: Annotated[
        Size, doc("Source components that predict each one: the most correlated.", ge=0, le=64)
    ] = "up to 8"
    ridge: Annotated[float, doc("Ridge penalty of the regressions.", gt=0)] = 1.0


class RmpAdaptation(ReferencePriorAdaptation):
    """The prior of each component is regressed on the components that correlate with it."""

    name = "rmp"
    Settings = RmpSettings
    learns = "regressions"

    def train(self, data: Data) -> Arrays:
        offsets = self.part(ReferenceSpeakers).params["speakers"]
        component_count = offsets.shape[1]
        reason = f"the UBM has {component_count} components"
        source_count = fit_size(self.settings.sources, component_count - 1, "rmp.sources", reason)
        return fit_component_regressions(offsets, source_count, self.settings.ridge)._asdict()

    def estimate_prior(self, counts: Array, centered_sums: Array) -> Array:
        params = self.params
        regressions = ComponentRegressions(params["sources"], params["slopes"], params["intercepts"])
        offsets = self.part(ReferenceSpeakers).compute_map_offsets(counts, centered_sums)
        return predict_offsets(offsets, regressions)
