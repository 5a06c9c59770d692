"""Phone accuracies and their bootstrap intervals."""

import numpy as np

from spkid.arrays import make_text_column
from spkid.experiment.phone_adaptation.accuracy import compute_phone_accuracies

# Each condition's method, its supervision, and the errors that it saves for every speaker.
CONDITIONS = [
    ("none", False, 0),
    ("mllr-map", True, 1),
    ("pca", True, 2),
    ("mles-2", True, 5),
    ("mllr-map", False, 1),
    ("pca", False, 1),
    ("mles-2", False, 3),
]
SPEAKERS = "abcdef"


def test_compute_phone_accuracies_pairs_leads_over_speakers():
    methods, supervised, saved_errors = zip(*CONDITIONS)
    unadapted_errors = np.arange(10, 70, 10)
    row_count = len(SPEAKERS) * len(CONDITIONS)
    errors = {
        "speaker": make_text_column(SPEAKERS).repeat(len(CONDITIONS)),
        "method": make_text_column(methods * len(SPEAKERS)),
        "supervised": np.array(supervised * len(SPEAKERS)),
        "errors": (unadapted_errors[:, None] - np.array(saved_errors)).ravel(),
        "phones": np.full(row_count, 100),
        **dict.fromkeys(["voices", "seconds", "used"], np.zeros(row_count)),
    }

    metrics = compute_phone_accuracies(errors, seed=0)

    unadapted = metrics["conditions"][0]
    assert unadapted["value"] == 65
    assert unadapted["interval"][0] < 55
    # The speakers differ widely, but each has the same leads, so paired intervals have zero width.
    expected_intervals = [[lead, lead] for lead in (5, 4, 3, 3, 2, 2)]
    np.testing.assert_allclose([lead["interval"] for lead in metrics["leads"]], expected_intervals)
