"""Embeddings on a PyTorch device: the filter bank of many utterances at once, then batches of windows."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spkid.arrays import Array, make_batch_slices
from spkid.device import Device, download_array
from spkid.models.neural import filter_bank
from spkid.models.neural.front_end import FrontEnd
from spkid.models.neural.torch_network import TorchNetwork
from spkid.models.neural.windows import plan_windows
from spkid.ragged_offsets import RaggedOffsets

GROUP_SECONDS_PER_BATCH_ITEM = 24
"""The audio that is on the device at a time fills about one batch of each window length."""
FRAMES_PER_BATCH_ITEM = 512


def compute_fbanks(
    signals: Sequence[Array], front_end: FrontEnd, device: Device
) -> tuple[Tensor, Array, Array]:
    """Return `front_end.compute_input_rows` of all `signals` in one matrix [frames, filters].

    The other results are each signal's first row and its row count. The rows between signals are unused.
    """
    window, filters = map(
        device.upload_array, filter_bank.build_tables(front_end.rate, front_end.filters, front_end.window)
    )
    hop_samples = int(filter_bank.HOP_SECONDS * front_end.rate)
    sample_counts = np.maximum(list(map(len, signals)), len(window))
    frame_counts = (sample_counts - len(window)) // hop_samples + 1
    # Each signal starts on a frame of the whole buffer, so one strided view has the frames of all.
    hops = RaggedOffsets(-(-sample_counts // hop_samples))
    buffer = torch.zeros(hops.ends[-1] * hop_samples + len(window) - 1, device=device.name)
    for start, signal in zip((hop_samples * hops.starts).tolist(), signals):
        buffer[start : start + len(signal)].copy_(
            torch.from_numpy(np.require(signal, np.float32, ["C", "W"]))
        )
    all_frames = buffer.unfold(0, len(window), hop_samples)

    energies = buffer.new_empty(len(all_frames), front_end.filters)
    for rows in make_batch_slices(len(all_frames), FRAMES_PER_BATCH_ITEM * device.batch_size):
        frames = all_frames[rows] - all_frames[rows].mean(1, keepdim=True)
        frames -= filter_bank.PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        spectra = torch.fft.rfft(frames * (front_end.scale * window), 2 * len(filters) - 2, norm="ortho")
        energies[rows] = (spectra.real.square() + spectra.imag.square()) @ filters
    features = energies.clip_(min=float(filter_bank.ENERGY_FLOOR)).log_()
    if front_end.normalise == "mean":
        segment_lengths = np.column_stack([frame_counts, hops.lengths - frame_counts]).ravel()
        means = torch.segment_reduce(features, "mean", lengths=device.upload_array(segment_lengths))[::2]
        features -= means.repeat_interleave(device.upload_array(hops.lengths), 0, output_size=len(features))
    return features, hops.starts, frame_counts


def _compute_input_rows(
    signals: Sequence[Array], front_end: FrontEnd, device: Device
) -> tuple[Tensor, Array, Array]:
    """Return what `compute_fbanks` does, for any front end."""
    if front_end.input != "waveform" and front_end.features == "kaldi":
        return compute_fbanks(signals, front_end, device)
    rows = list(map(front_end.compute_input_rows, signals))
    offsets = RaggedOffsets.from_arrays(rows)
    return device.upload_array(np.concatenate(rows)), offsets.starts, offsets.lengths


def _gather_windows(rows: Tensor, windows: Tensor, length: int, is_transposed: bool, batch: slice) -> Tensor:
    """Return `batch` of the `windows` [windows, 3]: a signal's first row, its row count, a window's start."""
    first_rows, row_counts, starts = windows[batch].T[:, :, None]
    inputs = rows[first_rows + (starts + torch.arange(length, device=rows.device)) % row_counts]
    return inputs.mT if is_transposed else inputs


def _embed_group(network: TorchNetwork, front_end: FrontEnd, is_whole: bool, signals: list[Array]) -> Array:
    device = network.device
    rows, first_rows, row_counts = _compute_input_rows(signals, front_end, device)
    windows_by_length: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    for index, (first_row, row_count) in enumerate(zip(first_rows.tolist(), row_counts.tolist())):
        for start, length in [(0, row_count)] if is_whole else plan_windows(row_count, front_end.unit_rows):
            windows_by_length[length].append((index, first_row, row_count, start))

    # A transfer waits for the device, so all of them precede or follow the network's runs.
    tables = {length: np.array(windows) for length, windows in windows_by_length.items()}
    device_tables = {length: device.upload_array(table[:, 1:]) for length, table in tables.items()}
    outputs = [
        network.run_in_batches(
            partial(_gather_windows, rows, table, length, front_end.input == "transposed"),
            len(table),
            front_end.output or 0,
            length if front_end.features == "nemo" else None,
        ).reshape(len(table), -1)
        for length, table in device_tables.items()
    ]
    embeddings = download_array(torch.cat(outputs))
    indices = np.concatenate([table[:, 0] for table in tables.values()])
    weights = np.repeat(list(tables), list(map(len, tables.values())))
    sums = np.zeros((len(signals), embeddings.shape[1]))
    np.add.at(sums, indices, weights[:, None] * embeddings)
    return sums / np.bincount(indices, weights)[:, None]


def embed_signals(network: TorchNetwork, front_end: FrontEnd, is_whole: bool, signals: list[Array]) -> Array:
    """Return the embeddings [signals, dimension]: the mean of each signal's windows, weighted by length.

    With `is_whole`, a signal is one window.
    """

    def embed_groups() -> Array:
        group_samples = GROUP_SECONDS_PER_BATCH_ITEM * network.device.batch_size * front_end.rate
        group_indices = RaggedOffsets.from_arrays(signals).starts // group_samples
        groups = RaggedOffsets(np.unique_counts(group_indices).counts)
        return np.concatenate(
            [
                _embed_group(network, front_end, is_whole, signals[start:end])
                for start, end in zip(groups.starts, groups.ends)
            ]
        )

    return network.device.run_batches(embed_groups)
