"""A plug-in that reads the waveform, and notes each call in the file that COUNTED names."""

import os

import numpy as np
from scipy.signal import welch

from spkid.plugin import NoSettings, Vector


class Counted(Vector[NoSettings]):
    name = "counted"
    reads = ("waveform",)

    def apply(self, batch):
        with open(os.environ["COUNTED"], "a") as log_file:
            log_file.write("".join(f"{waveform.digest}\n" for waveform in batch["waveform"]))
        return {"raw": np.log([welch(waveform.samples(16000))[1] + 1e-12 for waveform in batch["waveform"]])}
