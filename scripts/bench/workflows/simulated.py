"""The cases that need no audio, on simulated embeddings, scores and turns."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import spkid
from scripts.bench.timing import Benchmark
from scripts.bench.workflows.case import Case, Peer
from spkid.arrays import Array, normalize_length
from spkid.formats.kaldi.ark import write_ark

UTTERANCES_PER_SPEAKER = 10
EMBEDDING_DIM = 192
AS_NORM_TOP = 20
SYSTEM_EXTENSIONS = (".a", ".b", ".c")
TURNS_PER_RECORDING = 200
EXTERNAL_CONFIG = """
vector: external
external: {path: embeddings.scp}
data: {corpus: corpus, trials: [dev, eval]}
evaluate: {p_target: [0.01, 0.05]}
"""


def generate_simulated_cases(bench: Benchmark, directory: Path, is_large: bool) -> Iterator[Case]:
    """Write the inputs to `directory`, and yield the cases that read them."""
    rng = np.random.default_rng(0)
    yield from _generate_score_cases(directory, rng, 200_000 if is_large else 2000)
    yield from _generate_embedding_cases(directory, rng, 20_000 if is_large else 500)
    yield _make_rttm_case(directory, rng, 10 if is_large else 1)


def _write_trials(path: Path, rng: np.random.Generator, utterance_count: int, trial_count: int) -> Array:
    """Write random pairs of utterances, of which about a fifth are targets, as VoxCeleb's lists have them.

    Return the rows (model, test, is_target).
    """
    models, tests = rng.integers(utterance_count, size=(2, trial_count))
    same_speaker_tests = models - models % UTTERANCES_PER_SPEAKER + tests % UTTERANCES_PER_SPEAKER
    tests = np.where(rng.random(trial_count) < 0.2, same_speaker_tests, tests)
    pair_keys = np.unique((models * utterance_count + tests)[models != tests])
    models, tests = np.divmod(pair_keys, utterance_count)
    is_target = models // UTTERANCES_PER_SPEAKER == tests // UTTERANCES_PER_SPEAKER
    rows = np.column_stack([models, tests, is_target])
    _write_trial_values(path, rows, np.where(is_target, "target", "nontarget"))
    return rows


def _write_trial_values(path: Path, rows: Array, values: Array) -> None:
    lines = map("utt{:07} utt{:07} {}\n".format, rows[:, 0].tolist(), rows[:, 1].tolist(), values.tolist())
    path.write_text("".join(lines))


def _generate_score_cases(directory: Path, rng: np.random.Generator, trial_count: int) -> Iterator[Case]:
    for name in "first", "second":
        rows = _write_trials(directory / name, rng, trial_count // 4, trial_count)
        for extension in SYSTEM_EXTENSIONS:
            rows = rng.permutation(rows)
            scores = rng.standard_normal(len(rows)) + 3 * rows[:, 2]
            _write_trial_values(directory / f"{name}{extension}", rows, scores.round(5))
    input_size = f"{trial_count:,} trials"
    first_paths = [f"first{extension}" for extension in SYSTEM_EXTENSIONS]
    second_paths = [f"second{extension}" for extension in SYSTEM_EXTENSIONS]
    libraries = "pandas, scikit-learn"
    yield Case(
        "`evaluate --scores`, three priors",
        input_size,
        ["evaluate", "--scores=first.a", "--trials=first", "--set=evaluate.p_target=[0.01,0.05,0.001]"],
        Peer.from_script(libraries, "evaluate_scores", "first", "first.a"),
    )
    yield Case(
        "`compare`, three score files",
        input_size,
        ["compare", *first_paths, "--trials=first"],
        Peer.from_script(libraries, "evaluate_scores", "first", *first_paths),
    )
    development_options = [f"--dev-scores={path}" for path in first_paths]
    yield Case(
        "`fuse-scores`, three systems",
        input_size,
        ["fuse-scores", *second_paths, *development_options, "--dev-trials=first", "--out=llrs"],
        Peer.from_script(libraries, "fuse_scores", "first", "second", *SYSTEM_EXTENSIONS),
    )


def _generate_embedding_cases(directory: Path, rng: np.random.Generator, count: int) -> Iterator[Case]:
    """The trials have `count` utterances, and the background has as many again."""
    speakers = np.arange(2 * count) // UTTERANCES_PER_SPEAKER
    speaker_means = rng.standard_normal((speakers[-1] + 1, EMBEDDING_DIM), np.float32)
    noise = rng.standard_normal((len(speakers), EMBEDDING_DIM), np.float32)
    embeddings = normalize_length(speaker_means[speakers] + noise)
    names = [f"utt{index:07}" for index in range(len(speakers))]
    write_ark(directory / "embeddings", zip(names, embeddings))
    (directory / "corpus").mkdir()
    (directory / "corpus/utt2spk").write_text("".join(map("{} spk{}\n".format, names, speakers)))
    (directory / "config.yaml").write_text(EXTERNAL_CONFIG)
    for name in "dev", "eval":
        _write_trials(directory / name, rng, count, 3 * count)

    input_size = f"{2 * count:,} embeddings"
    cohort_size = count // UTTERANCES_PER_SPEAKER
    peer = Peer.from_script(
        "AS-norm in NumPy", "score_with_as_norm", "embeddings.scp", cohort_size, AS_NORM_TOP, "dev", "eval"
    )
    as_norm = ["norm.method=as", f"norm.top={AS_NORM_TOP}"]
    settings_by_name = {
        "AS-norm and QMF": ["scorer=cosine", *as_norm, "calibration.measures=[norm,cohort]"],
        "PLDA": ["scorer=plda"],
    }
    for index, (name, settings) in enumerate(settings_by_name.items()):
        arguments = ["run", "config.yaml", f"--exp=exp{index}", *(f"--set={value}" for value in settings)]
        yield Case(f"`run`, two lists, {name}", input_size, arguments, peer)
    yield Case(
        "`export-kaldi`",
        input_size,
        ["export-kaldi", "kaldi", "--exp=exp0"],
        Peer.from_script("kaldiio, on the embeddings alone", "copy_embeddings", "embeddings.scp"),
    )
    spkid.write_vectors(directory / "embeddings.npz", zip(names[:count], embeddings))
    yield Case(
        "`group`",
        f"{count:,} embeddings",
        ["group", "pretrained", "embeddings.npz", "--out=groups.csv"],
        Peer.from_script("scikit-learn's nearest neighbors", "find_nearest_neighbors", "embeddings.npz"),
    )


def _make_rttm_case(directory: Path, rng: np.random.Generator, recording_count: int) -> Case:
    for path in "reference.rttm", "hypothesis.rttm":
        turns_by_recording = {}
        for index in range(recording_count):
            starts = 3 * np.arange(TURNS_PER_RECORDING) + rng.random(TURNS_PER_RECORDING)
            turns_by_recording[f"talk{index}"] = [
                spkid.Turn(start, start + rng.uniform(1, 4), f"speaker{rng.integers(8)}") for start in starts
            ]
        spkid.write_rttm(directory / path, turns_by_recording)
    return Case(
        "`evaluate --rttm`",
        f"{recording_count * TURNS_PER_RECORDING:,} turns",
        ["evaluate", "--rttm=hypothesis.rttm", "--reference=reference.rttm"],
        Peer.from_script(
            "pyannote.metrics", "compute_diarization_error", "reference.rttm", "hypothesis.rttm"
        ),
    )
