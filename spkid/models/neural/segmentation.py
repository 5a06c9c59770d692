"""pyannote's powerset segmentation network: which of three local speakers are active, two at most.

A *track* is a local speaker. It follows one person for several seconds, and may later carry another.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import batched, chain, permutations
from typing import TYPE_CHECKING

import numpy as np

from spkid.arrays import Array
from spkid.audio.waveform import Waveform
from spkid.device import Device, DeviceArray, download_array, resolve_device
from spkid.errors import SpkidError
from spkid.formats.digests import compute_file_sha256
from spkid.models.neural import hub
from spkid.models.neural.batch_queue import BatchQueue
from spkid.models.neural.network import OnnxNetwork
from spkid.models.neural.preprocessing import normalize_peak
from spkid.parallel import map_on_idle_cpus

if TYPE_CHECKING:
    from spkid.models.neural.torch_network import TorchNetwork

SEGMENTATION = hub.HubFile(
    local_name="segmentation.onnx",
    repository="onnx-community/pyannote-segmentation-3.0",
    file="onnx/model.onnx",
    revision="733a93b6473d019a773298e08cefa686894b1854",
    sha256="057ee564753071c0b09b5b611648b50ac188d50846bff5f01e9f7bbf1591ea25",
)
SAMPLE_RATE = 16000
WINDOW_SAMPLES = 160000
WINDOW_FRAMES = 589
MAX_WINDOW_STEP_FRAMES = WINDOW_FRAMES // 2 + 2
HOP_SAMPLES = 270
HOP_SECONDS = HOP_SAMPLES / SAMPLE_RATE
FIRST_FRAME_SAMPLE = 360
"""Frame n is the `HOP_SAMPLES` samples from `FIRST_FRAME_SAMPLE + n * HOP_SAMPLES`."""

TRACKS_BY_CLASS = np.array(
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool
)
"""[classes, tracks]: the active tracks of each powerset class."""
SINGLE_SPEAKER_CLASSES = slice(1, 4)
OVERLAP_CLASSES = slice(4, 7)
CLASS_PERMUTATIONS = np.array(
    [
        [TRACKS_BY_CLASS.tolist().index(tracks) for tracks in TRACKS_BY_CLASS[:, track_order].tolist()]
        for track_order in permutations(range(3))
    ]
)
"""[permutations, classes]: the order of the classes for each permutation of the tracks."""

_torch_queue_lock = threading.Lock()


def load_segmentation_network() -> OnnxNetwork:
    """Return the network, after downloading it if necessary and verifying its checksum."""
    return _load_verified_network(hub.fetch_model_file(SEGMENTATION))


@cache
def _load_verified_network(path: str) -> OnnxNetwork:
    if compute_file_sha256(path) != SEGMENTATION.sha256:
        raise SpkidError(f"{path} is not {SEGMENTATION.repository}'s {SEGMENTATION.file}. Replace it.")
    return OnnxNetwork(path)


@cache
def _get_torch_queue(path: str, device: Device) -> BatchQueue[Array, Array]:
    from spkid.models.neural.torch_network import TorchNetwork

    return BatchQueue(partial(_run_torch_network, TorchNetwork(path, device)))


def _run_torch_network(network: TorchNetwork, windows: list[Array]) -> Array:
    device = network.device

    def upload_batch(rows: slice) -> DeviceArray:
        return device.xp.stack([device.upload_array(samples) for samples in windows[rows]])[:, None]

    return device.run_batches(lambda: download_array(network.run_in_batches(upload_batch, len(windows))))


def _iterate_log_probabilities(batches: Iterable[list[Array]]) -> Iterator[Array]:
    """Yield the network's output [frames, classes] for each window of samples in `batches`."""
    network = load_segmentation_network()
    device = resolve_device()
    if device.uses_torch:
        with _torch_queue_lock:
            queue = _get_torch_queue(network.path, device)
        for windows in batched(chain.from_iterable(batches), device.batch_size, strict=False):
            yield from queue.process_items(list(map(normalize_peak, windows)))
    else:
        for batch in batches:
            yield from map_on_idle_cpus(
                lambda samples: network(normalize_peak(samples)[None, None])[0], batch
            )


def accumulate_window(totals: Array, probabilities: Array) -> None:
    """Overlap-add a window's `probabilities` [frames, classes] to `totals`, in place.

    The window's tracks are permuted to agree best with those of the earlier windows.
    """
    weighted = probabilities * np.hamming(len(probabilities))[:, None]
    agreements = (totals.T @ weighted)[np.arange(len(TRACKS_BY_CLASS)), CLASS_PERMUTATIONS].sum(1)
    totals += weighted[:, CLASS_PERMUTATIONS[agreements.argmax()]]


def compute_class_probabilities(waveform: Waveform) -> Array:
    """Return the probabilities [frames, classes] for `waveform`, from windows that overlap by half."""
    sample_count = round(waveform.seconds * SAMPLE_RATE)
    last_start_frame = max(-(-(sample_count - WINDOW_SAMPLES) // HOP_SAMPLES), 0)
    window_count = -(-last_start_frame // MAX_WINDOW_STEP_FRAMES) + 1
    start_frames = np.linspace(0, last_start_frame, window_count).round().astype(int)
    batches = waveform.read_segments(SAMPLE_RATE, HOP_SAMPLES * start_frames[:, None] + [0, WINDOW_SAMPLES])
    outputs = map(np.exp, _iterate_log_probabilities(batches))
    totals = np.zeros((last_start_frame + WINDOW_FRAMES, len(TRACKS_BY_CLASS)), np.float32)
    for start_frame, probabilities in zip(start_frames, outputs, strict=True):
        accumulate_window(totals[start_frame : start_frame + WINDOW_FRAMES], probabilities)
    frame_count = max((sample_count - FIRST_FRAME_SAMPLE) // HOP_SAMPLES, 1)
    return (totals / totals.sum(1, keepdims=True))[:frame_count]
