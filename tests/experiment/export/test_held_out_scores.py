"""The selection of held-out scores for a model's thresholds."""

import numpy as np
import pytest

from spkid.arrays import make_text_column
from spkid.experiment.export.held_out_scores import select_held_out_scores


@pytest.mark.parametrize(("trial_count", "expected_mean"), [(4000, 3), (200, 1.5)])
def test_select_held_out_scores_prefers_higher_scoring_sex(trial_count, expected_mean):
    is_female = np.arange(trial_count) % 2 == 0
    trials = {
        "scores": 3.0 * is_female[:, None],
        "sex": make_text_column("fm" * (trial_count // 2)),
        "target": np.zeros(trial_count, bool),
        "changed": np.zeros(trial_count, bool),
    }
    assert select_held_out_scores(trials, has_fusion=False).impostors.mean() == expected_mean
