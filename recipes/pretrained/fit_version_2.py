"""Print the constants of `spkid.formats.migrations` that convert what spkid 0.3.0's back end stored.

usage: fit_version_2.py OLD_MODEL.h5 CORPUS.npz...
OLD_MODEL.h5 is the file `pretrained.h5` of that release. Both back ends score fit.py's clean impostor trials.
"""

import sys

import numpy as np
from fit import METADATA, select_corpus_trials

from spkid import Model
from spkid.arrays import normalize_length
from spkid.formats.archive import Archive
from spkid.inference.thresholds.base_threshold import compute_llr_threshold
from spkid.scoring import pretrained

COHORT_TOP = 100
"""As in that release."""
TRIALS_PER_CORPUS = 1000


def normalize_cosines(models, tests, cosines, quality, params):
    """Return the scores that the release's `tune` stored: standard deviations above its impostor mean."""
    cohort_means = []
    for side in (tests["raw"], models["centroid"]):
        projected = normalize_length((normalize_length(side) - params["mean"]) @ params["whitener"])
        cohort_scores = projected @ params["cohort"].astype(np.float32).T
        cohort_means.append(np.partition(cohort_scores, -COHORT_TOP)[:, -COHORT_TOP:].mean(1))
    terms = np.dstack([np.ones_like(cosines), np.add.outer(*cohort_means) / 2, quality])
    deviations = np.maximum(terms @ params["stranger_spread"], params["least_spread"])
    return (cosines - terms @ params["stranger_mean"]) / deviations


def score_impostors(segments, old_params):
    """Return the old ratios, the old normalized scores and the shipped ratios [3, trials]."""
    models, tests, is_target, is_valid = select_corpus_trials(segments, np.random.default_rng(0))
    cosines, quality = pretrained.compute_trial_features(models, tests, old_params)
    scores = [
        pretrained.compute_llrs(cosines, quality, old_params),
        normalize_cosines(models, tests, cosines, quality, old_params),
        Model("pretrained").systems[0].scorer.score(models, tests),
    ]
    return np.array(scores)[:, is_valid & ~is_target & (tests["channel"][:, None] < 0)]


def main(old_model_path, *corpus_paths):
    old_params = Archive(old_model_path, "systems/0/pretrained")
    corpus_scores = [score_impostors(dict(np.load(path)), old_params) for path in corpus_paths]
    rate = METADATA["far"]
    threshold = compute_llr_threshold(rate, 1).score
    # With the offset, the old back end accepts no more on its worst corpus than the shipped one does.
    max_rate = max(rate, *(np.mean(llrs >= threshold) for _, _, llrs in corpus_scores))
    old_threshold = max(np.quantile(old_llrs, 1 - max_rate) for old_llrs, _, _ in corpus_scores)
    print(f"VERSION_2_PRETRAINED_OFFSET = {old_threshold - threshold:.1f}")
    # Linear equating: the line gives the old normalized scores the shipped ratios' mean and deviation.
    _, normalized_scores, llrs = np.hstack(
        [scores[:, :: scores.shape[1] // TRIALS_PER_CORPUS] for scores in corpus_scores]
    )
    slope = llrs.std() / normalized_scores.std()
    intercept = llrs.mean() - slope * normalized_scores.mean()
    print(f"VERSION_2_TUNING_LINE = {slope:.1f}, {intercept:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
