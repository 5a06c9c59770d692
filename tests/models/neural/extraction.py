"""A test signal, its reference filter bank, and its embedding by a network."""

import numpy as np

from scripts.simulate import RATE, synthesize_voice
from spkid.audio.waveform import Waveform
from spkid.core.settings import Config
from spkid.models.neural.extractor import Neural
from spkid.models.neural.settings import NeuralSettings

SAMPLES = synthesize_voice(3, 0, 0, 4)[: 3 * RATE + 240].astype(np.float32)  # 300 frames


def compute_kaldi_fbank(samples, rate=RATE, window_type="povey"):
    import kaldi_native_fbank

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.samp_freq = rate
    options.frame_opts.window_type = window_type
    options.mel_opts.num_bins = 80
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(rate, samples)
    fbank.input_finished()
    return np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])


def extract_embedding(audio=SAMPLES, **settings):
    step = Neural(Config({NeuralSettings: NeuralSettings(**{"exact": True} | settings)}))
    return step.apply({"waveform": [Waveform.from_samples(audio, RATE)]})["raw"][0]
