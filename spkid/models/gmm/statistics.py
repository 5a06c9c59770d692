"""The steps that accumulate each utterance's Baum-Welch statistics under the UBM."""

from spkid.arrays import Arrays, Batch
from spkid.core.method import NoSettings, Step
from spkid.models.gmm.ubm import Ubm


class FirstOrderStatisticsStep(Step[NoSettings]):
    """Writes each utterance's zeroth-order `counts` [C] and first-order `sums` [C, D]."""

    name = "statistics"
    writes: tuple[str, ...] = ("counts", "sums")
    pooling = {"counts": "sum", "sums": "sum", "squares": "sum"}
    archive_name = "stats"
    float16_columns: tuple[str, ...] = ("sums",)
    uses = (Ubm,)

    def apply(self, batch: Batch) -> Arrays:
        second_order = "squares" in self.writes
        gmm = self.part(Ubm).gmm
        return gmm.accumulate_utterance_statistics(batch["frames"], second_order, self.config.device)


class SecondOrderStatisticsStep(FirstOrderStatisticsStep):
    """Also writes the second-order `squares`, in the shape of the UBM's variances."""

    name = "squared-statistics"
    writes = ("counts", "sums", "squares")
    float16_columns = ()  # A variance is a small difference of two moments, which float16 would lose.
