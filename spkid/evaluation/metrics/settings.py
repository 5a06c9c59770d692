"""The `evaluate:` section of the config."""

from typing import Annotated

from spkid.core.settings import Section, doc


class EvaluateSettings(Section, frozen=True):
    """Which metrics are computed. No key here changes a score."""

    p_target: Annotated[
        float | tuple[float, ...],
        doc("Prior probability of a target trial in the detection cost (DCF), or several.", gt=0, lt=1),
    ] = 0.01
    cost_miss: Annotated[float, doc("Cost of a false reject in the DCF (C_miss).", gt=0)] = 1.0
    cost_false_alarm: Annotated[float, doc("Cost of a false accept in the DCF (C_fa).", gt=0)] = 1.0
    threshold: Annotated[
        float | None,
        doc("Decision threshold at which false accepts and rejects are counted; null is the EER threshold."),
    ] = None
    top_n: Annotated[int, doc("Highest rank N for which top-N identification accuracy is given.", ge=1)] = 5
    bootstrap: Annotated[
        int,
        doc("Bootstrap resamples of the speakers for confidence intervals; 0 gives none.", ge=0, le=100_000),
    ] = 1000
    by: Annotated[
        tuple[str, ...], doc("Corpus columns to break the metrics down by, besides sex and duration.")
    ] = ()

    @property
    def p_targets(self) -> list[float]:
        """The distinct values of `p_target`. The first is that of the main metrics."""
        return list(dict.fromkeys(self.p_target)) if isinstance(self.p_target, tuple) else [self.p_target]

    @property
    def cost_ratio(self) -> float:
        """`compute_cost_ratio` of the first prior."""
        return self.compute_cost_ratio(self.p_targets[0])

    def compute_cost_ratio(self, p_target: float) -> float:
        """Return the weight of the false-accept rate in the DCF, relative to the false-reject rate's."""
        return self.cost_false_alarm * (1 - p_target) / (self.cost_miss * p_target)
