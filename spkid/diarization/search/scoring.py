"""The form in which an indexed speaker is saved and scored: the test side of a trial."""

from spkid.arrays import Arrays, Batch, select_rows
from spkid.core.validation import compute_scores
from spkid.errors import SpkidError
from spkid.inference.enrollment import SpeakerModels
from spkid.inference.model import Model
from spkid.inference.recording import Recording
from spkid.inference.saved_embeddings import scores_one_embedding
from spkid.inference.system_steps import check_is_speech
from spkid.inference.trial_quality import compute_quality
from spkid.inference.trial_scoring import TrialScores, compute_test_outputs
from spkid.scoring.calibration import apply_calibration


def check_search_supported(model: Model) -> None:
    """Raise `SpkidError` unless `model` scores a test from one embedding."""
    if not scores_one_embedding(model):
        raise SpkidError(
            f"An index has one embedding for each speaker, and {model.path.name} needs more to score them. "
            "Use a model such as `pretrained` or gmm-svm's."
        )


def extract_scorer_input(model: Model, speech: Recording) -> Arrays:
    """Return a table of one row: the embedding of `speech`, and what else its scores depend on."""
    (system,) = model.systems
    (outputs,) = compute_test_outputs(model, speech)
    check_is_speech(system, outputs, speech.name)
    return {name: outputs[name] for name in (*system.scorer.reads, "quality") if name in outputs}


def score_indexed_speakers(model: Model, speaker_models: SpeakerModels, tests: Batch) -> list[TrialScores]:
    """Return each speaker's scores for the rows of `tests`, which `extract_scorer_input` gave."""
    (system,) = model.systems
    (speaker_table,) = speaker_models
    raw_scores = compute_scores(system.scorer, speaker_table, tests)
    scores = system.norm.normalize_scores(raw_scores, speaker_table, tests).T
    if model.contents.metadata.has_fusion:
        # `check_search_supported` excludes any measure that depends on the speaker.
        quality = compute_quality(model, [select_rows(speaker_table, slice(1))], [tests])
        scores = apply_calibration(scores[..., None], quality, model.contents.fusion)
    return [
        TrialScores(row, llrs if model.has_llr_scorer else None) for row, llrs in zip(scores, raw_scores.T)
    ]
