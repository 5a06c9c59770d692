"""Validates an experiment against its corpus, and adds all its nodes to the graph."""

import logging
from bisect import bisect
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from spkid.arrays import Arrays, group_rows, make_text_column
from spkid.audio.clips import make_clips, read_blocks
from spkid.config.sections import StorageSettings
from spkid.core.settings import Config, GeneralSettings
from spkid.corpora.trial_roles import MISSING_BACKGROUND_MESSAGE
from spkid.engine.graph import Graph
from spkid.engine.node import Node
from spkid.errors import SpkidError, raise_if_errors
from spkid.evaluation.metrics.breakdown import resolve_breakdown_columns
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.experiment.calibration.plan import SystemSet, add_calibration, add_fusion, is_calibrated
from spkid.experiment.evaluate import list_test_metadata_columns
from spkid.experiment.planning.planner import PlanContext, Planner, augment_roles
from spkid.experiment.planning.scoring import add_scores
from spkid.experiment.prepared_corpus import ARCHIVE_ROLES, PreparedCorpus, UtteranceSet
from spkid.features.augmentation import Augment, AugmentSettings
from spkid.features.extractor import Features
from spkid.features.settings import WIDEBAND_SAMPLE_RATE, FeatureSettings
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_waveform_digest, match_recordings
from spkid.models.external_embeddings import ExternalEmbeddingReader
from spkid.models.sequence.phrases import extract_phrases
from spkid.scoring.domain_adaptation import DomainAdaptation
from spkid.scoring.normalization import NormSettings
from spkid.scoring.projection import EmbeddingProjection, ProjectionSettings
from spkid.systems.chain import Chain
from spkid.systems.system import System

log = logging.getLogger(__name__)

NARROWBAND_SAMPLE_RATES = (8000, 11025)
BANDWIDTH_TOLERANCE_HZ = 200
WRONG_TEXT_SCORES = "scores-wrong-text"


@dataclass(frozen=True)
class Plan:
    """An experiment's graph, and the nodes that its results are read from."""

    graph: Graph
    corpus: PreparedCorpus
    system_set: SystemSet
    scores: Node
    calibration: Node | None = None
    wrong_text_scores: Node | None = None
    """For a text-dependent system: the scores when each test claims a text that it does not say."""


def plan_experiment(config: Config, graph: Graph, corpus: PreparedCorpus) -> Plan:
    """Add every node of the experiment to `graph`. Nothing is built."""
    roles = {role: corpus.get_role(role) for role in ARCHIVE_ROLES}
    _check_evaluable(config, roles, corpus)
    system_set = _add_systems(config, graph, corpus, roles)
    planners = system_set.planners
    context = system_set.planners[0].context
    context.input_checks.append(partial(_check_external_embeddings, system_set, roles, corpus))
    test_overrides: dict[str, Arrays | None] = {"scores": None}
    is_text_dependent = any(system.scorer.uses_text for system in system_set.systems)
    if is_text_dependent and (wrong_claims := _make_wrong_text_claims(roles)):
        test_overrides[WRONG_TEXT_SCORES] = wrong_claims
    if is_calibrated(config):
        raw_scores = {
            name: [add_scores(planner, f"raw-{name}", overrides) for planner in planners]
            for name, overrides in test_overrides.items()
        }
        calibration = add_calibration(system_set).node
        scores = {
            name: add_fusion(system_set, calibration, name, nodes) for name, nodes in raw_scores.items()
        }
    else:
        calibration = None
        scores = {
            name: add_scores(planners[0], name, overrides) for name, overrides in test_overrides.items()
        }
    context.check_inputs()
    graph.check_names(config[StorageSettings].archives)
    _check_overrides_for_leakage(config, roles["test"])
    return Plan(graph, corpus, system_set, scores["scores"], calibration, scores.get(WRONG_TEXT_SCORES))


def _disable_optional_training(config: Config) -> Config:
    for method in System(config).get_methods():
        if method.settings_without_background:
            config = config.with_values(method.Settings, **method.settings_without_background)
    return config


def needs_background(config: Config) -> bool:
    """Return whether the run has any training that is not optional, except on the `adapt` role alone."""
    if is_calibrated(config):
        return True
    system = System(_disable_optional_training(config))
    return any(method.training_roles - {"adapt"} for method in system.get_methods())


def _disable_centering(config: Config) -> Config:
    """Turn off the projection's training if it would take only the mean of the background."""
    settings = config[ProjectionSettings]
    if settings.learn_from == "background" and settings.trains_only_mean:
        return config.with_values(ProjectionSettings, learn_from="none")
    return config


def can_score_without_training(config: Config) -> bool:
    """Return whether the run can score a trial list that has no background, at the cost of centering."""
    return not needs_background(_disable_centering(config))


def _resolve_untrained_config(config: Config, has_calibration: bool) -> Config:
    """Return the config for a trial list without a background, whose enrollment audio may also be tested."""
    system = System(_disable_centering(config))
    # The planner has a specific error for a method that trains on the enrollment.
    training_roles = {method.trains_on for method in system.get_methods() if method.learns}
    if has_calibration or "background" in training_roles:
        raise SpkidError(f"This system cannot run: {MISSING_BACKGROUND_MESSAGE}.")
    loses_centering = system.config != config and config[ProjectionSettings].centre
    if loses_centering and EmbeddingProjection in system and DomainAdaptation not in system:
        log.info("Embeddings are not centred: there is no background to take their mean from.")
    return system.config


def resolve_sample_rate(chain: Chain, roles: dict[str, UtteranceSet], bandwidth_hz: float) -> Config:
    """Return the config of `chain` with `features.rate` set.

    By default the rate is the lowest that covers the enrollment's `bandwidth_hz`, and at most that of the
    background and enrollment files. The tests do not affect it.
    """
    config = chain.config
    file_rates = [roles[role].data.column("rate") for role in ("background", "enrol")]
    if Augment not in chain:
        if Features in chain and (config[AugmentSettings].background or config[AugmentSettings].enrolment):
            raise SpkidError("Augmentation needs the audio, so it cannot work with features.kind=kaldi.")
        return config
    _check_has_audio(roles)
    if Features not in chain:
        return config.with_values(FeatureSettings, rate=None)
    sufficient_rates = (
        rate for rate in NARROWBAND_SAMPLE_RATES if bandwidth_hz < rate / 2 + BANDWIDTH_TOLERANCE_HZ
    )
    max_file_rate = max(int(rates.max()) for rates in file_rates)
    rate = config[FeatureSettings].rate or min(next(sufficient_rates, WIDEBAND_SAMPLE_RATE), max_file_rate)
    try:
        return config.with_values(FeatureSettings, rate=rate)
    except ValueError as error:
        raise SpkidError(f"For audio at {rate} Hz, features.{error}.") from None


def _check_has_audio(roles: dict[str, UtteranceSet]) -> None:
    """Raise `SpkidError` if an utterance has only Kaldi features, or only its labels."""
    for utterances in roles.values():
        batch = utterances.data.read(np.flatnonzero(utterances.data.column("rate") == 0))
        if (batch["feats"] != "").any():
            raise SpkidError("This corpus has Kaldi features and no audio. Set features.kind=kaldi.")
        raise_if_errors(
            "This system needs audio. Add a wav.scp, or set vector=external and external.path, for:",
            batch["utterance"].tolist(),
        )


def _check_external_embeddings(
    system_set: SystemSet, roles: dict[str, UtteranceSet], corpus: PreparedCorpus
) -> None:
    """Run the checks of external embeddings that compare the roles."""
    for planner in system_set.planners:
        if ExternalEmbeddingReader in planner.system:
            data_by_role = {role: utterances.data for role, utterances in (planner.roles | roles).items()}
            reader = planner.system.get_method(ExternalEmbeddingReader)
            reader.check_roles(data_by_role, has_trial_list=corpus.trials is not None)


def _add_systems(
    config: Config, graph: Graph, corpus: PreparedCorpus, roles: dict[str, UtteranceSet]
) -> SystemSet:
    """Adjust each system's config to the corpus, and add its training nodes."""
    background_speaker_count = len(set(roles["background"].data.column("speaker").tolist()))
    has_background = background_speaker_count > 0
    if not has_background:
        roles = roles | {"background": roles["enrol"]}
    config_by_prefix = {f"{name}.": system_config for name, system_config in config.systems.items()}
    context = PlanContext(graph, corpus.get_adaptation_set())
    planners = []
    for prefix, system_config in (config_by_prefix or {"": config}).items():
        if system_config[GeneralSettings].optional and not _has_repeated_phrases(roles):
            name = prefix.rstrip(".")
            log.info("%s is left out, as the speakers do not all repeat the same phrases.", name)
            continue
        if not has_background:
            system_config = _disable_optional_training(system_config)
            if corpus.trials is not None:
                system_config = _resolve_untrained_config(system_config, is_calibrated(config))
        bandwidth_hz = corpus.bandwidth_hz if has_background else np.inf
        system_config = resolve_sample_rate(System(system_config), roles, bandwidth_hz)
        system_config = _resolve_score_normalization(system_config, background_speaker_count)
        system_roles = augment_roles(System(system_config), roles)
        planners.append(Planner(context, System, system_config, system_roles, corpus.trials, prefix))
    if not planners:
        raise SpkidError("Every system is optional, and none suits this corpus. Set optional=false.")
    if context.adaptation_set and not any("adapt" in planner.roles for planner in planners):
        log.warning(
            "Warning: the adapt utterances change nothing, as no method of this system trains on them."
        )
    return SystemSet(config, planners, roles, has_background)


def _check_evaluable(config: Config, roles: dict[str, UtteranceSet], corpus: PreparedCorpus) -> None:
    """Raise now the errors that `evaluate` would raise after all the computation."""
    enrollment = roles["enrol"].data
    tests = corpus.get_role("test", labelled=True).data
    if not (enrollment.count and tests.count):
        raise SpkidError("An experiment needs enrollment and tests: give two or more files for each speaker.")
    if len({*enrollment.column("speaker").tolist(), *tests.column("speaker").tolist()}) < 2:
        raise SpkidError("An experiment needs at least two speakers, and this corpus has one.")
    breakdown_names = [name for name in config[EvaluateSettings].by if name != "duration"]
    resolve_breakdown_columns(breakdown_names, list_test_metadata_columns(tests))


def _has_repeated_phrases(roles: dict[str, UtteranceSet]) -> bool:
    """Return whether every trial's text is enrolled, also among the held-out speakers."""
    phrases = {role: extract_phrases(utterances.data.read()) for role, utterances in roles.items()}
    test_phrases = set(phrases["test"].tolist())
    model_rows = group_rows(roles["enrol"].data.column("model"))
    if "" in test_phrases or not all(
        test_phrases <= set(phrases["enrol"][rows].tolist()) for rows in model_rows
    ):
        return False
    speaker_rows = group_rows(roles["background"].data.column("model"))
    phrase_counts = [Counter(phrases["background"][rows].tolist()) for rows in speaker_rows]
    return all(
        counts.keys() == phrase_counts[0].keys() and min(counts.values()) > 1 for counts in phrase_counts
    )


def _make_wrong_text_claims(roles: dict[str, UtteranceSet]) -> Arrays | None:
    """Return a `text` column in which each test claims the next of the phrases that every model has.

    The result is None if there are fewer than two such phrases.
    """
    enrollment = roles["enrol"].data
    enrolled_phrases = extract_phrases(enrollment.read())
    model_phrases = (set(enrolled_phrases[rows].tolist()) for rows in group_rows(enrollment.column("model")))
    common_phrases = sorted(set.intersection(*model_phrases))
    if len(common_phrases) < 2:
        return None
    test_phrases = extract_phrases(roles["test"].data.read()).tolist()
    indices = (bisect(common_phrases, phrase) % len(common_phrases) for phrase in test_phrases)
    return {"text": make_text_column(common_phrases[index] for index in indices)}


def _resolve_score_normalization(config: Config, background_speaker_count: int) -> Config:
    """Disable score normalization if the background is too small for a cohort. For AS-norm, raise instead.

    The enrolled speakers cannot be the cohort: a target score would be normalized against itself.
    """
    settings = config[NormSettings]
    if settings.method == "none":
        return config
    min_speaker_count = System(config).norm.min_background_speakers
    if background_speaker_count >= min_speaker_count:
        if settings.method == "as" and (settings.top or 0) > background_speaker_count:
            log.warning(
                "Warning: norm.top is %d, but the cohort has only %d speakers, so all of them are used.",
                settings.top,
                background_speaker_count,
            )
        return config
    if settings.method == "as":
        raise SpkidError(
            f"norm.method=as needs at least {min_speaker_count} background speakers for its cohort, got "
            f"{background_speaker_count}. Name another corpus in --background, or set norm.method=none."
        )
    log.info("Scores are not normalised: there are too few background speakers for a cohort.")
    return config.with_values(NormSettings, method="none")


def _check_overrides_for_leakage(config: Config, tests: UtteranceSet) -> None:
    """Raise `SpkidError` if an archive in `storage.archives` was trained on the audio of any test."""
    for path in config[StorageSettings].archives.values():
        if not Archive(Path(path)).origin.get("learnt"):
            continue
        training_digests = Archive(Path(path), "trained_on")
        # Only the tests whose prefix digest matches are decoded.
        has_same_prefix = np.isin(tests.data.column("opening"), training_digests["opening"])
        candidates = tests.data.read(np.flatnonzero(has_same_prefix))
        wave_digests = [
            compute_waveform_digest(read_blocks(clip, rate)) if rate else 0
            for clip, rate in zip(make_clips(candidates), candidates["rate"].tolist())
        ]
        candidate_digests = {"opening": candidates["opening"], "wave_digest": np.array(wave_digests)}
        is_leaked = match_recordings(candidate_digests, training_digests)
        raise_if_errors(
            f"{path} was trained on the audio of these tests, so the results would be invalid:",
            candidates["utterance"][is_leaked].tolist(),
        )
