"""The front end step: from waveforms, or from Kaldi's features, to frames."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from spkid.arrays import Array, Arrays, Batch, ragged
from spkid.core.method import Step
from spkid.errors import SpkidError
from spkid.features.cepstra import CepstralTables, build_cepstral_tables, compute_cepstra
from spkid.features.postprocessing import estimate_snr_db, postprocess_features
from spkid.features.prosody import compute_prosodic_features
from spkid.features.settings import FeatureSettings
from spkid.ragged_offsets import RaggedOffsets, concatenate_with_offsets

FRAME_BATCH_SIZE = 8192
"""A batch fits the CPU cache."""


class Features(Step[FeatureSettings]):
    """Writes each utterance's speech `frames`, and its `quality`: the log speech duration and the SNR."""

    name = "features"
    Settings = FeatureSettings
    writes = ("frames", "quality")
    pooling = {"frames": "concatenate"}
    archive_name = "feats"
    runs_in_processes = True

    @property
    def reads(self) -> tuple[str, ...]:
        return ("feats",) if self.settings.kind == "kaldi" else ("waveform",)

    @property
    def float16_columns(self) -> tuple[str, ...]:
        """None for Kaldi's features, which can have any range."""
        return () if self.settings.kind == "kaldi" else ("frames",)

    @cached_property
    def _tables(self) -> CepstralTables:
        if self.params:
            return CepstralTables._make(self.params[name] for name in CepstralTables._fields)
        return build_cepstral_tables(self.settings)

    def export_params(self) -> Batch:
        """Return the tables, so that an exported model starts without importing SciPy."""
        return self._tables._asdict()

    def compute_static_features(self, recordings: Iterable[Iterable[Array]]) -> tuple[Array, RaggedOffsets]:
        """Return a frame for each hop of each recording's sample blocks, before deltas, the VAD and CMVN."""
        if self.settings.prosody == "none":
            return compute_cepstra(recordings, self.settings, self._tables)
        features = [compute_prosodic_features(blocks, self.settings, self._tables) for blocks in recordings]
        return concatenate_with_offsets(features)

    def apply(self, batch: Batch) -> Arrays:
        """Return the `frames` and `quality` columns. A pass for several front ends adds `shared_cepstra`."""
        if self.settings.kind == "kaldi":
            matrices = list(map(_read_kaldi_features, batch["utterance"], batch["feats"]))
            static_features, offsets = concatenate_with_offsets(matrices)
        elif "shared_cepstra" in batch:
            static_features, offsets = concatenate_with_offsets(batch["shared_cepstra"])
        else:
            recordings = (waveform.blocks(self.settings.sample_rate) for waveform in batch["waveform"])
            static_features, offsets = self.compute_static_features(recordings)
        utterance_frames = []
        for rows, batch_offsets in offsets.make_batches(FRAME_BATCH_SIZE):
            features = postprocess_features(static_features[rows], batch_offsets, self.settings)
            utterance_frames += features.offsets.split(features.frames)
        speech_seconds = RaggedOffsets.from_arrays(utterance_frames).lengths * self.settings.hop
        snr_db = estimate_snr_db(static_features[:, 0], offsets)
        quality = np.stack([np.log(speech_seconds), snr_db], axis=1, dtype=np.float32)
        return {"frames": ragged(utterance_frames), "quality": quality}


def _read_kaldi_features(utterance: str, scp_entry: str) -> Array:
    from spkid.formats.kaldi.ark import read_matrix

    if not scp_entry:
        raise SpkidError(f"features.kind is kaldi, but no feats.scp gives the features of {utterance}.")
    return np.array(read_matrix(scp_entry), np.float32)
