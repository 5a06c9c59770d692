"""The sections of a config: those of the methods, and those that apply to a whole run."""

from functools import cache
from typing import Annotated

from spkid.core.method import NoSettings, Scorer, Vector
from spkid.core.registry import list_method_names, load_registry
from spkid.core.settings import Config, GeneralSettings, Section, doc
from spkid.corpora.settings import DataSettings
from spkid.engine.settings import ClusterSettings
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.models.gmm.adaptation import MeanAdaptation
from spkid.scoring.quality_measures import MeasureName
from spkid.systems.system import System

SKIPPABLE_ARCHIVES = ("feats", "stats", "adapted", "raw", "vectors")


class StorageSettings(Section, frozen=True):
    """Where archives are stored. No key here changes a score."""

    cache: Annotated[
        str, doc("A cache directory that experiments can share; empty for the experiment's own.")
    ] = ""
    skip: Annotated[
        tuple[str, ...],
        doc(f"Background and test archives to compute on the fly: {', '.join(SKIPPABLE_ARCHIVES)}."),
    ] = ("adapted",)
    archives: Annotated[
        dict[str, str], doc("Existing archives that override this run's, as `ubm: other/ubm.h5`.")
    ] = {}

    def __post_init__(self) -> None:
        if unknown_kinds := sorted(set(self.skip) - set(SKIPPABLE_ARCHIVES)):
            raise ValueError(f"skip takes {', '.join(SKIPPABLE_ARCHIVES)}, not {', '.join(unknown_kinds)}")


class CalibrationSettings(Section, frozen=True):
    """Calibration to log-likelihood ratios, by logistic regression on trials of held-out speakers."""

    enabled: Annotated[bool, doc("Calibrate the scores. A fusion of `systems` always does.")] = False
    folds: Annotated[int, doc("Cross-validation folds; each retrains the systems.", ge=2, le=20)] = 2
    speakers: Annotated[int, doc("Maximum number of held-out speakers, over all folds.", ge=4)] = 200
    enrolment: Annotated[float, doc("Enrollment duration of a held-out speaker, in seconds.", gt=0)] = 30.0
    tests: Annotated[int, doc("Approximate number of test utterances per held-out speaker.", ge=2)] = 30
    changed: Annotated[
        float, doc("Fraction of those tests that also get an augmented copy, by `augment`.", ge=0, le=1)
    ] = 0.0
    quality: Annotated[
        bool | None,
        doc("Use quality measures (QMF); null does if `measures` is set or a system has `features`."),
    ] = None
    measures: Annotated[
        tuple[MeasureName, ...],
        doc(
            "Quality measures of both sides: duration, snr, norm (of the embedding), cohort (mean score). "
            "Empty selects all, or only the test's duration and SNR if a system has `features`."
        ),
    ] = ()
    outliers: Annotated[
        float,
        doc(
            "Fraction of target trials assumed to score as impostors do; its log is the minimum ratio.",
            ge=0,
            le=0.3,
        ),
    ] = 0.02
    penalty: Annotated[float, doc("Weight of the regression's L2 penalty.", ge=0)] = 0.001

    @property
    def uses_quality(self) -> bool:
        """Whether quality measures are allowed."""
        return self.quality is not False

    def find_unused_keys(self) -> dict[str, str]:
        return self._mark_unused_if(not self.uses_quality, "calibration.quality is false", "measures")


RUN_SECTIONS: dict[str, type[Section]] = {
    "data": DataSettings,
    "calibration": CalibrationSettings,
    "evaluate": EvaluateSettings,
    "storage": StorageSettings,
    "cluster": ClusterSettings,
}
"""The sections that apply to the whole run, not to one system of a fusion."""


@cache
def get_sections() -> dict[str, type[Section]]:
    """Return every section by name. `GeneralSettings`, whose keys are at the top level, has the name ''."""
    method_sections = {
        name: method.Settings
        for name, method in sorted(load_registry().items())
        if "Settings" in vars(method) and method.Settings is not NoSettings
    }
    return {"": GeneralSettings, **method_sections, **RUN_SECTIONS}


def get_method_choices() -> dict[str, list[str]]:
    """Return the valid values of each dotted key that selects a method."""
    return {
        "vector": list_method_names(Vector),
        "scorer": list_method_names(Scorer),
        "adapt.method": list_method_names(MeanAdaptation),
    }


def list_system_sections(config: Config) -> list[type[Section]]:
    """Return the sections that the systems of `config` read, in processing order."""
    system_configs = config.systems.values() or [config]
    return [method.Settings for member in system_configs for method in System(member).get_methods()]
