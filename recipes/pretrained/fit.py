"""Fit the model `pretrained` to the embeddings from embed_speech.py and embed_non_speech.py.

usage: fit.py MODEL.h5 SOUNDS.npz CORPUS.npz...
The calibration's trials are scored by a projection that was fitted without their corpus, so it needs two.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from spkid.arrays import concatenate_batches, group_rows, normalize_length, select_rows
from spkid.config.load import load_config
from spkid.inference.model import Model
from spkid.inference.model_file import write_model
from spkid.inference.thresholds.base_threshold import compute_llr_threshold
from spkid.scoring import pretrained
from spkid.systems.system import System

MAX_SEGMENTS_PER_SPEAKER = 15
CHANNEL_DIRECTIONS = 12
ENROLLMENT_SIZES = (1, 2, 4, 6)
MODELS_PER_SESSION = 2
TRIALS_PER_CORPUS = 24_000
IMPOSTORS_PER_TARGET = 3
KEPT_SCORES = 16_000
METADATA = {"key": "campplus", "far": 0.01, "least_speech": 0.15, "most_steadiness": 0.7}
"""The key names only the network, so that stores outlive this back end."""
UNUSED_METADATA = {"usual": [0] * 5, "rise": 0.0, "calibrated": False, "quality": False}


def fit_projection(corpora):
    """Return the mean, the within-speaker covariance, its whitener and its main directions."""
    speaker_means = []
    scatter = 0
    total_weight = 0
    for segments in corpora:
        embeddings = normalize_length(segments["raw"])
        speaker_rows = [
            rows for rows in group_rows(segments["speaker"] + segments["speed"] / 10) if len(rows) > 1
        ]
        speaker_means += [embeddings[rows].mean(0) for rows in speaker_rows]
        for rows in speaker_rows:
            weight = min(len(rows), MAX_SEGMENTS_PER_SPEAKER)
            scatter += weight * np.cov(embeddings[rows].T)
            total_weight += weight
    within = (scatter / total_weight).astype(np.float32)
    mean = np.mean(speaker_means, 0)
    return {
        "mean": mean,
        "channel_mean": mean,
        "channels": np.linalg.eigh(within)[1][:, -CHANNEL_DIRECTIONS:],
        "within": within,
        "whitener": pretrained.compute_regularized_whitener(within),
    }


def select_corpus_trials(segments, rng):
    """Return the models, the tests, and the masks [tests, models] of the target and of the valid trials.

    Those are the same-sex trials of clean enrollments from one session against other recordings.
    If any speaker of the corpus has two sessions, only those take part, in cross-session target trials.
    """
    is_used = segments["speed"] == 1
    if segments["session"].any():
        is_used &= np.isin(segments["speaker"], segments["speaker"][segments["session"] > 0])
    candidates = np.flatnonzero(is_used & (segments["channel"] < 0))
    session_rows = group_rows((1000 * segments["speaker"] + segments["session"])[candidates])
    members = [
        rng.permutation(candidates[rows])[: rng.choice(ENROLLMENT_SIZES)]
        for rows in session_rows * MODELS_PER_SESSION
    ]
    models = {
        "centroid": np.stack(
            [pretrained.compute_centroid(segments["raw"][rows], segments["heard"][rows]) for rows in members]
        ),
        "heard": np.array([segments["heard"][rows].sum() for rows in members]),
    }
    tests = select_rows(segments, is_used)

    def match_column(name):
        return np.column_stack([np.isin(tests[name], segments[name][rows]) for rows in members])

    is_target = match_column("speaker")
    is_valid = match_column("sex") & ~match_column("recording")
    if segments["session"].any():
        is_valid &= ~(is_target & match_column("session"))
    return models, tests, is_target, is_valid


def score_corpus(segments, params, rng):
    """Return the columns of the valid trials of `select_corpus_trials`."""
    models, tests, is_target, is_valid = select_corpus_trials(segments, rng)
    cosines, quality = pretrained.compute_trial_features(models, tests, params)
    is_clean = np.broadcast_to(tests["channel"][:, None] < 0, cosines.shape)
    trials = {"cosine": cosines, "quality": quality, "target": is_target, "is_clean": is_clean}
    return {name: column[is_valid] for name, column in trials.items()}


def sample_trials(trials, rng):
    """Return `TRIALS_PER_CORPUS` of `trials`, half of them with a clean test."""
    cells = 2 * trials["is_clean"] + trials["target"]
    weights = np.where(trials["target"], 1, IMPOSTORS_PER_TARGET) / np.bincount(cells)[cells]
    return select_rows(trials, rng.choice(len(cells), TRIALS_PER_CORPUS, p=weights / weights.sum()))


def fit_calibration(corpus_trials):
    trials = concatenate_batches(corpus_trials)
    return pretrained.train_llr_calibration(trials["cosine"], trials["quality"], trials["target"])


def fit_speech_classifier(corpora, sounds):
    """Return the weights of a linear speech classifier, followed by its bias."""
    speech = np.concatenate([segments["raw"] for segments in corpora])
    embeddings = normalize_length(np.concatenate([speech, sounds["raw"]]))
    is_speech = np.concatenate([np.ones(len(speech), bool), sounds["is_speech"]])
    fitted = LogisticRegression(alpha=1 / 0.3, class_weight="balanced").fit(embeddings, is_speech)
    return np.append(fitted.coef_, fitted.intercept_).astype(np.float32)


def omit_index(items, index):
    return items[:index] + items[index + 1 :]


def score_left_out_corpora(corpora, names):
    """Return each corpus's sampled trials, and the clean ones' ratios by a calibration that left it out."""
    rng = np.random.default_rng(0)
    corpus_trials = [
        sample_trials(score_corpus(segments, fit_projection(omit_index(corpora, index)), rng), rng)
        for index, segments in enumerate(corpora)
    ]
    threshold = compute_llr_threshold(METADATA["far"], 1).score
    held_out = []
    for index, name in enumerate(names):
        trials = select_rows(corpus_trials[index], corpus_trials[index]["is_clean"])
        calibration = fit_calibration(omit_index(corpus_trials, index))
        llrs = pretrained.compute_llrs(trials["cosine"], trials["quality"], calibration)
        held_out.append({"llr": llrs, "target": trials["target"]})
        false_accepts = np.mean(llrs[~trials["target"]] >= threshold)
        false_rejects = np.mean(llrs[trials["target"]] < threshold)
        print(f"{name}, left out: {false_accepts:.1%} false accepts, {false_rejects:.1%} false rejects")
    pooled = concatenate_batches(held_out)
    return corpus_trials, select_rows(pooled, rng.permutation(len(pooled["llr"]))[:KEPT_SCORES])


def main(output_path, sounds_path, *corpus_paths):
    corpora = [dict(np.load(path)) for path in corpus_paths]
    corpus_trials, held_out = score_left_out_corpora(corpora, [Path(path).stem for path in corpus_paths])
    params = fit_projection(corpora) | fit_calibration(corpus_trials)
    params["speech"] = fit_speech_classifier(corpora, np.load(sounds_path))
    # Users keep the embeddings that `spkid embed` wrote, so their space never changes.
    shipped_params = Model("pretrained").systems[0].scorer.export_params()
    params |= {name: shipped_params[name] for name in ("embedding_mean", "embedding_whitener")}
    held_out_scores = {
        "impostors": -np.sort(-held_out["llr"][~held_out["target"]]),
        "targets": -np.sort(-held_out["llr"][held_out["target"]]),
    }
    config = load_config("pretrained", ["pretrained.adapt=false"])
    system = System(
        config, lambda method, _: params if isinstance(method, pretrained.PretrainedBackend) else {}
    )
    write_model(Path(output_path), [system], METADATA | UNUSED_METADATA, {"held_out": held_out_scores})


if __name__ == "__main__":
    main(*sys.argv[1:])
