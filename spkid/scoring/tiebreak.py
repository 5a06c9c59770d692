"""GMM-UBM scoring, with an SVM to break near ties (after Fine, Navrátil and Gopinath, 2001)."""

from typing import Annotated

import numpy as np

from spkid.arrays import Array, Arrays, Batch
from spkid.core.method import Scorer
from spkid.core.settings import Section, doc
from spkid.models.gmm.gmm_ubm import GmmUbmScorer
from spkid.scoring.prefixes import add_prefix, select_by_prefix
from spkid.scoring.svm import SvmBackend

SVM_COLUMN_PREFIX = "svm."


class TiebreakSettings(Section, frozen=True):
    """The GMM-UBM score, plus an SVM correction of less than half the margin."""

    margin: Annotated[
        float, doc("The SVM can reorder only speakers whose GMM-UBM scores differ by less than this.", ge=0)
    ] = 0.5
    slope: Annotated[float, doc("Slope of the tanh that maps the SVM's output to the correction.", gt=0)] = (
        3.0
    )


class TiebreakScorer(Scorer[TiebreakSettings]):
    """A speaker's model has the columns of both the GMM-UBM model and the SVM."""

    name = "tiebreak"
    Settings = TiebreakSettings
    reads = ("frames", "vectors")
    uses = (GmmUbmScorer, SvmBackend)
    is_discriminative = True

    def enrol(self, batch: Batch) -> Arrays:
        svm_models = self.part(SvmBackend).enrol(batch)
        return self.part(GmmUbmScorer).enrol(batch) | add_prefix(SVM_COLUMN_PREFIX, svm_models)

    def score(self, models: Batch, tests: Batch) -> Array:
        svm_scores = self.part(SvmBackend).score(select_by_prefix(SVM_COLUMN_PREFIX, models), tests)
        # Impostors score about −1. A bounded correction changes only near ties without comparing models, so
        # a score does not depend on who else is enrolled.
        correction = np.tanh(self.settings.slope * (svm_scores + 1))
        return self.part(GmmUbmScorer).score(models, tests) + self.settings.margin / 2 * correction
