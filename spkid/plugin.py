"""The plug-in API: all that a plug-in imports. docs/adding-a-system.md shows its use."""

from spkid.arrays import Array, Arrays, Batch, ragged
from spkid.audio.waveform import Waveform
from spkid.core.data import Data
from spkid.core.method import Backend, NoSettings, Passes, Scorer, Step, Vector
from spkid.core.settings import Section, Size, doc, fit_size
from spkid.errors import SpkidError
from spkid.models.gmm.ubm import Ubm

__all__ = [
    "Array", "Arrays", "Backend", "Batch", "Data", "NoSettings", "Passes", "Scorer", "Section", "Size",
    "SpkidError", "Step", "Ubm", "Vector", "Waveform", "doc", "fit_size", "ragged",
]  # fmt: skip
