"""Warnings about keys that the user set, and that have no effect."""

import logging
from collections.abc import Container, Iterable

from spkid.config.sections import RUN_SECTIONS, CalibrationSettings, get_sections
from spkid.core.method import Vector
from spkid.core.settings import Config, GeneralSettings
from spkid.features.augmentation import AugmentSettings
from spkid.models.gmm.adaptation import AdaptationStep
from spkid.scoring.domain_adaptation import DomainAdaptation
from spkid.systems.system import System

log = logging.getLogger(__name__)

UNUSED_SECTION_REASON = "no system here uses it. `spkid config NAME` shows what does"


def warn_about_unused_keys(configs: Iterable[Config]) -> None:
    """Log a warning for each key of the user's that has no effect in any of `configs`."""
    first, *others = map(find_unused_keys, configs)
    for key, reason in first.items():
        if all(key in unused_keys for unused_keys in others):
            log.warning("Warning: %s changes nothing, as %s.", key, reason)


def warn_about_unused_sections(config: Config, used_sections: Container[str]) -> None:
    """Log a warning for each key of the user's outside `used_sections`, which a command reads."""
    for key in config.user_keys:
        if key.partition(".")[0] not in used_sections:
            log.warning("Warning: %s changes nothing, as this command does not use it.", key)


def find_unused_keys(config: Config) -> dict[str, str]:
    """Return the user's keys that have no effect, each with the reason.

    In a fusion, a key is used if it affects any system that inherits it.
    """
    # By key and location, since a system can set the same key as the top level.
    reasons = {setting: ["every system sets it for itself"] for setting in config.user_keys.items()}
    for system_config in config.systems.values() or [config]:
        system_reasons = _find_unused_system_keys(config, system_config)
        for key, location in system_config.user_keys.items():
            reasons.setdefault((key, location), []).append(system_reasons[key])
    return {key: key_reasons[-1] for (key, _), key_reasons in reasons.items() if all(key_reasons)}


def _find_unused_system_keys(run_config: Config, system_config: Config) -> dict[str, str]:
    """Return, for each of the user's keys in one system, why it is unused; empty if it has an effect."""
    system = System(system_config)
    method_sections = [method.Settings for method in system.get_methods()]
    used_sections = {GeneralSettings, *RUN_SECTIONS.values(), *method_sections}
    cross_section_reasons = _find_cross_section_reasons(run_config, system)
    reasons = {}
    for key in system_config.user_keys:
        section_name, _, field = key.partition(".")
        section = get_sections().get(section_name, GeneralSettings)
        if section not in used_sections:
            reasons[key] = UNUSED_SECTION_REASON
        else:
            section_reasons = system_config[section].find_unused_keys()
            reasons[key] = cross_section_reasons.get(key) or section_reasons.get(field, "")
    return reasons


def _find_cross_section_reasons(run_config: Config, system: System) -> dict[str, str]:
    """Return the keys that a setting in another section makes unused, each with the reason."""
    calibration = run_config[CalibrationSettings]
    is_calibrated = calibration.enabled or run_config.systems
    reasons = {}
    if not any(isinstance(step, Vector) for step in system.steps):
        reasons["vector"] = f"{system.scorer.name} takes no embedding"
    if not any(isinstance(step, AdaptationStep) for step in system.steps):
        reasons["adapt.per"] = f"{system.scorer.name} always pools a speaker's enrollment"
    if "frames" not in system.scorer.reads:
        for field in ("weights", "variances"):
            reasons[f"adapt.{field}"] = "a supervector holds only the means"
    if DomainAdaptation in system:
        reasons["projection.centre"] = "domain.method centers the embeddings"
    if not is_calibrated:
        for field in ("changed", "quality", "measures", "outliers", "penalty"):
            reasons[f"calibration.{field}"] = "calibration.enabled is false"
    augment = system.config[AugmentSettings]
    if not (augment.background or augment.enrolment or (is_calibrated and calibration.changed)):
        for field in augment.__struct_fields__:
            if field not in ("background", "enrolment"):
                reasons[f"augment.{field}"] = "augment.background and augment.enrolment are 0"
    return reasons
