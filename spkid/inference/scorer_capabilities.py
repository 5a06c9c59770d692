"""Optional members of a `Scorer` that inference and export use. A scorer opts in by defining them.

One more capability is `Scorer.is_calibrated`: log-likelihood ratios get their threshold from the
false-accept rate alone (`thresholds.base_threshold.compute_llr_threshold`).
"""

from typing import Protocol, runtime_checkable

from spkid.arrays import Array, Arrays, Batch


@runtime_checkable
class ClassifiesSpeech(Protocol):
    """A scorer that rejects noise and music, whose embeddings are often similar to each other."""

    def classify_speech(self, batch: Batch) -> Array:
        """Return whether each row of the scorer's input is speech, as booleans [rows]."""


@runtime_checkable
class ProvidesHeldOutScores(Protocol):
    """A calibrated scorer that ships its own held-out trials, so that export needs no cross-validation."""

    def load_held_out_scores(self) -> Batch:
        """Return the scores `impostors` and `targets`, each in descending order."""


@runtime_checkable
class InvertsEmbeddings(Protocol):
    """A scorer whose input differs from its embeddings, and can be recovered from them."""

    def invert_embeddings(self, embeddings: Array, speech_seconds: Array) -> Arrays:
        """Return the columns for which `get_embeddings` gives `embeddings` [rows, dimension]."""


@runtime_checkable
class HasFixedEmbeddingSpace(Protocol):
    """A scorer whose embeddings have a known dimension, and cosines with the same meaning on any corpus."""

    @property
    def embedding_dim(self) -> int:
        """The dimension of the output of `get_embeddings`."""
