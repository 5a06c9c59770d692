"""Decoding and validation of audio files."""

import struct

import numpy as np
import pytest
import soundfile
import soxr

from spkid.audio.clips import Clip, read_blocks, read_clip
from spkid.audio.probe import probe_clip
from spkid.audio.samples import convert_to_mono
from spkid.errors import SpkidError
from tests.layouts import RATE, encode_audio, generate_noise, write_audio
from tests.limits import run_with_resource_limits

SAMPLES = generate_noise(0, 0, seconds=2)
LOSSLESS_OPTIONS = {
    "16.WAV": {},
    "24.wav": {"subtype": "PCM_24"},
    "32.wav": {"subtype": "PCM_32"},
    "float.wav": {"subtype": "FLOAT"},
    "double.wav": {"subtype": "DOUBLE"},
    "extensible.wav": {"format": "WAVEX"},
    "rifx.wav": {"endian": "BIG"},
    "rf64.wav": {"format": "RF64"},
    "sphere.WAV": {"format": "NIST"},
    "a.flac": {},
    "a.aiff": {},
    "a.w64": {},
    "a.au": {},
}
LOSSY_CODECS = {
    "a.mp3": "libmp3lame",
    "a.m4a": "aac",
    "a.webm": "libopus",
    "a.opus": "libopus",
    "a.aac": "aac",
}
DITHER = np.sign(SAMPLES) * (abs(SAMPLES) > 0.1)
INVALID_CONTENTS = {
    "missing": (None, "No such file"),
    "zero_bytes": (b"", "empty"),
    "zero_samples": (np.zeros(0), "empty"),
    "html": (b"<html>Not found</html>", "not audio"),
    "playlist": (b"ffconcat version 1.0\nfile other.wav\n", "not audio"),
    "zeros": (np.zeros(RATE), "silence"),
    "dc": (np.full(RATE, 0.1), "silence"),
    "dither_16_bit": (DITHER / 2**15, "silence"),
    "dither_8_bit": (DITHER / 2**7, "silence"),
    "nan": (np.r_[SAMPLES, np.nan], "NaN"),
    "overflow": (SAMPLES * 1e30, "over 1e"),
    "too_short": (SAMPLES[:399], "shorter than one frame"),
}


def generate_sweep(seconds, rate=RATE):
    times = np.arange(seconds * rate) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 400 * times / seconds) * times)).astype(np.float32)


def read_file(path, start=0, end=-1, channel=-1, rate=RATE):
    return read_clip(Clip(str(path), start, end, channel), rate)


def probe_file(path, start=0, end=-1, channel=-1):
    return probe_clip(Clip(str(path), start, end, channel))


def write_sparse_wav(path, rate, channel_count, seconds):
    """Write a silent 16-bit WAV file that takes no disk space, and return its path as a string."""
    data_size = 2 * rate * channel_count * seconds
    fields = b"RIFF", 36, b"WAVEfmt ", 16, 1, channel_count, rate, 0, 2, 16, b"data", data_size
    with open(path, "wb") as file:
        file.write(struct.pack("<4sI8sIHHIIHH4sI", *fields))
        file.truncate(44 + data_size)
    return str(path)


@pytest.mark.parametrize("name", [*LOSSLESS_OPTIONS, "alac.m4a"])
def test_lossless_formats_preserve_samples_and_digest(tmp_path, name):
    path = tmp_path / name
    if name in LOSSLESS_OPTIONS:
        write_audio(path, SAMPLES, **LOSSLESS_OPTIONS[name])
    else:
        encode_audio(path, SAMPLES, "alac")
    np.testing.assert_array_equal(read_file(path), SAMPLES)
    np.testing.assert_array_equal(read_file(path, 0.5, 1.25), SAMPLES[8000:20000])
    assert probe_file(path) == probe_file(write_audio(tmp_path / "plain.wav", SAMPLES))
    assert probe_file(path).prefix_digest != probe_file(path, 0.5).prefix_digest


@pytest.mark.parametrize("subtype", ["ALAW", "ULAW", "PCM_U8", "IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_read_clip_telephone_wav(tmp_path, subtype):
    sweep = generate_sweep(1, 8000)
    path = write_audio(tmp_path / "a.wav", sweep, 8000, subtype=subtype)
    assert np.corrcoef(read_file(path, rate=8000)[:8000], sweep)[0, 1] > 0.98
    assert probe_file(path).seconds == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", LOSSY_CODECS)
def test_read_clip_segment_of_lossy_file(tmp_path, name):
    path = encode_audio(tmp_path / name, generate_sweep(6), LOSSY_CODECS[name])
    samples = read_file(path)
    assert len(samples) / RATE == pytest.approx(6, abs=0.15)
    assert probe_file(path).seconds == pytest.approx(6, abs=0.15)
    segment = read_file(path, 4, 5)
    assert len(segment) == RATE
    correlations = [np.corrcoef(segment, samples[4 * RATE + lag :][:RATE])[0, 1] for lag in range(-16, 17)]
    assert max(correlations) > 0.99


def test_probe_accepts_leading_dither_and_low_gain(tmp_path):
    for samples in np.r_[np.sign(SAMPLES) / 2**15, SAMPLES], SAMPLES / 1000:
        assert probe_file(write_audio(tmp_path / "a.wav", samples)).seconds == len(samples) / RATE


def test_probe_accepts_non_utf8_tag(tmp_path):
    path = encode_audio(tmp_path / "a.m4a", SAMPLES, "aac")
    path.write_bytes(path.read_bytes().replace(b"SoundHandler", b"Sound\xe9\xff\xfedler"))
    assert probe_file(path).seconds == pytest.approx(2, abs=0.15)


def test_read_clip_amr(tmp_path):
    rng = np.random.default_rng(0)
    packets = [b"\x3c" + rng.bytes(31) for _ in range(100)]  # 20 ms each
    path = tmp_path / "a.amr"
    path.write_bytes(b"#!AMR\n" + b"".join(packets))
    assert probe_file(path).seconds == pytest.approx(2, abs=0.05)
    assert probe_file(path).rate == 8000
    assert len(read_file(path, rate=8000)) == 16000


def test_read_clip_mp3_longer_than_header(tmp_path):
    parts = [
        encode_audio(tmp_path / f"{n}.mp3", generate_sweep(n), "libmp3lame").read_bytes() for n in (1, 4)
    ]
    path = tmp_path / "concatenated.mp3"
    path.write_bytes(b"".join(parts))
    assert len(read_file(path)) / RATE == pytest.approx(5, abs=0.25)
    assert probe_file(path).seconds == pytest.approx(5, abs=0.25)


def test_mp3_decoders_agree(tmp_path, capfd):
    """libsndfile decodes a file whose size matches its header, and FFmpeg any other."""
    path = encode_audio(tmp_path / "a.mp3", generate_sweep(70), "libmp3lame")
    tagged_path = tmp_path / "tagged.mp3"
    tagged_path.write_bytes(path.read_bytes() + b"APETAGEX" + bytes(24))
    samples = read_file(path)
    np.testing.assert_allclose(samples, read_file(tagged_path), atol=1e-4)
    assert probe_file(path).seconds == pytest.approx(len(samples) / RATE)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("placeholder_size", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_read_clip_streamed_wav(tmp_path, placeholder_size, subtype):
    content = bytearray(write_audio(tmp_path / "a.wav", SAMPLES, subtype=subtype).read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", placeholder_size)
    (tmp_path / "streamed.wav").write_bytes(content)
    np.testing.assert_array_equal(read_file(tmp_path / "streamed.wav"), SAMPLES)
    assert probe_file(tmp_path / "streamed.wav") == probe_file(tmp_path / "a.wav")


def test_read_clip_sphere_counting_both_channels(tmp_path):
    path = write_audio(tmp_path / "a.sph", np.c_[SAMPLES, SAMPLES], format="NIST")
    content = path.read_bytes()
    assert b"sample_count -i 32000" in content
    path.write_bytes(content.replace(b"sample_count -i 32000", b"sample_count -i 64000"))
    np.testing.assert_array_equal(read_file(path), SAMPLES)


def test_read_clip_stereo(tmp_path):
    right = generate_noise(1, 1, seconds=2)
    path = write_audio(tmp_path / "stereo.wav", np.c_[SAMPLES, right])
    np.testing.assert_array_equal(read_file(path), (SAMPLES + right) / 2)
    np.testing.assert_array_equal(read_file(path, channel=1), right)
    with pytest.raises(SpkidError, match="no channel 2"):
        probe_file(path, channel=2)
    inverted_path = write_audio(tmp_path / "inverted.wav", np.c_[SAMPLES, -SAMPLES])
    np.testing.assert_array_equal(read_file(inverted_path), SAMPLES)


def test_read_blocks_matches_whole_file_resampling(tmp_path):
    path = write_audio(tmp_path / "long.wav", generate_sweep(130, 22050), 22050)
    blocks = list(read_blocks(Clip(str(path)), 8000))
    assert [len(block) / 8000 for block in blocks] == [60, 60, 10]
    expected = soxr.resample(soundfile.read(path, dtype="float32")[0], 22050, 8000)
    np.testing.assert_allclose(np.concatenate(blocks), expected, atol=1e-5)


def test_convert_to_mono_matches_read_clip(tmp_path):
    stereo = (np.c_[SAMPLES, generate_noise(1, 1, seconds=2)] * 2**15).astype(np.int16)
    expected = read_file(write_audio(tmp_path / "a.wav", stereo, 48000))
    np.testing.assert_array_equal(convert_to_mono(stereo, 48000, RATE), expected)
    assert convert_to_mono(np.array([0, 128], np.uint8), RATE, RATE).tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("samples", "message"), [(np.ones((100, 100)), "channels"), ([np.nan], "NaN"), ([], "expected")]
)
def test_convert_to_mono_rejects_invalid_samples(samples, message):
    with pytest.raises(SpkidError, match=message):
        convert_to_mono(samples, RATE, RATE)


@pytest.mark.parametrize(
    "name", [*LOSSLESS_OPTIONS, "a.ogg", "a.caf", "a.m4a", "faststart.m4a", "a.webm", "a.mp3"]
)
def test_probe_rejects_truncated_file(tmp_path, name):
    path = tmp_path / name
    if codec := LOSSY_CODECS.get("a" + path.suffix):
        options = {"movflags": "faststart"} if path.stem == "faststart" else {}
        encode_audio(path, SAMPLES, codec, **options)
    else:
        write_audio(path, SAMPLES, **LOSSLESS_OPTIONS.get(name, {}))
    assert probe_file(path).seconds == pytest.approx(2, abs=0.15)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(SpkidError, match=f"{name}: .*cut short"):
        probe_file(path)


@pytest.mark.parametrize(("content", "message"), INVALID_CONTENTS.values(), ids=INVALID_CONTENTS)
def test_probe_rejects_invalid_audio(tmp_path, content, message):
    write_audio(tmp_path / "other.wav", SAMPLES)
    if isinstance(content, bytes):
        (tmp_path / "bad.wav").write_bytes(content)
    elif content is not None:
        write_audio(tmp_path / "bad.wav", content, subtype="FLOAT")
    with pytest.raises(SpkidError, match=f"bad.wav: .*{message}"):
        probe_file(tmp_path / "bad.wav")


def test_probe_limits_segment_overshoot(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.r_[np.zeros(RATE), SAMPLES])
    assert probe_file(path, 1, 3.2) == probe_file(write_audio(tmp_path / "segment.wav", SAMPLES))
    with pytest.raises(SpkidError, match="ends at 3 s"):
        probe_file(path, 1, 16000)


def test_read_clip_from_command(tmp_path):
    path = write_audio(tmp_path / "a.flac", SAMPLES)
    np.testing.assert_array_equal(read_clip(Clip(f"cat {path} | cat", command=True), RATE), SAMPLES)
    with pytest.raises(SpkidError, match="status 3: no disc"):
        read_clip(Clip("echo no disc >&2; exit 3", command=True), RATE)


@pytest.mark.parametrize(
    ("rate", "channel_count", "seconds"), [(1, 1, 9000), (10**6, 1, 1), (8000, 5000, 1), (8000, 1, 25 * 3600)]
)
def test_read_clip_rejects_format_beyond_limits(tmp_path, rate, channel_count, seconds):
    path = write_sparse_wav(tmp_path / "a.wav", rate, channel_count, seconds)
    code = f"""
        from spkid.audio.clips import Clip, read_clip
        read_clip(Clip({path!r}), 16000)
    """
    output = run_with_resource_limits(code)
    assert output.startswith("refused:")
    assert "limit" in output.partition("a.wav")[2]


@pytest.mark.parametrize(("rate", "channel_count", "seconds"), [(16000, 1, 3 * 3600), (384000, 64, 5)])
def test_read_blocks_bounded_memory(tmp_path, rate, channel_count, seconds):
    path = write_sparse_wav(tmp_path / "a.wav", rate, channel_count, seconds)
    code = f"""
        from spkid.audio.clips import Clip, read_blocks
        print(sum(map(len, read_blocks(Clip({path!r}), 16000))))
    """
    assert int(run_with_resource_limits(code, megabytes=250)) == seconds * 16000


def test_read_clip_real_files(real_data):
    directory = real_data / "formats"
    for sphere_name, wav_name in ("123_1pcle_shn.sph", "123_1pcle.wav"), ("123_2alaw.sph", "123_2alaw.wav"):
        expected = read_file(directory / wav_name, rate=20000)
        np.testing.assert_array_equal(read_file(directory / sphere_name, rate=20000), expected)
        assert probe_file(directory / sphere_name) == probe_file(directory / wav_name)
    with pytest.raises(SpkidError, match="sph2pipe"):
        probe_file(directory / "123_1ulaw_shn.sph")
    for path in directory.glob("*.wav"):
        assert len(read_file(path)) == pytest.approx(soundfile.info(path).duration * RATE, abs=1)
