"""Container timelines, chained Ogg, several audio tracks and MPEG-TS."""

import io
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from spkid.audio.clips import Clip, read_clip
from spkid.audio.decoders.timeline import fill_gaps
from spkid.audio.directories import scan_audio_directory
from spkid.audio.file_digest import compute_audio_file_digest
from spkid.audio.probe import probe_clip
from spkid.errors import SpkidError
from spkid.experiment.export.kaldi_export import format_wav_scp_entry
from spkid.formats.digests import compute_file_digest
from spkid.inference.recording import Recording, load_speaker_channels
from tests.layouts import RATE, encode_audio, generate_noise, write_audio
from tests.limits import run_with_resource_limits

PACKET_FRAMES = 320
CODECS = {"a.mp4": "aac", "a.mkv": "flac", "a.webm": "libopus", "a.ts": "aac"}


def create_tone(frequency_hz, seconds, rate=RATE):
    return (0.4 * np.sin(2 * np.pi * frequency_hz * np.arange(seconds * rate) / rate)).astype(np.float32)


def write_container(path, tracks, has_video=False):
    """Each track is a codec, a rate and a list of (start in seconds, mono or frames x 2 samples)."""
    with av.open(str(path), "w") as container:
        if has_video:
            video = container.add_stream("libvpx" if path.suffix == ".webm" else "mpeg4", rate=1)
            video.codec_context.width = video.codec_context.height = 16
        streams = [
            container.add_stream(codec, rate=rate, layout="mono" if segments[0][1].ndim == 1 else "stereo")
            for codec, rate, segments in tracks
        ]
        packets = []
        for second in range(12 if has_video else 0):
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            image.pts = second
            packets += video.encode(image) + (video.encode(None) if second == 11 else [])
        for stream, (_, rate, segments) in zip(streams, tracks):
            for start_seconds, samples in segments:
                for offset in range(0, len(samples), PACKET_FRAMES):
                    interleaved = samples[offset : offset + PACKET_FRAMES].reshape(1, -1)
                    frame = av.AudioFrame.from_ndarray(interleaved, "flt", stream.codec_context.layout.name)
                    frame.rate, frame.time_base = rate, Fraction(1, rate)
                    frame.pts = round(start_seconds * rate) + offset
                    packets += stream.encode(frame)
            packets += stream.encode(None)
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return str(path)


def find_frequency(samples):
    """Return the peak frequency in Hz, or 0 for silence."""
    return round(abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)) if samples.std() > 0.01 else 0


def assert_frequencies(path, expected, channel=-1):
    """`expected` has the frequency in each second, for the probe, the whole read and segment reads."""
    samples = read_clip(Clip(path, channel=channel), RATE)
    assert probe_clip(Clip(path, channel=channel)).seconds == pytest.approx(len(expected), abs=0.15)
    assert len(samples) / RATE == pytest.approx(len(expected), abs=0.15)
    starts = np.arange(len(expected)) + 0.3
    assert [find_frequency(samples[round(start * RATE) :][: RATE // 2]) for start in starts] == expected
    assert [
        find_frequency(read_clip(Clip(path, start, start + 0.5, channel), RATE)) for start in starts
    ] == expected


def create_segments(frequencies):
    return [
        (second, create_tone(frequency_hz, 1))
        for second, frequency_hz in enumerate(frequencies)
        if frequency_hz
    ]


@pytest.mark.parametrize("name", CODECS)
def test_late_audio_start_reads_as_silence(tmp_path, name):
    expected = [0, 0, 0, 0, 300, 400, 500, 600, 700]
    path = write_container(tmp_path / name, [(CODECS[name], RATE, create_segments(expected))], has_video=True)
    assert_frequencies(path, expected)


@pytest.mark.parametrize("name, codec", [*CODECS.items(), ("a.opus", "libopus")])
def test_timestamp_gap_reads_as_silence(tmp_path, name, codec):
    expected = [300, 400, 0, 0, 0, 500, 600, 700, 800]
    assert_frequencies(write_container(tmp_path / name, [(codec, RATE, create_segments(expected))]), expected)


def test_timestamp_jitter_preserves_samples(tmp_path):
    samples = generate_noise(0, 0, seconds=4)
    jitter = np.random.default_rng(0).uniform(0, 0.015, 200)
    segments = list(zip(np.arange(200) * 0.02 + jitter, np.split(samples, 200)))
    path = write_container(tmp_path / "a.mka", [("pcm_f32le", RATE, segments)])
    np.testing.assert_array_equal(read_clip(Clip(path), RATE), samples)


def test_clock_drift_follows_timestamps(tmp_path):
    samples = np.concatenate([create_tone(frequency_hz, 1.25) for frequency_hz in (300, 400, 500, 600)])
    segments = list(zip(np.arange(250) * 0.016, np.split(samples, 250)))
    path = write_container(tmp_path / "a.mka", [("pcm_f32le", RATE, segments)])
    assert len(read_clip(Clip(path), RATE)) / RATE == pytest.approx(4, abs=0.11)
    assert probe_clip(Clip(path)).seconds == pytest.approx(4, abs=0.11)


@pytest.mark.parametrize("hours, expected", [(20, str(20 * 3600 + 1)), (10_000, "the limit is 24")])
def test_long_gap_bounded_memory(tmp_path, hours, expected):
    segments = [(0, create_tone(300, 1)), (hours * 3600, create_tone(400, 1))]
    path = write_container(tmp_path / "a.mka", [("pcm_s16le", RATE, segments)])
    code = f"""
        from spkid.audio.clips import Clip, read_blocks
        from spkid.audio.probe import probe_clip
        probe_clip(Clip({path!r}))
        print(round(sum(map(len, read_blocks(Clip({path!r}), {RATE}))) / {RATE}))
    """
    assert expected in run_with_resource_limits(code, seconds=30)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 9)), max_size=6), st.integers(0, 60))
def test_fill_gaps_preserves_sample_positions(spans, first):
    blocks = [(start, np.arange(start, start + count)[:, None]) for start, count in sorted(spans)]
    covered = {position for _, block in blocks for position in block[:, 0]}
    expected = [position * (position in covered) for position in range(first, max(covered, default=-1) + 1)]
    assert [value for chunk in fill_gaps(blocks, first, 4) for value in chunk[:, 0]] == expected


@pytest.mark.parametrize(
    "subtypes, rates, channel_counts",
    [
        (["VORBIS"] * 3, [RATE] * 3, [1] * 3),
        (["OPUS"] * 3, [RATE] * 3, [1] * 3),
        (["VORBIS", "OPUS", "VORBIS"], [8000, RATE, 44100], [1, 2, 1]),
    ],
)
def test_chained_ogg_reads_all_links(tmp_path, subtypes, rates, channel_counts):
    content = b""
    for frequency_hz, subtype, rate, channel_count in zip((300, 400, 500), subtypes, rates, channel_counts):
        samples = np.column_stack([create_tone(frequency_hz, 2, rate)] * channel_count)
        content += write_audio(tmp_path / "link.ogg", samples, rate, subtype=subtype).read_bytes()
    (tmp_path / "chain, 1.ogg").write_bytes(content)
    assert_frequencies(str(tmp_path / "chain, 1.ogg"), [300, 300, 400, 400, 500, 500])


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_plain_ogg_matches_libsndfile(tmp_path, subtype):
    path = write_audio(tmp_path / "a.ogg", generate_noise(0, 0, seconds=3), subtype=subtype)
    np.testing.assert_array_equal(read_clip(Clip(str(path)), RATE), soundfile.read(path, dtype="float32")[0])


def test_concatenated_transport_streams_read_all_parts(tmp_path):
    parts = [
        encode_audio(tmp_path / "part.ts", create_tone(frequency_hz, 3, 48000), "aac", 48000).read_bytes()
        for frequency_hz in (300, 400)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert_frequencies(str(tmp_path / "a.ts"), [300] * 3 + [400] * 3)


def test_directory_listing_separates_transport_streams_from_typescript(tmp_path):
    content = encode_audio(tmp_path / "a.ts", create_tone(300, 1), "aac").read_bytes()
    (tmp_path / "capture.TS").write_bytes(content[100:])
    encode_audio(tmp_path / "b.m2ts", create_tone(300, 1), "aac").rename(tmp_path / "b.mts")
    for name in "index.ts", "module.mts":
        (tmp_path / name).write_text("Greeter.greet();\n" * 500)
    assert scan_audio_directory(str(tmp_path)) == (
        ["a.ts", "b.mts", "capture.TS"],
        ["index.ts", "module.mts"],
    )


def write_two_tracks(path, codec="aac"):
    """A stereo track that is active in seconds 0 and 2, and a mono track at another rate in second 1."""
    tone = create_tone(300, 1)
    first = np.concatenate([tone, 0 * tone, tone])
    tracks = [
        (codec, RATE, [(0, np.c_[first, first / 2])]),
        (codec, 48000, [(1, create_tone(500, 1, 48000))]),
    ]
    return write_container(path, tracks)


@pytest.mark.parametrize("name, codec", [("a.mp4", "aac"), ("a.mka", "flac"), ("a.ogg", "libopus")])
def test_channel_indices_span_tracks(tmp_path, name, codec):
    path = write_two_tracks(tmp_path / name, codec)
    assert_frequencies(path, [300, 500, 300])
    assert_frequencies(path, [300, 0, 300], channel=1)
    assert_frequencies(path, [0, 500, 0], channel=2)
    with pytest.raises(SpkidError, match="no channel 3.*track 1 is channels 0 to 1, track 2 is channel 2"):
        probe_clip(Clip(path, channel=3))


def test_tracks_with_different_voices_require_channel(tmp_path):
    path = write_two_tracks(tmp_path / "a.mp4")
    with pytest.raises(SpkidError, match="different voices; choose one with --channel 0 or --channel 2"):
        Recording.from_audio(path)
    assert [find_frequency(channel.waveform.samples(RATE)) for channel in load_speaker_channels(path)] == [
        300,
        500,
    ]


def test_downmix_skips_duplicate_track(tmp_path):
    samples = generate_noise(0, 0, seconds=3)
    delayed = np.roll(samples, 256)
    path = write_container(
        tmp_path / "a.mka", [("pcm_f32le", RATE, [(0, track)]) for track in (samples, delayed)]
    )
    np.testing.assert_array_equal(Recording.from_audio(path).waveform.samples(RATE), samples)


def test_audio_file_digest_changes_only_for_irregular_timelines(tmp_path):
    tone = create_tone(300, 1)
    ogg_path = write_audio(tmp_path / "a.ogg", tone)
    (tmp_path / "chained.ogg").write_bytes(ogg_path.read_bytes() * 2)
    (tmp_path / "corrupt.ogg").write_bytes(b"OggS" + bytes(100))
    regular_paths = [
        ogg_path,
        tmp_path / "corrupt.ogg",
        write_audio(tmp_path / "a.wav", tone),
        encode_audio(tmp_path / "a.m4a", tone, "aac"),
        encode_audio(tmp_path / "a.webm", tone, "libopus"),
    ]
    irregular_paths = [
        tmp_path / "chained.ogg",
        write_two_tracks(tmp_path / "tracks.mp4"),
        write_container(tmp_path / "gap.mkv", [("flac", RATE, create_segments([300, 0, 400]))]),
        write_container(tmp_path / "late.mp4", [("aac", RATE, create_segments([0, 300]))], has_video=True),
    ]
    for path in regular_paths:
        assert compute_audio_file_digest(str(path)) == compute_file_digest(str(path))
    for path in irregular_paths:
        assert compute_audio_file_digest(str(path)) != compute_file_digest(str(path))


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_kaldi_export_command_preserves_timeline_and_channels(tmp_path):
    tracks_path = write_two_tracks(tmp_path / "tracks.mp4")
    late_path = write_container(
        tmp_path / "late.mp4", [("aac", RATE, create_segments([0, 300, 0, 400]))], True
    )
    for clip, expected in [
        (Clip(tracks_path), [300, 500, 300]),
        (Clip(tracks_path, channel=2), [0, 500]),
        (Clip(late_path), [0, 300, 0, 400]),
    ]:
        output = subprocess.check_output(format_wav_scp_entry(clip, RATE).removesuffix("|"), shell=True)
        samples = soundfile.read(io.BytesIO(output))[0]
        starts = np.arange(len(expected)) * RATE + RATE // 4
        assert [find_frequency(samples[start:][: RATE // 2]) for start in starts] == expected
