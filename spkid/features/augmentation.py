"""The first step of every system: the waveform, and augmented copies of it."""

import os
from functools import cached_property, partial
from typing import Annotated

import msgspec
import numpy as np

from spkid.arrays import Array, Arrays, Batch, make_text_column, ragged
from spkid.audio import channel_simulation
from spkid.audio.clips import Clip, read_clip
from spkid.audio.directories import list_audio_files
from spkid.audio.probe import probe_clip
from spkid.audio.samples import convert_to_mono
from spkid.audio.waveform import Waveform, make_waveforms
from spkid.core.data import Data
from spkid.core.method import Step
from spkid.core.settings import Section, doc
from spkid.errors import SpkidError
from spkid.features.settings import FeatureSettings
from spkid.formats.digests import compute_file_digest, compute_value_digest

SPEED_FACTORS = (0.9, 1.1)
MAX_RESPONSE_SECONDS = 2.0
HUM_SNR_RANGE_DB = (5, 25)
MAX_COPIES_PER_BACKGROUND_UTTERANCE = 3
"""A speaker with one utterance contributes it several times, so that each speaker shows channel variation."""


def _describe_probability(effect: str) -> msgspec.Meta:
    return doc(f"Probability of {effect}.", ge=0, le=1)


class AugmentSettings(Section, frozen=True):
    """Data augmentation: seeded random crops of the training audio, each through a simulated channel."""

    background: Annotated[
        int, doc("Total augmented copies of the background, spread over its speakers.", ge=0)
    ] = 0
    enrolment: Annotated[int, doc("Augmented copies of each enrollment utterance.", ge=0, le=100)] = 0
    shortest: Annotated[float, doc("Minimum length of a crop in seconds.", ge=0.5)] = 3.0
    longest: Annotated[float, doc("Maximum length of a crop in seconds.", ge=0.5, le=600)] = 10.0
    filter: Annotated[float, _describe_probability("a random microphone frequency response")] = 0.8
    band: Annotated[float, _describe_probability("a band-pass filter")] = 0.3
    room: Annotated[float, _describe_probability("reverberation")] = 0.35
    noise: Annotated[float, _describe_probability("additive noise")] = 0.35
    codec: Annotated[float, _describe_probability("a telephone codec: G.711, G.721, GSM or ADPCM")] = 0.05
    hall: Annotated[float, _describe_probability("a long, loud tail in a reverberated copy")] = 0.0
    hum: Annotated[float, _describe_probability("mains hum")] = 0.0
    clip: Annotated[float, _describe_probability("clipping")] = 0.0
    compress: Annotated[float, _describe_probability("MP3 or Opus compression at a low bit rate")] = 0.0
    speed: Annotated[
        float,
        _describe_probability("speed perturbation by 10% in a background copy, which makes a new speaker"),
    ] = 0.0
    least_snr: Annotated[float, doc("Minimum signal-to-noise ratio (SNR) in dB.")] = 5.0
    most_snr: Annotated[float, doc("Maximum signal-to-noise ratio (SNR) in dB.")] = 25.0
    noises: Annotated[str, doc("A directory of recorded noises, to replace the simulated ones.")] = ""
    responses: Annotated[
        str, doc("A directory of room impulse responses, to replace the simulated ones.")
    ] = ""

    def __post_init__(self) -> None:
        if self.shortest > self.longest:
            raise ValueError(f"shortest ({self.shortest:g} s) cannot be above longest ({self.longest:g} s)")
        if self.least_snr > self.most_snr:
            raise ValueError(
                f"least_snr ({self.least_snr:g} dB) cannot be above most_snr ({self.most_snr:g} dB)"
            )

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, each with the reason."""
        return (
            self._mark_unused_if(not self.background, "augment.background is 0", "speed")
            | self._mark_unused_if(not self.noise, "augment.noise is 0", "least_snr", "most_snr", "noises")
            | self._mark_unused_if(not self.room, "augment.room is 0", "responses", "hall")
        )


class Augment(Step[AugmentSettings]):
    """Writes each row's `waveform`: the original, or an augmented crop if the row's `copy` is above 0."""

    name = "augment"
    is_cached = False
    Settings = AugmentSettings
    reads = ("path",)
    writes = ("waveform",)
    random = True

    @property
    def _sample_rate(self) -> int:
        return self.config[FeatureSettings].sample_rate

    @cached_property
    def _noise_paths(self) -> list[str]:
        return _list_augmentation_files("noises", self.settings.noises)

    @cached_property
    def _response_paths(self) -> list[str]:
        return _list_augmentation_files("responses", self.settings.responses)

    @cached_property
    def _augmentation_digest(self) -> int:
        """A digest of everything but the original that determines a copy."""
        file_digests = map(compute_file_digest, [*self._noise_paths, *self._response_paths])
        encoded_settings = msgspec.json.encode(self.settings)
        return compute_value_digest(
            encoded_settings, self.version, self.seed, self._sample_rate, *file_digests
        )

    def add_copies(self, data: Data, rows: Array) -> Data:
        """Return `data` with an augmented copy after the original for each entry of `rows`."""
        source_rows = np.sort(np.concatenate([np.arange(data.count), rows]))
        copy_indices = np.arange(len(source_rows)) - np.searchsorted(source_rows, source_rows)
        seconds = data.column("seconds")[source_rows]
        columns = {
            "copy": copy_indices,
            "sound": data.column("sound")[source_rows] + copy_indices * self._augmentation_digest,
            "whole_seconds": seconds,
            "seconds": np.where(copy_indices, np.minimum(seconds, self.settings.longest), seconds),
        }
        return data.select(source_rows).with_columns(columns)

    def add_role_copies(self, data: Data, role: str) -> Data:
        """Return `data` with the copies that the settings specify for `role`."""
        rows = np.arange(data.count)
        if role == "enrol" and self.settings.enrolment:
            return self.add_copies(data, np.repeat(rows, self.settings.enrolment))
        if role == "background" and self.settings.background:
            candidate_rows = np.repeat(rows, MAX_COPIES_PER_BACKGROUND_UTTERANCE)
            candidates = data.with_columns({"row": rows}).select(candidate_rows)
            selected_rows = candidates.spread(self.settings.background, self.seed).column("row")
            return self._assign_speed_factors(self.add_copies(data, selected_rows))
        return data

    def _assign_speed_factors(self, data: Data) -> Data:
        """Select the copies for speed perturbation, and label them as new speakers."""
        rng = np.random.default_rng(self.seed)
        is_perturbed = (data.column("copy") > 0) & (rng.random(data.count) < self.settings.speed)
        speeds = np.where(is_perturbed, rng.choice(SPEED_FACTORS, data.count), 1)
        suffixes = make_text_column("" if speed == 1 else f" at {speed:g}" for speed in speeds.tolist())
        speakers = data.column("speaker") + suffixes
        sound_ids = data.column("sound") + np.sign(speeds - 1).astype(int)
        return data.with_columns(
            {"speed": speeds, "speaker": speakers, "model": speakers, "sound": sound_ids}
        )

    def apply(self, batch: Batch) -> Arrays:
        """Return the `waveform` column. A copy is made once, and cached with its original."""
        waveforms = list(batch["original"]) if "original" in batch else make_waveforms(batch)
        for row in np.flatnonzero(batch.get("copy", ())):
            original = waveforms[row]
            sound_id = batch["sound"][row]
            if sound_id not in original.copies:
                # The seed has the audio's prefix digest, so a copy is the same in any corpus, under any name.
                rng = np.random.default_rng([self.seed, batch["opening"][row], batch["copy"][row]])
                speed = batch["speed"][row] if "speed" in batch else 1
                original.copies[sound_id] = self._make_copy(original, rng, speed)
            waveforms[row] = original.copies[sound_id]
        return {"waveform": ragged(waveforms)}

    def _make_copy(self, original: Waveform, rng: np.random.Generator, speed: float) -> Waveform:
        rate = self._sample_rate
        crop_seconds = rng.uniform(self.settings.shortest, self.settings.longest)
        samples = _crop_randomly(original, crop_seconds, rng, rate)
        if speed != 1:
            samples = convert_to_mono(samples, round(rate * speed), rate)
        return Waveform.from_samples(self.apply_random_channel(samples, rng, rate), rate)

    def apply_random_channel(self, samples: Array, rng: np.random.Generator, rate: int) -> Array:
        """Apply each effect to `samples` with its probability. `rate` is the sample rate in Hz."""
        settings = self.settings
        probabilities = [settings.filter, settings.band, settings.room, settings.noise, settings.codec]
        is_filtered, is_band_limited, is_reverberated, has_noise, has_codec = rng.random(5) < probabilities
        extra_rng = rng.spawn(1)[0]  # A separate stream, so that these four effects change no other draw.
        extra_probabilities = [settings.hall, settings.hum, settings.clip, settings.compress]
        is_hall, has_hum, is_clipped, is_compressed = extra_rng.random(4) < extra_probabilities

        response = None
        if is_reverberated and is_hall:
            response = channel_simulation.generate_hall_response(extra_rng, rate)
        elif is_reverberated:
            response = self._draw_room_response(rng, rate)
        generate_gains = None
        if is_filtered or is_band_limited:
            generate_gains = partial(
                channel_simulation.generate_microphone_gains, rng, rate, is_band_limited=is_band_limited
            )
        if is_reverberated or generate_gains:
            samples = channel_simulation.apply_filter(samples, response, generate_gains)
        if has_noise:
            snr_db = rng.uniform(settings.least_snr, settings.most_snr)
            noise = self._draw_noise(rng, rate, len(samples))
            samples = channel_simulation.mix_at_snr(samples, noise, snr_db)
        if has_hum:
            hum = channel_simulation.generate_mains_hum(extra_rng, rate, len(samples))
            samples = channel_simulation.mix_at_snr(samples, hum, extra_rng.uniform(*HUM_SNR_RANGE_DB))
        if is_clipped:
            samples = channel_simulation.apply_clipping(samples, extra_rng)
        if is_compressed:
            samples = channel_simulation.apply_lossy_compression(samples, rate, extra_rng)
        if has_codec:
            codec = str(rng.choice(list(channel_simulation.CODECS)))
            samples = channel_simulation.apply_telephone_codec(samples, rate, codec)
        return samples

    def _draw_room_response(self, rng: np.random.Generator, rate: int) -> Array:
        if not self._response_paths:
            return channel_simulation.generate_room_response(rng, rate)
        response = read_clip(Clip(self._response_paths[rng.integers(len(self._response_paths))]), rate)
        direct_index = int(abs(response).argmax())
        return response[max(direct_index - rate // 1000, 0) : direct_index + int(MAX_RESPONSE_SECONDS * rate)]

    def _draw_noise(self, rng: np.random.Generator, rate: int, sample_count: int) -> Array:
        if not self._noise_paths:
            return channel_simulation.generate_noise(rng, rate, sample_count)
        clip = Clip(self._noise_paths[rng.integers(len(self._noise_paths))])
        info = probe_clip(clip)
        noise = _crop_randomly(Waveform(clip, info.rate, info.seconds), sample_count / rate, rng, rate)
        return np.resize(noise, sample_count)


def _list_augmentation_files(key: str, directory: str) -> list[str]:
    if not directory:
        return []
    if not os.path.isdir(directory):
        raise SpkidError(f"augment.{key}: {directory} is not a directory of audio files.")
    return list_audio_files(directory)


def _crop_randomly(waveform: Waveform, seconds: float, rng: np.random.Generator, rate: int) -> Array:
    """Return a random crop of `seconds`. If it is digital silence, retry with twice the length."""
    if waveform.seconds <= seconds + 0.1:
        return waveform.samples(rate)
    start = round(rng.uniform(0, waveform.seconds - seconds - 0.05), 2)
    crop = waveform.part(start, round(start + seconds, 2)).samples(rate)
    return crop if np.ptp(crop) else _crop_randomly(waveform, 2 * seconds, rng, rate)
