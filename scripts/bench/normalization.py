"""AS-norm of a trial list of Vox1-E's size, on simulated embeddings."""

from pathlib import Path

import numpy as np

from scripts.bench.timing import SPKID, Benchmark, measure_command
from spkid.formats.kaldi.ark import write_ark

TRIAL_COUNT = 580_000
UTTERANCE_COUNT = 150_000
SPEAKER_COUNT = 1250
COHORT_SIZE = 6000
UTTERANCES_PER_COHORT_SPEAKER = 2
EMBEDDING_DIM = 256
CONFIG = """
vector: external
external: {path: embeddings.scp}
scorer: cosine
norm: {method: as, top: 300}
data: {corpus: corpus, trials: trials}
"""


def _write_files(directory: Path) -> None:
    """Write the config, the trial list, and the embeddings, and a Kaldi data directory of only utt2spk."""
    rng = np.random.default_rng(0)
    cohort_speakers = SPEAKER_COUNT + np.arange(COHORT_SIZE).repeat(UTTERANCES_PER_COHORT_SPEAKER)
    speakers = np.concatenate([np.arange(UTTERANCE_COUNT) % SPEAKER_COUNT, cohort_speakers])
    speaker_means = rng.standard_normal((SPEAKER_COUNT + COHORT_SIZE, EMBEDDING_DIM), np.float32)
    embeddings = speaker_means[speakers] + 2 * rng.standard_normal((len(speakers), EMBEDDING_DIM), np.float32)
    names = [f"utt{index:06}" for index in range(len(speakers))]
    (corpus := directory / "corpus").mkdir()
    (corpus / "utt2spk").write_text("".join(map("{} spk{}\n".format, names, speakers)))
    write_ark(directory / "embeddings", zip(names, embeddings))

    # Even trials are targets. No offset repeats for a model, so no trial does.
    trial_indices = np.arange(TRIAL_COUNT)
    models = trial_indices * UTTERANCE_COUNT // TRIAL_COUNT
    is_nontarget = trial_indices % 2
    speaker_offsets = is_nontarget * rng.integers(1, SPEAKER_COUNT, TRIAL_COUNT)
    utterance_offsets = SPEAKER_COUNT * (1 + trial_indices % 100)
    tests = (models + utterance_offsets + speaker_offsets) % UTTERANCE_COUNT
    labels = np.where(is_nontarget, "nontarget", "target")
    (directory / "trials").write_text("".join(map("utt{:06} utt{:06} {}\n".format, models, tests, labels)))
    (directory / "config.yaml").write_text(CONFIG)


def benchmark_as_norm(bench: Benchmark) -> None:
    """AS-norm of 580,000 trials over 150,000 utterances, with a cohort of 6,000"""
    _write_files(directory := bench.make_empty_directory("out"))
    # Every run reads the corpus and the trial list, and all but the last also read all the embeddings.
    runs = {
        "reading and enrolling": ("--exp", "staged", "--until", "train-svm"),
        "scoring with AS-norm": ("--exp", "staged", "--until", "score"),
        "the whole run": ("--exp", "whole"),
        "with nothing to do": ("--exp", "whole"),
    }
    for name, options in runs.items():
        cost = measure_command(SPKID, "run", "config.yaml", *options, cwd=directory)
        print(f"  {name:24}{cost} {cost.cpu_seconds:7.2f} s of CPU time", flush=True)
    bench.make_empty_directory("out")
