"""A speaker recognition system: the chain of methods, from audio to score, that a config selects."""

from spkid.arrays import Array, Batch
from spkid.core.settings import Config
from spkid.core.validation import compute_scores
from spkid.errors import SpkidError
from spkid.features.augmentation import Augment
from spkid.models.sequence.phrases import check_trials_scored
from spkid.scoring.normalization import ScoreNormalizer
from spkid.systems.chain import Chain, ParamsProvider, get_empty_params


class System(Chain):
    """The chain that ends in score normalization. `steps` lead to `scorer`, and `norm` follows it."""

    def __init__(self, config: Config, get_params: ParamsProvider = get_empty_params) -> None:
        super().__init__(config, ScoreNormalizer, get_params)
        self.norm = self.get_method(ScoreNormalizer)
        self.scorer = self.norm.scorer
        if "waveform" in self.scorer.reads:
            raise SpkidError(
                f"{self.scorer.name} reads the waveform, which no speaker store or cohort keeps. "
                "Write a Step that reads it, and score that step's column."
            )
        self.steps = self.get_input_steps(self.scorer)
        self.is_calibrated = self.scorer.is_calibrated and self.norm.settings.method == "none"
        """Whether `score` returns log-likelihood ratios."""
        self.reads_audio = Augment in self
        """If false, it starts from external features or embeddings."""

    def score(self, models: Batch, tests: Batch, trial_indices: tuple[Array, Array] | None = None) -> Array:
        """Return normalized scores [tests, models].

        `trial_indices` are the test and model indices of the trials that need a score; by default all do.
        """
        scores = self.norm.normalize_scores(compute_scores(self.scorer, models, tests), models, tests)
        if self.scorer.uses_text:
            check_trials_scored(scores, models, tests, trial_indices)
        return scores

    def score_trials(self, models: Batch, tests: Batch, trial_indices: tuple[Array, Array]) -> Array:
        """Return `score` at `trial_indices` [trials], without normalizing the other pairs."""
        if self.scorer.uses_text:  # Its check takes the whole matrix.
            return self.score(models, tests, trial_indices)[trial_indices]
        scores = compute_scores(self.scorer, models, tests)
        return self.norm.normalize_scores(scores, models, tests, trial_indices)
