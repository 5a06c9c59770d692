"""The peer: sherpa-onnx's diarization, a file on each core.

usage: sherpa_turns.py SEGMENTATION EXTRACTOR RTTM AUDIO...
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import sherpa_onnx
import soundfile
import soxr

RATE = 16000
THRESHOLD = 0.6
METADATA = {"sample_rate": RATE, "window_size": 10 * RATE, "num_speakers": 3, "num_classes": 7}
METADATA |= {"receptive_field_size": 991, "receptive_field_shift": 270, "powerset_max_classes": 2}


@cache
def load_pipeline():
    pyannote = sherpa_onnx.OfflineSpeakerSegmentationPyannoteModelConfig(f"{sys.argv[3]}.onnx")
    config = sherpa_onnx.OfflineSpeakerDiarizationConfig(
        sherpa_onnx.OfflineSpeakerSegmentationModelConfig(pyannote),
        sherpa_onnx.SpeakerEmbeddingExtractorConfig(sys.argv[2]),
        sherpa_onnx.FastClusteringConfig(threshold=THRESHOLD),
    )
    return sherpa_onnx.OfflineSpeakerDiarization(config)


def diarize_to_rttm(path):
    result = load_pipeline().process(soxr.resample(*soundfile.read(path, dtype="float32"), RATE))
    return "".join(
        f"SPEAKER {Path(path).stem} 1 {turn.start:.3f} {turn.duration:.3f} <NA> <NA> {turn.speaker}\n"
        for turn in result.sort_by_start_time()
    )


if __name__ == "__main__":
    network = onnx.load(sys.argv[1])
    onnx.helper.set_model_props(network, {key: str(value) for key, value in METADATA.items()})
    onnx.save(network, f"{sys.argv[3]}.onnx")
    with ProcessPoolExecutor() as pool:
        Path(sys.argv[3]).write_text("".join(pool.map(diarize_to_rttm, sys.argv[4:])))
