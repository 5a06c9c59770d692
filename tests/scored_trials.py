"""Simulated experiments, for the tests of metrics and reports."""

import numpy as np

from spkid.arrays import make_text_column
from spkid.evaluation.metrics.evaluation import compute_metrics
from spkid.evaluation.metrics.settings import EvaluateSettings
from spkid.evaluation.report.result import ExperimentResult
from spkid.formats.trials.pairs import Trials


def simulate_result(speakers=8, takes=6, unknown_speakers=2, distance=2.0, seed=0, name="system", **settings):
    """Every model against every test. `speakers` is a count or the names; sexes alternate."""
    names = [f"s{n:04}" for n in range(speakers)] if isinstance(speakers, int) else speakers
    all_speakers = make_text_column([*names, *(f"stranger{n}" for n in range(unknown_speakers))])
    sexes = make_text_column("fm"[n % 2] for n in range(len(all_speakers)))
    speaker = np.repeat(np.arange(len(all_speakers)), takes)
    tests = make_text_column(f"{all_speakers[speaker_index]}-{n}" for n, speaker_index in enumerate(speaker))
    model, test = np.divmod(np.arange(len(names) * len(tests), dtype=np.int32), len(tests))
    trials = Trials(make_text_column(names), tests, model, test, model == speaker[test])
    rng = np.random.default_rng(seed)
    ease = rng.normal(distance, 0.7, len(names))
    scores = (rng.normal(size=len(trials)) + ease[model] * trials.target).astype(np.float32)
    model_info = {"speaker": trials.models, "sex": sexes[: len(names)]}
    test_info = {
        "speaker": all_speakers[speaker],
        "sex": sexes[speaker],
        "role": make_text_column(
            "test" if speaker_index < len(names) else "unknown" for speaker_index in speaker
        ),
        "seconds": rng.uniform(1, 9, len(tests)),
        "path": make_text_column(f"audio/{test}.wav" for test in tests),
        "extra.Room": make_text_column(("hall", "booth")[n % 2] for n in range(len(tests))),
    }
    info = {"model_info": model_info, "test_info": test_info}
    return ExperimentResult(
        name, compute_metrics(trials, scores, EvaluateSettings(**settings), **info), trials, scores, **info
    )


def make_unlabelled_trials(result, rows=slice(None)):
    """Some of the trials, with nothing known beyond them, as from a score file."""
    source = result.trials
    trials = Trials(
        source.models, source.tests, source.model_index[rows], source.test_index[rows], source.target[rows]
    )
    scores = result.scores[rows]
    return ExperimentResult(result.name, compute_metrics(trials, scores, EvaluateSettings()), trials, scores)
