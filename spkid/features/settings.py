"""The settings of the front end."""

from typing import Annotated, Literal

from spkid.core.settings import Section, doc

WIDEBAND_SAMPLE_RATE = 16000
CEPSTRAL_KEYS = ("filters", "low", "high", "knee", "cepstra", "lifter")
WAVEFORM_KEYS = ("rate", "window", "preemphasis", "remove_dc", "floor")


class FeatureSettings(Section, frozen=True):
    """Feature extraction: cepstra, deltas, voice activity detection (VAD) and normalization (CMVN)."""

    kind: Annotated[
        Literal["mfcc", "lfcc", "plp", "kaldi"],
        doc("Mel-frequency, linear-frequency or PLP cepstra, or the features in a Kaldi feats.scp."),
    ] = "mfcc"
    rate: Annotated[
        int | None,
        doc(
            "Sample rate in Hz. null: 16000, or less for narrowband training or enrollment audio.",
            ge=4000,
            le=96000,
        ),
    ] = None
    window: Annotated[float, doc("Frame length in seconds.", ge=0.005, le=0.2)] = 0.025
    hop: Annotated[float, doc("Frame shift in seconds.", ge=0.002, le=0.2)] = 0.01
    preemphasis: Annotated[float, doc("Pre-emphasis coefficient.", ge=0, le=1)] = 0.97
    remove_dc: Annotated[bool, doc("Remove the DC offset of each frame.")] = True
    filters: Annotated[int, doc("Number of triangular filters (mel bins).", ge=2, le=256)] = 40
    low: Annotated[float, doc("Low cutoff frequency of the filter bank in Hz.", ge=0)] = 20.0
    high: Annotated[
        float, doc("High cutoff frequency of the filter bank in Hz, capped at the Nyquist frequency.", gt=0)
    ] = 7600.0
    knee: Annotated[
        float | None,
        doc(
            "For lfcc: the break frequency in Hz above which the filters widen; the mel scale's is 700.", gt=0
        ),
    ] = None
    floor: Annotated[
        float | None, doc("Energy floor of each filter, in dB below the energy of its frame.", gt=0)
    ] = 70.0
    cepstra: Annotated[int, doc("Number of cepstra, including the energy in place of C0.", ge=2, le=256)] = 30
    lifter: Annotated[int, doc("Cepstral liftering coefficient; 0 for none.", ge=0)] = 22
    energy: Annotated[
        Literal["relative", "absolute", "none"],
        doc("The first coefficient: log energy minus its utterance mean, raw log energy, or omitted."),
    ] = "relative"
    prosody: Annotated[
        Literal["none", "appended", "alone"],
        doc("Pitch, voicing and duration contours: appended to the cepstra, or with only the energy."),
    ] = "none"
    deltas: Annotated[int, doc("Delta order: 0 for none, 1 for Δ, 2 for Δ and ΔΔ.", ge=0, le=2)] = 1
    delta_width: Annotated[int, doc("Delta window: the frames on each side.", ge=1, le=10)] = 2
    vad: Annotated[
        float | None,
        doc("Energy VAD: keep the frames within this many dB of the speech level; null keeps all.", gt=0),
    ] = 30.0
    vad_margin: Annotated[float, doc("Energy VAD: the minimum level above the noise floor in dB.", ge=0)] = (
        3.0
    )
    normalise: Annotated[
        Literal["none", "mean", "variance"],
        doc("Normalize the mean (CMN), or the mean and the variance (CMVN)."),
    ] = "mean"
    keep_mean: Annotated[
        float,
        doc(
            "Fraction of the cepstral mean to keep: it carries the speaker as well as the channel.",
            ge=0,
            le=1,
        ),
    ] = 0.0
    sliding: Annotated[
        float | None, doc("Sliding CMVN window in seconds; null for the whole utterance.", gt=0)
    ] = None

    def __post_init__(self) -> None:
        if self.cepstra > self.filters:
            raise ValueError(f"cepstra ({self.cepstra}) cannot be more than filters ({self.filters})")
        if self.low >= self.upper_edge_hz:
            raise ValueError(f"low ({self.low:g} Hz) must be under the upper edge, {self.upper_edge_hz:g} Hz")
        if self.prosody != "none" and self.kind == "kaldi":
            raise ValueError(f"prosody ({self.prosody}) needs the audio, so kind cannot be kaldi")
        if self.hop > self.window:
            raise ValueError(f"hop ({self.hop:g} s) cannot be longer than window ({self.window:g} s)")

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, each with the reason."""
        mark_unused_if = self._mark_unused_if
        return (
            mark_unused_if(self.kind != "lfcc", "features.kind is not lfcc", "knee")
            | mark_unused_if(self.prosody == "alone", "features.prosody is alone", *CEPSTRAL_KEYS)
            | mark_unused_if(self.kind == "kaldi", "features.kind is kaldi", *CEPSTRAL_KEYS, *WAVEFORM_KEYS)
            | mark_unused_if(not self.deltas, "features.deltas is 0", "delta_width")
            | mark_unused_if(self.vad is None, "features.vad is null", "vad_margin")
            | mark_unused_if(self.normalise == "none", "features.normalise is none", "keep_mean", "sliding")
        )

    @property
    def sample_rate(self) -> int:
        """`rate`, or its default, in Hz."""
        return self.rate or WIDEBAND_SAMPLE_RATE

    @property
    def upper_edge_hz(self) -> float:
        """`high`, capped at the Nyquist frequency."""
        return min(self.high, self.sample_rate / 2)

    @property
    def window_samples(self) -> int:
        """`window`, rounded half up to samples."""
        return int(self.window * self.sample_rate + 0.5)

    @property
    def hop_samples(self) -> int:
        """`hop`, rounded half up to samples."""
        return int(self.hop * self.sample_rate + 0.5)

    @property
    def fft_size(self) -> int:
        """The smallest power of two that holds a window."""
        return 1 << (self.window_samples - 1).bit_length()
