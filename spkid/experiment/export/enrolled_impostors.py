"""A model's threshold offset, from the impostor trials between an experiment's enrolled speakers.

The thresholds come from the background, whose channel may differ from that of the enrolled speakers.
"""

import numpy as np

from spkid.arrays import group_rows
from spkid.core.data import Data
from spkid.experiment.experiment import Experiment
from spkid.experiment.plan import Plan
from spkid.experiment.planning.planner import Planner
from spkid.experiment.planning.scoring import add_models, load_model_table
from spkid.inference.model import Model
from spkid.inference.system_steps import split_at_pooling
from spkid.inference.thresholds.store_offset import (
    MAX_SPEAKERS,
    compute_threshold_offset,
    score_speaker_pairs,
)


def _plan_enrollment_features(planner: Planner) -> Data:
    """Plan the enrollment's steps up to any pooling, and return their output without augmented copies."""
    recording_steps, _ = split_at_pooling(planner.system)
    data = planner.add_steps(recording_steps, "enrol").data
    return data.select(np.flatnonzero(data.column("copy") == 0)) if "copy" in data.sources else data


def compute_experiment_offset(model: Model, experiment: Experiment, plan: Plan) -> float:
    """Return the threshold offset of `store_offset` for the first enrolled speakers of `experiment`."""
    graph = experiment.graph
    planners = plan.system_set.planners
    model_nodes = [add_models(planner) for planner in planners]
    features = list(map(_plan_enrollment_features, planners))
    feature_archives = {archive for data in features for archive in data.get_archives(data.sources)}
    experiment.build(
        [*graph.get_producers(feature_archives), *(node for nodes in model_nodes for node in nodes)]
    )

    model_column = plan.system_set.roles["enrol"].data.column("model")
    speaker_count = min(len(group_rows(model_column)), MAX_SPEAKERS)
    model_tables = [load_model_table(list(map(graph.get_archive, nodes))) for nodes in model_nodes]
    pair_scores = [np.empty(0)]
    for index, name in enumerate(model_tables[0].column("model")[1:speaker_count], 1):
        rows = np.flatnonzero(model_column == name)
        earlier_models = [table.read(np.arange(index)) for table in model_tables]
        pair_scores.append(
            score_speaker_pairs(model, earlier_models, [data.select(rows) for data in features])
        )
    return compute_threshold_offset(np.concatenate(pair_scores))
