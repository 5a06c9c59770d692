"""The structure of metrics.json. docs/file-formats.md defines each key. All rates are in percent."""

from typing import Literal, NotRequired, TypedDict

ConfidenceInterval = list[float]
"""The lower and the upper bound of a 95% interval."""
PairSelection = Literal["all", "same-sex"]
"""Which non-target trials the main metrics use."""


class VerificationMetrics(TypedDict):
    """The metrics of a subset of the trials. They are None unless it has target and non-target trials."""

    eer: float | None
    min_dcf: float | None
    targets: int
    nontargets: int


class SubsetMetrics(VerificationMetrics):
    """The metrics of the tests that have one value in a column, such as `sex`."""

    tic: float | None


class SpeakerMetrics(TypedDict):
    """The trial and error counts of one speaker's models, and the top-1 accuracy of the speaker's tests."""

    targets: int
    false_rejects: int
    nontargets: int
    false_accepts: int
    tic: float | None


class ThresholdMetrics(TypedDict):
    """The errors at one decision threshold."""

    threshold: float
    false_accepts: int
    false_rejects: int
    false_accept_rate: float
    false_reject_rate: float


class OpenSetPoint(TypedDict):
    """The detection and identification rate, `identified`, at one false-alarm rate."""

    false_alarm_rate: float
    identified: float
    threshold: float


class OpenSetMetrics(TypedDict):
    """Open-set identification, measured with the tests of speakers who are not enrolled."""

    unknown_tests: int
    points: list[OpenSetPoint]


class WrongTextMetrics(TypedDict):
    """How well a text-dependent system rejects the target speaker who says another text."""

    eer: float
    trials: int
    accepted_at_threshold: float


class DcfMetrics(TypedDict):
    """The detection costs at one prior."""

    p_target: float
    min_dcf: float
    min_dcf_interval: ConfidenceInterval | None
    min_dcf_threshold: float | None
    actual_dcf: float
    bayes_threshold: float


class Metrics(TypedDict):
    """All the metrics of one set of scored trials.

    An experiment adds the last four keys. A stored file may lack the intervals of minDCF and Cllr.
    """

    tic: float | None
    eer: float
    min_dcf: float
    targets: int
    nontargets: int
    pairs: PairSelection
    models: int
    speakers: int
    tests: int
    tic_interval: ConfidenceInterval | None
    eer_interval: ConfidenceInterval | None
    min_dcf_interval: NotRequired[ConfidenceInterval | None]
    cllr_interval: NotRequired[ConfidenceInterval | None]
    eer_nearest: float
    top_n: list[float] | None
    eer_threshold: float
    min_dcf_threshold: float | None
    at_threshold: ThresholdMetrics
    calibrated: bool
    cllr: float
    min_cllr: float
    actual_dcf: float
    bayes_threshold: float
    p_target: float
    cost_miss: float
    cost_false_alarm: float
    all_pairs: VerificationMetrics
    open_set: OpenSetMetrics | None
    by: dict[str, dict[str, SubsetMetrics]]
    per_speaker: dict[str, SpeakerMetrics]
    dcf: NotRequired[list[DcfMetrics]]
    """Only with several priors."""
    wrong_text: NotRequired[WrongTextMetrics]
    warnings: NotRequired[list[str]]
    left_out: NotRequired[list[str]]
    lists: NotRequired[dict[str, Metrics]]
    """Only with several trial lists. The other keys are then those of the first."""
