"""Score normalization against a cohort of background speakers: Z-norm, T-norm, S-norm and AS-norm."""

from typing import Annotated, Any, Literal

import numpy as np

from spkid.arrays import (
    Array,
    Arrays,
    Batch,
    concatenate_batches,
    encode_labels,
    group_rows,
    make_batch_slices,
    make_text_column,
    select_rows,
)
from spkid.core.data import Data
from spkid.core.method import Backend, Method, MethodClasses, Scorer
from spkid.core.registry import get_method_class
from spkid.core.settings import GeneralSettings, Section, doc
from spkid.core.validation import compute_scores
from spkid.errors import SpkidError
from spkid.parallel import map_in_threads
from spkid.scoring.domain_adaptation import SOURCE_ROLE
from spkid.scoring.prefixes import add_prefix, select_by_prefix
from spkid.scoring.projection import EmbeddingProjection

COHORT_MODEL_PREFIX = "model."
COHORT_UTTERANCE_PREFIX = "test."
MIN_COHORT_SIZE = 3
COHORT_BATCH_SIZE = 128
SPEAKER_MEAN_BATCH_SIZE = 512
"""The scores of this many cohort speakers are transposed while they are in the CPU cache."""


class NormSettings(Section, frozen=True):
    """Score normalization by the mean and standard deviation of a cohort's scores."""

    method: Annotated[
        Literal["none", "z", "t", "s", "as"],
        doc(
            "Z-norm scores the model against cohort utterances, T-norm the test against cohort models, "
            "and S-norm is their mean. AS-norm scores both against every background speaker's mean embedding."
        ),
    ] = "none"
    top: Annotated[
        int | None, doc("Adaptive normalization: the top N cohort scores to use; null for all.", ge=2)
    ] = None
    speakers: Annotated[int, doc("Maximum cohort models, for T-norm.", ge=MIN_COHORT_SIZE)] = 300
    enrolment: Annotated[int, doc("Maximum enrollment utterances per cohort model.", ge=1)] = 4
    utterances: Annotated[
        int, doc("Maximum cohort utterances, for Z-norm, sampled evenly over speakers.", ge=MIN_COHORT_SIZE)
    ] = 600

    @property
    def uses_z_norm(self) -> bool:
        return self.method in ("z", "s", "as")

    @property
    def uses_t_norm(self) -> bool:
        return self.method in ("t", "s", "as")

    def find_unused_keys(self) -> dict[str, str]:
        return (
            self._mark_unused_if(self.method == "none", "norm.method is none", "top")
            | self._mark_unused_if(not self.uses_t_norm, "there is no T-norm", "speakers", "enrolment")
            | self._mark_unused_if(not self.uses_z_norm, "there is no Z-norm", "utterances")
            | self._mark_unused_if(
                self.method == "as",
                "AS-norm's cohort is the whole background",
                "speakers",
                "enrolment",
                "utterances",
            )
        )


def compute_cohort_statistics(cohort_scores: Array, top_n: int | None) -> tuple[Array, Array]:
    """Return the mean and standard deviation [rows] of the `top_n` highest of each row's `cohort_scores`.

    None selects all the scores. NaN is ignored.
    """
    negated_scores = np.negative(cohort_scores, order="C")  # NaN sorts last.
    if top_n is not None and top_n < negated_scores.shape[1]:
        negated_scores.partition(top_n, axis=1)
    top_scores = -negated_scores[:, :top_n].astype(np.float64)
    return np.nanmean(top_scores, axis=1), np.maximum(np.nanstd(top_scores, axis=1), 1e-9)


def make_cohort_holdout_mask(data: Data, seed: int) -> Array:
    """Return a mask of the rows that Z-norm will score, and a discriminative scorer must not train on.

    It covers about a fifth of the speakers. An SVM puts its training impostors on or beyond the margin, so
    their scores do not represent those of unseen impostors.
    """
    speakers, speaker_indices = encode_labels(data.column("speaker"))
    holdout_count = max(len(speakers) // 5, min(MIN_COHORT_SIZE, len(speakers) // 2))
    return np.random.default_rng(seed).permutation(len(speakers))[speaker_indices] < holdout_count


def compute_speaker_means(data: Data, columns: tuple[str, ...]) -> Arrays:
    """Return one row per speaker: its `speaker` and `model` labels, and its mean of each of `columns`."""

    def average_block(rows: Array) -> Arrays:
        batch = data.read(rows)
        speakers, speaker_indices = encode_labels(batch["speaker"])
        speaker_rows = group_rows(speaker_indices)
        means = {name: np.stack([batch[name][group].mean(0) for group in speaker_rows]) for name in columns}
        return means | {"speaker": speakers, "model": speakers}

    return concatenate_batches(list(map_in_threads(average_block, data.make_model_blocks(COHORT_BATCH_SIZE))))


class ScoreNormalizer(Method[NormSettings]):
    """The last method of every system: it stores the cohort, and normalizes the scorer's scores."""

    name = "norm"
    training_stage = "score"
    Settings = NormSettings

    @property
    def learns(self) -> str:
        return "" if self.settings.method == "none" else "cohort"

    @property
    def uses(self) -> MethodClasses:
        scorer_class = get_method_class(Scorer, self.config[GeneralSettings].scorer)
        if self.settings.method != "as":
            return (scorer_class,)
        if not scorer_class.is_symmetric:
            raise SpkidError(
                f"norm.method=as needs a scorer that compares two embeddings symmetrically, and "
                f"{scorer_class.name} does not. Set scorer to cosine or plda, or set another norm.method."
            )
        return (scorer_class, EmbeddingProjection) if issubclass(scorer_class, Backend) else (scorer_class,)

    @property
    def scorer(self) -> Scorer[Any]:
        """The scorer that the config names."""
        return self.part(get_method_class(Scorer, self.config[GeneralSettings].scorer))

    @property
    def reads(self) -> tuple[str, ...]:
        if EmbeddingProjection in self.dependencies:  # AS-norm averages the embeddings before projection.
            return tuple("raw" if name == "vectors" else name for name in self.scorer.reads)
        return self.scorer.reads

    @property
    def _holds_out_cohort(self) -> bool:
        return self.settings.uses_z_norm and self.scorer.is_discriminative

    @property
    def min_background_speakers(self) -> int:
        """The speakers needed for the cohort and, if it is held out, as many again for the scorer."""
        return MIN_COHORT_SIZE * (2 if self._holds_out_cohort else 1)

    def train(self, data: Data) -> Arrays:
        """Return the cohort: its models for T-norm and its utterances for Z-norm, each under a prefix."""
        if self.settings.method == "as":
            return self._build_speaker_mean_cohort(data)
        cohort: Arrays = {}
        if self.settings.uses_t_norm:
            cohort |= add_prefix(COHORT_MODEL_PREFIX, self._enroll_cohort_models(data))
        if self.settings.uses_z_norm:
            cohort |= add_prefix(COHORT_UTTERANCE_PREFIX, self._sample_cohort_utterances(data))
        return cohort

    def _build_speaker_mean_cohort(self, data: Data) -> Arrays:
        """Return each speaker's mean embedding both as a test and as a model of one utterance."""
        means = compute_speaker_means(data, self.reads)
        if EmbeddingProjection in self.dependencies:
            means["role"] = make_text_column([SOURCE_ROLE]).repeat(len(means["speaker"]))
            means |= self.part(EmbeddingProjection).apply(means)
        tests = {name: means[name] for name in (*self.scorer.reads, "speaker")}
        models = self.scorer.enrol_with_names(means)
        return add_prefix(COHORT_MODEL_PREFIX, models) | add_prefix(COHORT_UTTERANCE_PREFIX, tests)

    def _enroll_cohort_models(self, data: Data) -> Arrays:
        scorer = self.scorer
        if not scorer.can_enrol_new_speakers:
            raise SpkidError(
                f"{scorer.name} cannot model cohort speakers, which norm.method={self.settings.method} "
                "needs. Set norm.method to none or z."
            )
        speaker_rows = group_rows(data.column("speaker"))
        shuffled_speakers = np.random.default_rng(self.seed).permutation(len(speaker_rows))
        cohort_speakers = np.sort(shuffled_speakers[: self.settings.speakers])
        # A text-dependent model needs all its speaker's phrases.
        max_utterances = None if scorer.uses_text else self.settings.enrolment
        cohort = data.select(
            np.concatenate([speaker_rows[index][:max_utterances] for index in cohort_speakers])
        )
        blocks = cohort.make_model_blocks(scorer.batch_size // 4)
        models = map_in_threads(lambda rows: scorer.enrol_with_names(cohort.read(rows)), blocks)
        return concatenate_batches(list(models))

    def _sample_cohort_utterances(self, data: Data) -> Arrays:
        if self._holds_out_cohort:
            data = data.select(np.flatnonzero(make_cohort_holdout_mask(data, self.seed)))
        cohort = data.spread(self.settings.utterances, self.seed)

        def read_block(rows: Array) -> Arrays:
            utterances = cohort.read(rows)
            return {name: utterances[name] for name in (*self.reads, "speaker", "text")}

        blocks = cohort.blocks(COHORT_BATCH_SIZE, by_duration=False)
        return concatenate_batches(list(map_in_threads(read_block, blocks)))

    def compute_z_norm_statistics(self, models: Batch) -> Arrays:
        """Return the columns `z_mean` and `z_deviation` for `models`, or none if there is no Z-norm."""
        if not self.settings.uses_z_norm:
            return {}
        means, deviations = compute_cohort_statistics(self._score_cohort_tests(models), self.settings.top)
        return {"z_mean": means, "z_deviation": deviations}

    def _score_cohort_tests(self, models: Batch) -> Array:
        """Return the scores [models, cohort] of the cohort's test side; NaN for an excluded trial."""
        cohort_columns = select_by_prefix(COHORT_UTTERANCE_PREFIX, self.params)
        if self.settings.method == "as":
            # A test has no speaker label, so excluding a model's own speaker would break the symmetry.
            return self._score_speaker_means(models, cohort_columns)
        cohort = Data.from_columns(cohort_columns)
        batches = map(cohort.read, cohort.blocks(COHORT_BATCH_SIZE))
        cohort_scores = np.vstack([compute_scores(self.scorer, models, batch) for batch in batches]).T
        # An enrolled speaker can be in the background too. Those target trials must not count.
        cohort_scores[models["model"][:, None] == cohort.column("speaker")] = np.nan
        return cohort_scores

    def _score_speaker_means(self, models: Batch, means: Batch) -> Array:
        """Return the scores [models, cohort] of the cohort's `means` as tests, in row-major order."""
        batches = make_batch_slices(len(means["speaker"]), SPEAKER_MEAN_BATCH_SIZE)
        scores = (compute_scores(self.scorer, models, select_rows(means, rows)) for rows in batches)
        return np.hstack([np.ascontiguousarray(batch_scores.T) for batch_scores in scores])

    def compute_t_norm_statistics(self, tests: Batch) -> Arrays:
        """Return the columns `t_mean` and `t_deviation` for `tests`, or none if there is no T-norm."""
        if not self.settings.uses_t_norm:
            return {}
        cohort_scores = self.scorer.score(select_by_prefix(COHORT_MODEL_PREFIX, self.params), tests)
        means, deviations = compute_cohort_statistics(cohort_scores, self.settings.top)
        return {"t_mean": means, "t_deviation": deviations}

    def normalize_scores(
        self, scores: Array, models: Batch, tests: Batch, trial_indices: tuple[Array, Array] | None = None
    ) -> Array:
        """Return `scores` [tests, models] normalized, as float32, or only those at `trial_indices` [trials].

        Z-norm needs its columns in `models`. T-norm computes its columns unless `tests` has them.
        """
        test_index: Any = np.s_[:, None]
        model_index: Any = np.s_[:]
        if trial_indices is not None:
            test_index, model_index = trial_indices
            scores = scores[trial_indices]
        normalized_scores = []
        if self.settings.uses_z_norm:
            means = models["z_mean"][model_index]
            normalized_scores.append((scores - means) / models["z_deviation"][model_index])
        if self.settings.uses_t_norm:
            statistics = tests if "t_mean" in tests else self.compute_t_norm_statistics(tests)
            means = statistics["t_mean"][test_index]
            normalized_scores.append((scores - means) / statistics["t_deviation"][test_index])
        return (np.mean(normalized_scores, axis=0) if normalized_scores else scores).astype(np.float32)
