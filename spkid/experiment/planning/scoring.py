"""The nodes for speaker models and scores.

An archive's `scores` are a matrix [tests, models] or, with a trial list, one score per index in `trial`.
"""

from collections import ChainMap
from collections.abc import MutableMapping
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from spkid.arrays import Array, Arrays, encode_labels, group_rows
from spkid.core.data import Data, apply_to_rows
from spkid.engine.node import MapTask, Node, RowNames
from spkid.errors import SpkidError
from spkid.experiment.planning.planner import Planner, get_input_archives, make_method_blocks
from spkid.formats.archive import Archive
from spkid.formats.digests import compute_column_key
from spkid.formats.trials.pairs import Trials
from spkid.systems.chain import get_param_archives
from spkid.systems.system import System

MODEL_BATCH_SIZE = 1024
MAX_IN_MEMORY_MODEL_BYTES = 1 << 29
"""Larger archives of models are read row by row, which is slow as a block's trials are scattered in them."""


class TrialBlock(NamedTuple):
    """Some trials of a list: their indices in it, and the row of each one's model and test."""

    trial_indices: Array
    model_rows: Array
    test_rows: Array
    equivalent_model_rows: Array
    """For each trial, the model whose Z-norm statistics are its test's T-norm statistics; -1 if none."""


def add_models(planner: Planner[System]) -> list[Node]:
    """Add and return the node of the speaker models and, with Z-norm, that of their impostor statistics."""
    scorer = planner.system.scorer
    enrollment = planner.add_steps(planner.system.steps, "enrol")
    data = enrollment.data
    node = Node(
        kind="models",
        stage=scorer.stage,
        requirements=(
            enrollment.lineage | planner.get_lineage(scorer) | {"utterances": enrollment.utterances_key}
        ),
        build_parameters={},
        task=MapTask(
            partial(apply_to_rows, scorer.enrol_with_names, data),
            partial(data.make_model_blocks, scorer.batch_size // 4),
            is_single_file=True,
        ),
        inputs=get_input_archives(scorer, data),
        row_names=RowNames("model", partial(data.column, "model")),
    )
    models = planner.add("models", node)
    if planner.system.norm.settings.uses_z_norm:
        return [models, _add_z_norm_statistics(planner, models)]
    return [models]


def add_scores(planner: Planner[System], name: str = "scores", test_overrides: Arrays | None = None) -> Node:
    """Add and return the node `name` for the trials' scores. `test_overrides` replace test columns."""
    system = planner.system
    trials = planner.trials
    model_nodes = add_models(planner)
    model_archives = list(map(planner.graph.get_archive, model_nodes))
    test_set = planner.add_steps(system.steps, "test")
    tests = test_set.data.with_columns(test_overrides or {})
    requirements = test_set.lineage | planner.get_lineage(system.norm)
    requirements["utterances"] = test_set.utterances_key
    requirements["models"] = {"trained": model_nodes[0].key}
    if test_overrides:
        requirements["claims"] = compute_column_key(test_overrides.values())
    if trials is None:
        task = MapTask(
            partial(_score_all_pairs, system, model_archives, tests),
            partial(make_method_blocks, system.scorer, tests),
            make_extra_arrays=lambda: {"model": model_archives[0]["model"]},
            is_single_file=True,
        )
    else:
        unlabelled_columns = (column for field, column in vars(trials).items() if field != "target")
        requirements["trials"] = compute_column_key(unlabelled_columns)
        enrollment = planner.roles["enrol"].data if _has_symmetric_statistics(system) else None
        task = MapTask(
            partial(_score_trial_block, system, model_archives, tests),
            partial(_make_trial_blocks, system, model_archives, tests, trials, enrollment),
            is_single_file=True,
        )
    inputs = tests.get_archives((*system.scorer.reads, "utterance")) | get_param_archives(system.norm)
    node = Node(
        kind="scores",
        stage="score",
        requirements=requirements,
        build_parameters={},
        task=task,
        inputs=inputs | set(model_archives),
        row_names=RowNames("utterance", partial(tests.column, "utterance")),
    )
    return planner.add(name, node)


def load_model_table(archives: list[Archive]) -> Data:
    """Return one table with the columns of the archives of `add_models`, and one row per model."""
    table = Data(archives[0].count_rows("model"), {})
    for archive in archives:
        table = table.with_stored_columns(list(archive), archive)
    return table


def find_row_indices(names: Array, column: Array) -> Array:
    """Return the index in `column` of each of `names`; the last one if a name repeats there."""
    row_by_name = dict(zip(column.tolist(), range(len(column))))
    return np.fromiter(map(row_by_name.__getitem__, names.tolist()), np.int32, len(names))


def read_trial_scores(archive: Archive, trials: Trials | None, test_speakers: Array) -> tuple[Trials, Array]:
    """Return the trials of a score archive, and their scores [trials].

    Without a list of `trials`, they are all pairs of model and test, labelled by `test_speakers` [tests].
    """
    if trials is not None:
        return trials, archive["scores"][np.argsort(archive["trial"])]
    models = archive["model"]
    _, speaker_codes = encode_labels(np.concatenate([models, test_speakers]))
    is_target = speaker_codes[: len(models), None] == speaker_codes[len(models) :]
    model_index, test_index = np.indices(is_target.shape, np.int32).reshape(2, -1)
    all_pairs = Trials(models, archive["utterance"], model_index, test_index, is_target.ravel())
    return all_pairs, archive["scores"].T.ravel()


def _add_z_norm_statistics(planner: Planner[System], models: Node) -> Node:
    system = planner.system
    archive = planner.graph.get_archive(models)
    # The scorer transforms the whole cohort for each block, and AS-norm's cohort is large.
    block_size = MODEL_BATCH_SIZE if system.norm.settings.method == "as" else system.scorer.batch_size
    node = Node(
        kind="moments",
        stage="score",
        requirements={"models": {"trained": models.key}, **planner.get_lineage(system.norm)},
        build_parameters={},
        task=MapTask(
            partial(_compute_z_norm_statistics, system, archive),
            lambda: load_model_table([archive]).blocks(block_size),
            is_single_file=True,
        ),
        inputs={archive} | get_param_archives(system.norm),
    )
    return planner.add("moments", node)


def _compute_z_norm_statistics(system: System, models: Archive, rows: Array) -> Arrays:
    return system.norm.compute_z_norm_statistics(load_model_table([models]).read(rows))


def _check_finite_scores(system: System, scores: Array) -> None:
    if not np.isfinite(scores).all():
        raise SpkidError(
            f"{system.scorer.name} gave a score that is NaN or infinite. Try smaller sizes or other settings."
        )


def _score_all_pairs(system: System, model_archives: list[Archive], tests: Data, rows: Array) -> Arrays:
    batch = tests.read(rows)
    # An archive keeps the columns that it has loaded, so all blocks share one copy of the models.
    models = ChainMap(*cast(list[MutableMapping[str, Array]], model_archives))
    scores = system.score(models, batch)
    _check_finite_scores(system, scores)
    return {"utterance": batch["utterance"], "scores": scores}


def _load_trial_models(archives: list[Archive]) -> Data:
    """Return `load_model_table(archives)`, with its columns in memory if they are small enough."""
    if sum(archive.path.stat().st_size for archive in archives) > MAX_IN_MEMORY_MODEL_BYTES:
        return load_model_table(archives)
    return Data.from_columns({name: archive[name] for archive in archives for name in archive})


def _has_symmetric_statistics(system: System) -> bool:
    """Return whether an utterance has the same cohort statistics as a test and as a model of its own."""
    treats_roles_equally = not any(step.pools_enrollment for step in system.steps)
    return system.norm.settings.method == "as" and treats_roles_equally and not system.scorer.uses_text


def _find_equivalent_models(enrollment: Data, tests: Data, model_names: Array) -> Array:
    """Return for each test the index in `model_names` of a model enrolled on its sound alone, or -1."""
    model_rows = find_row_indices(enrollment.column("model"), model_names)
    is_alone = np.bincount(model_rows)[model_rows] == 1
    row_by_sound = dict(zip(enrollment.column("sound")[is_alone].tolist(), model_rows[is_alone].tolist()))
    return np.array([row_by_sound.get(sound, -1) for sound in tests.column("sound").tolist()], np.int32)


def _get_t_norm_statistics(system: System, tests: Data, models: Data, model_rows: Array) -> Arrays:
    """Return the T-norm columns of `tests`: from their equivalent `model_rows`, or computed if that is -1."""
    is_new = model_rows < 0
    if is_new.all():
        return system.norm.compute_t_norm_statistics(tests.read())
    equivalent_models = models.read(np.maximum(model_rows, 0))
    statistics = {"t_mean": equivalent_models["z_mean"], "t_deviation": equivalent_models["z_deviation"]}
    if is_new.any():
        new_tests = tests.read(np.flatnonzero(is_new))
        for name, column in system.norm.compute_t_norm_statistics(new_tests).items():
            statistics[name][is_new] = column
    return statistics


def _score_trial_block(
    system: System, model_archives: list[Archive], tests: Data, block: TrialBlock
) -> Arrays:
    models = _load_trial_models(model_archives)
    test_rows, first_trials, test_indices = np.unique(block.test_rows, return_index=True, return_inverse=True)
    model_rows, model_indices = np.unique(block.model_rows, return_inverse=True)
    block_tests = tests.select(test_rows)
    batch = block_tests.read()
    block_tests = block_tests.with_columns({name: batch[name] for name in system.scorer.reads})
    test_columns = cast(MutableMapping[str, Array], block_tests.read())
    # All batches of models share the tests' cohort statistics.
    statistics = _get_t_norm_statistics(
        system, block_tests, models, block.equivalent_model_rows[first_trials]
    )
    test_batch = ChainMap(statistics, test_columns)
    scores = np.empty(len(block.trial_indices), np.float32)
    for batch_trials in group_rows(model_indices // MODEL_BATCH_SIZE):
        first_model = model_indices[batch_trials].min()
        model_batch = models.read(model_rows[first_model : first_model + MODEL_BATCH_SIZE])
        matrix_indices = test_indices[batch_trials], model_indices[batch_trials] - first_model
        scores[batch_trials] = system.score_trials(model_batch, test_batch, matrix_indices)
    _check_finite_scores(system, scores)
    return {"trial": block.trial_indices, "scores": scores}


def _make_trial_blocks(
    system: System, model_archives: list[Archive], tests: Data, trials: Trials, enrollment: Data | None
) -> list[TrialBlock]:
    """Group the trials by the block that their test is in. With `enrollment`, find the equivalent models."""
    equivalent_rows = np.full(tests.count, -1, np.int32)
    if enrollment is not None:
        equivalent_rows = _find_equivalent_models(enrollment, tests, model_archives[0]["model"])
    test_blocks = make_method_blocks(system.scorer, tests)
    model_rows = find_row_indices(trials.models, model_archives[0]["model"])[trials.model_index]
    test_rows = find_row_indices(trials.tests, tests.column("utterance"))[trials.test_index]
    block_by_test_row = np.repeat(np.arange(len(test_blocks)), list(map(len, test_blocks)))
    return [
        TrialBlock(indices, model_rows[indices], test_rows[indices], equivalent_rows[test_rows[indices]])
        for indices in group_rows(block_by_test_row[test_rows])
    ]
