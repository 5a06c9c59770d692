"""Speaker embeddings from a pretrained ONNX network."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from spkid.arrays import Array, Arrays, Batch, normalize_length
from spkid.audio.waveform import Waveform
from spkid.core.data import Data
from spkid.core.method import Method, Vector
from spkid.core.settings import Config
from spkid.device import TorchDevice
from spkid.errors import SpkidError, raise_if_errors
from spkid.formats.atomic import get_user_cache_directory, open_atomic
from spkid.formats.digests import compute_file_sha256, compute_stat_digest
from spkid.models.neural import hub
from spkid.models.neural.batch_queue import BatchQueue
from spkid.models.neural.front_end import FrontEnd, find_output_errors, resolve_front_end
from spkid.models.neural.network import NetworkInfo, OnnxNetwork, UnsupportedNetwork
from spkid.models.neural.preprocessing import normalize_peak, remove_silence
from spkid.models.neural.settings import (
    DEFAULT_MODEL,
    MAX_WHOLE_SECONDS,
    BaseNeuralSettings,
    NeuralSettings,
    select_hashed_settings,
)
from spkid.models.neural.windows import split_into_windows
from spkid.parallel import map_on_idle_cpus

log = logging.getLogger(__name__)

CAMPPLUS = hub.HubFile(
    local_name="campplus.onnx",
    repository="csukuangfj/speaker-embedding-models",
    file="3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
    revision="0743f301363dec56491a490f6d6cbc9d67f9a3bf",
    sha256="aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2",
)
CAMPPLUS_METADATA = {"framework": "3d-speaker", "normalize_samples": "1"}
CAMPPLUS_PROBE = np.array([-4, 24, 88, -62, -41, 50, 24, 76, 37, -47, -22, 103, -31, -35, 85, -61])
"""The first elements of its embedding of `generate_probe_signal`, in hundredths."""
MIN_PROBE_COSINE = 0.99
"""Between two embeddings of the probe signal by the same network, with a tolerance for bfloat16."""

MIN_WHOLE_SECONDS = 0.25
"""A shorter utterance is repeated to this duration, as a network subsamples and then pools a variance."""
MAX_REQUEST_SECONDS = 600
"""A thread decodes about this much audio before it waits for the GPU."""
MAX_CPU_REQUEST_SECONDS = 120
"""The same on the CPU, where it is enough windows for 16 idle cores."""

_torch_queue_lock = threading.Lock()


class PreparedWaveform(Waveform):
    """A result of `Neural.prepare_waveform`: the samples that the network gets, as one block."""


def generate_probe_signal(rate: int) -> Waveform:
    """Return a fixed signal whose embedding identifies a network.

    It is six repetitions of a second of harmonics whose pitch, spectrum and level vary.
    """
    times = np.arange(rate) / rate
    orders = np.arange(1, 21)[:, None]
    phase = 2 * np.pi * (140 * times + 4 * np.sin(5 * times))
    harmonics = np.sin(orders * phase) * (1.1 + np.sin(orders * 0.7 + 11 * times)) / orders
    noise = np.sin(1e3 * (times * rate) ** 2 % 7919)
    samples = 0.1 * harmonics.sum(0) * np.sin(9 * times) ** 2 + 0.004 * noise
    return Waveform.from_samples(np.tile(samples.astype(np.float32), 6), rate)


def _check_whole_durations(names: list[str], durations: list[float]) -> None:
    """Raise `SpkidError` if any of `durations`, in seconds, is too long for a single pass."""
    raise_if_errors(
        f"neural.whole_utterance takes at most {MAX_WHOLE_SECONDS} s. Set it to false, or split these:",
        [
            f"{name}: {seconds:.1f} s"
            for name, seconds in zip(names, durations)
            if seconds > MAX_WHOLE_SECONDS
        ],
    )


@cache
def _get_shared_network(path: str, exact: bool, _stat_digest: int) -> OnnxNetwork:
    """Return one instance for each file, so that systems and folds share its compiled models."""
    return OnnxNetwork(path, exact)


@cache
def _get_torch_queue(
    network: OnnxNetwork, device: TorchDevice, front_end: FrontEnd, is_whole: bool, allows_float16: bool
) -> BatchQueue[Array, Array] | None:
    """Return the one queue that embeds signals with `network` on `device`, or None if the CPU stands in."""
    from spkid.models.neural.torch_embedding import embed_signals
    from spkid.models.neural.torch_network import TorchNetwork

    dtype = device.xp.float16 if allows_float16 and device.name == "cuda" else device.xp.float32
    try:
        torch_network = TorchNetwork(network.path, device, dtype)
    except UnsupportedNetwork as error:
        if not device.is_optional:
            raise
        log.warning("The network runs on the CPU. %s", error)
        return None
    if device.is_optional and (is_whole or torch_network.has_fixed_batch_size):
        log.info("The network runs on the CPU, as whole utterances or a fixed batch size prevent batching.")
        return None
    return BatchQueue(partial(embed_signals, torch_network, front_end, is_whole))


class Neural(Vector[BaseNeuralSettings]):
    """Writes each utterance's embedding as `raw`, and its speech duration in seconds as `heard`."""

    name = "neural"
    Settings = NeuralSettings
    reads = ("waveform",)
    writes = ("raw", "heard")

    def __init__(
        self,
        config: Config,
        dependencies: Mapping[type, Method[Any]] | None = None,
        params: Batch | None = None,
    ) -> None:
        super().__init__(config, dependencies, params)
        self._all_settings = config[NeuralSettings]
        self.settings = select_hashed_settings(self._all_settings)

    def check_input(self, data: Data) -> None:
        """Reject utterances that are too long, and an ambiguous output: cached embeddings may be logits."""
        if find_output_errors(self._all_settings, self._network_info, is_exported=bool(self.params)):
            self._resolve_front_end()
        if self._all_settings.whole_utterance:
            _check_whole_durations(data.column("utterance").tolist(), data.column("seconds").tolist())

    def get_cache_settings(self) -> dict[str, Any]:
        """Identify a user's network by its content, wherever its file is."""
        settings = super().get_cache_settings()
        return settings if self._is_default_model else settings | {"model": self._network.digest}

    def export_params(self) -> Batch:
        """Return the probe embedding of a user's network, by which an exported model verifies the file."""
        return self.params or ({} if self._is_default_model else {"probe": self._probe_embedding})

    def apply(self, batch: Batch) -> Arrays:
        """Return the `raw` and `heard` columns."""
        embeddings, durations = zip(*self._verified_extractor(list(batch["waveform"])))
        return {"raw": np.stack(embeddings), "heard": np.array(durations)}

    @property
    def batch_size(self) -> int:
        """The number of windows that the network takes at a time, which is 1 on the CPU."""
        return self.config.device.batch_size if self._torch_queue else 1

    def prepare_waveform(self, waveform: Waveform) -> Waveform:
        """Decode a `waveform` of one block, and do the rest of the work that needs no network.

        The result has the same embedding, and is only for `apply`.
        """
        (samples,) = self._iterate_signals(waveform)
        seconds = waveform.seconds if self._all_settings.whole_utterance else len(samples) / self._sample_rate
        samples = np.require(samples, requirements="W")  # PyTorch takes no read-only array.
        return PreparedWaveform(samples, self._sample_rate, seconds, digest=waveform.digest)

    # Loading

    @property
    def _is_default_model(self) -> bool:
        return self.settings.model == DEFAULT_MODEL

    @cached_property
    def _network(self) -> OnnxNetwork:
        path = self._find_network_path()
        return _get_shared_network(path, self.settings.exact, compute_stat_digest(os.stat(path)))

    @property
    def _torch_queue(self) -> BatchQueue[Array, Array] | None:
        device = self.config.device
        if not isinstance(device, TorchDevice):
            return None
        is_whole = self._all_settings.whole_utterance
        # Another network's activations, or sums over a long utterance, may exceed the range of float16.
        allows_float16 = self._is_default_model and not (self.settings.exact or is_whole)
        with _torch_queue_lock:
            return _get_torch_queue(self._network, device, self._front_end, is_whole, allows_float16)

    def _find_network_path(self) -> str:
        model = self.settings.model
        if self._is_default_model:
            return hub.fetch_model_file(CAMPPLUS)
        if model.startswith(hub.HUB_PREFIX):
            return hub.fetch_model_file(hub.parse_hub_name(model))
        if os.path.isfile(model):
            return model
        if not self.params:
            raise SpkidError(f"There is no network {model}. Check neural.model.")
        # Only an exported model, which verifies the probe embedding, may use another file of the same name.
        if path := hub.find_in_model_directory(os.path.basename(model)):
            return path
        raise SpkidError(
            f"There is no network {model}. Put it there, or in the directory that "
            f"{hub.MODEL_DIRECTORY_VARIABLE} names."
        )

    @property
    def _network_info(self) -> NetworkInfo:
        if not self._is_default_model:
            return self._network.info
        # The graph is read only to check `output`. Another export of CAM++ may have no metadata.
        output_names = [] if self._all_settings.output is None else self._network.info.output_names
        return NetworkInfo(CAMPPLUS_METADATA, output_names)

    def _resolve_front_end(self) -> FrontEnd:
        return resolve_front_end(self._all_settings, self._network_info, is_exported=bool(self.params))

    @cached_property
    def _front_end(self) -> FrontEnd:
        return self._resolve_front_end()

    @property
    def _sample_rate(self) -> int:
        return self._front_end.rate

    # Verification

    @cached_property
    def _probe_embedding(self) -> Array:
        return self._extract_embeddings([generate_probe_signal(self._sample_rate)])[0][0]

    @cached_property
    def _verified_extractor(self) -> Callable[[Sequence[Waveform]], list[tuple[Array, float]]]:
        """`_extract_embeddings`, once the file is known to be the expected network."""
        if self._is_default_model:
            self._verify_default_network()
        if (expected := self.params.get("probe")) is not None:
            self._check_probe_embedding(self._probe_embedding, expected)
        return self._extract_embeddings

    def _verify_default_network(self) -> None:
        """Accept a file that has CAM++'s checksum or its probe embedding, and record that in the cache."""
        marker_path = get_user_cache_directory() / f"{self._network.digest:016x}.{DEFAULT_MODEL}"
        if marker_path.exists():
            return
        if compute_file_sha256(self._network.path) != CAMPPLUS.sha256:
            settings = NeuralSettings(exact=self.settings.exact)
            with_default_settings = Neural(Config(self.config.sections | {NeuralSettings: settings}))
            self._check_probe_embedding(with_default_settings._probe_embedding, CAMPPLUS_PROBE)
        with suppress(OSError), open_atomic(marker_path):  # A failure only slows the next start.
            pass

    def _check_probe_embedding(self, embedding: Array, expected: Array) -> None:
        """Raise unless `embedding` starts with the direction of `expected`."""
        actual = embedding[: len(expected)]
        cosine = normalize_length(actual) @ normalize_length(expected) if len(actual) == len(expected) else 0
        if not cosine > MIN_PROBE_COSINE:
            raise SpkidError(
                f"{self._network.path} is not the network {self.settings.model} that this model requires. "
                "Replace it."
            )

    # Extraction

    def _extract_embeddings(self, waveforms: Sequence[Waveform]) -> list[tuple[Array, float]]:
        """Return the mean embedding of each of `waveforms`, and its speech duration in seconds."""
        weighted_sums: list[Any] = [np.float32(0)] * len(waveforms)
        sample_counts = [0] * len(waveforms)
        is_whole = self._all_settings.whole_utterance
        for index, sample_count, embedding in self._iterate_signal_embeddings(waveforms):
            weighted_sums[index] += sample_count * embedding.astype(np.float64)
            sample_counts[index] += sample_count
        return [
            (
                np.asarray(total / count, np.float32),
                waveform.seconds if is_whole else count / self._sample_rate,
            )
            for waveform, total, count in zip(waveforms, weighted_sums, sample_counts)
        ]

    def _iterate_signal_embeddings(self, waveforms: Sequence[Waveform]) -> Iterator[tuple[int, int, Array]]:
        """Yield the index in `waveforms`, the sample count and the embedding of each of their signals."""
        queue = self._torch_queue
        embed_signals = queue.process_items if queue else self._embed_signals_on_cpu
        max_sample_count = (MAX_REQUEST_SECONDS if queue else MAX_CPU_REQUEST_SECONDS) * self._sample_rate
        indices: list[int] = []
        signals: list[Array] = []
        decoded_sample_count = 0
        for index, waveform in enumerate(waveforms):
            for samples in self._iterate_signals(waveform):
                if decoded_sample_count > max_sample_count:
                    yield from zip(indices, map(len, signals), embed_signals(signals))
                    indices = []
                    signals = []
                    decoded_sample_count = 0
                indices.append(index)
                signals.append(samples)
                # Audio that was in memory before is no reason to split a GPU's batch.
                decoded_sample_count += (
                    0 if queue and isinstance(waveform.source, np.ndarray) else len(samples)
                )
        yield from zip(indices, map(len, signals), embed_signals(signals))

    def _iterate_signals(self, waveform: Waveform) -> Iterator[Array]:
        """Yield the samples that the network gets: all of them, or else the speech of each block."""
        if isinstance(waveform, PreparedWaveform):
            yield np.asarray(waveform.source)
        elif self._all_settings.whole_utterance:
            _check_whole_durations(["the audio"], [waveform.seconds])
            samples = waveform.samples(self._sample_rate)
            yield np.resize(samples, max(len(samples), round(MIN_WHOLE_SECONDS * self._sample_rate)))
        else:
            yield from map(normalize_peak, self._iterate_speech_blocks(waveform))

    def _embed_signals_on_cpu(self, signals: Sequence[Array]) -> list[Array]:
        """Return the mean of each signal's windows, weighted by length. Idle CPUs share all the windows."""
        windows_by_signal = list(map(list, map_on_idle_cpus(self._compute_windows, signals)))
        embeddings = iter(map_on_idle_cpus(self._run_network, list(chain.from_iterable(windows_by_signal))))
        return [
            np.average(list(islice(embeddings, len(windows))), 0, [window.size for window in windows])
            for windows in windows_by_signal
        ]

    def _compute_windows(self, samples: Array) -> Iterator[Array]:
        """Compute the input rows now, and return an iterator that releases them after the last window."""
        rows = self._front_end.compute_input_rows(samples)
        if self._all_settings.whole_utterance:
            return iter([rows])
        return split_into_windows(rows, self._front_end.unit_rows)

    def _run_network(self, rows: Array) -> Array:
        """Return the embedding of `rows`: [samples], or [frames, filters]."""
        front_end = self._front_end
        batch, time_axis = (rows.T[None], 2) if front_end.input == "transposed" else (rows[None], 1)
        return self._network(
            batch,
            front_end.output or 0,
            dynamic_axis=time_axis if self._all_settings.whole_utterance else None,
            length=len(rows) if front_end.features == "nemo" else None,
        ).ravel()

    def _iterate_speech_blocks(self, waveform: Waveform) -> Iterator[Array]:
        """Yield each block without its long pauses. If all are silent, yield the last one unchanged."""
        has_speech = False
        for block in waveform.blocks(self._sample_rate):
            speech = remove_silence(block, self._sample_rate)
            if len(speech):
                has_speech = True
                yield speech
        if not has_speech:
            yield block
