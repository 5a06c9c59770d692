"""The peer: sherpa-onnx's CAM++ embeddings of the files, on every core. usage: sherpa.py NETWORK AUDIO..."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import sherpa_onnx
import soundfile


@cache
def load_extractor():
    config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(model=sys.argv[1], num_threads=1)
    return sherpa_onnx.SpeakerEmbeddingExtractor(config)


def extract_embedding(path):
    (samples, rate) = soundfile.read(path, dtype="float32")
    stream = load_extractor().create_stream()
    stream.accept_waveform(rate, samples)
    stream.input_finished()
    return load_extractor().compute(stream)


if __name__ == "__main__":
    if len(files := sys.argv[2:]) > 2:
        with ProcessPoolExecutor() as pool:
            print(len(list(pool.map(extract_embedding, files, chunksize=16))))
    else:
        print(len(list(map(extract_embedding, files))))
