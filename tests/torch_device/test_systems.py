"""Embeddings, diarization and experiments on PyTorch, against OpenVINO and NumPy."""

import numpy as np
import onnx
import pytest
import soundfile

import spkid
from scripts.simulate import RATE, synthesize_voice
from spkid.arrays import normalize_length
from spkid.audio.waveform import Waveform
from spkid.core.settings import Config
from spkid.device import download_array
from spkid.engine import workers
from spkid.inference.batch import prefetch
from spkid.inference.network_model import build_network_model
from spkid.models.neural import extractor
from spkid.models.neural.extractor import Neural
from spkid.models.neural.front_end import FrontEnd
from spkid.models.neural.settings import NeuralSettings
from tests.models.neural.extraction import SAMPLES, compute_kaldi_fbank
from tests.networks import write_nemo_network, write_network
from tests.runs import read_manifest_rows, write_manifest

MIN_COSINE = 0.999
VOICE = synthesize_voice(1, 0, 0, 14).astype(np.float32)
SIGNALS = [VOICE[: round(seconds * RATE)] for seconds in (0.1, 1, 1.9, 2.5, 4, 5.2, 13)]


def extract_columns(signals, **settings):
    step = Neural(Config({NeuralSettings: NeuralSettings(**settings)}))
    return step.apply({"waveform": [Waveform.from_samples(samples, RATE) for samples in signals]})


def assert_same_directions(actual, expected):
    cosines = (normalize_length(np.array(actual)) * normalize_length(np.array(expected))).sum(1)
    assert cosines.min() >= MIN_COSINE


@pytest.mark.parametrize("normalise", ["none", "mean"])
def test_compute_fbanks_matches_kaldi(device, normalise):
    from spkid.models.neural.torch_embedding import compute_fbanks

    signals = [SAMPLES[:400], SAMPLES, SAMPLES[1000:2600]]
    front_end = FrontEnd("frames", RATE, "int16", 80, normalise, "hamming")
    features, first_rows, row_counts = compute_fbanks(signals, front_end, device)
    for samples, first_row, row_count in zip(signals, first_rows, row_counts):
        expected = compute_kaldi_fbank(2**15 * samples, window_type="hamming")
        expected -= expected.mean(0) * (normalise == "mean")
        np.testing.assert_allclose(
            download_array(features)[first_row : first_row + row_count], expected, atol=5e-3
        )


@pytest.mark.parametrize("whole_utterance", [False, True])
@pytest.mark.parametrize("layout", ["frames", "transposed", "waveform", "nemo"])
def test_front_end_matches_cpu(use_torch, tmp_path, monkeypatch, layout, whole_utterance):
    if layout == "nemo":
        settings = {"model": str(write_nemo_network(tmp_path / "n.onnx")), "preset": "nemo"}
    else:
        path = write_network(tmp_path / "n.onnx", layout, framework="3d-speaker")
        settings = {"model": str(path), "input": layout}
    signals = SIGNALS if whole_utterance else [*SIGNALS, np.tile(VOICE, 9)]
    expected = extract_columns(signals, exact=True, whole_utterance=whole_utterance, **settings)
    with use_torch():
        actual = extract_columns(signals, whole_utterance=whole_utterance, **settings)
    np.testing.assert_allclose(actual["raw"], expected["raw"], atol=1e-3 * abs(expected["raw"]).max())
    np.testing.assert_array_equal(actual["heard"], expected["heard"])


def test_out_of_memory_halves_batch(use_torch, device, torch, tmp_path, monkeypatch):
    from spkid.models.neural.torch_operators import OPERATORS

    def rectify_in_small_memory(x):
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return x.relu()

    monkeypatch.setitem(OPERATORS, "Relu", rectify_in_small_memory)
    settings = {"model": str(write_nemo_network(tmp_path / "n.onnx")), "preset": "nemo", "exact": True}
    with use_torch():
        actual = extract_columns(SIGNALS, **settings)
    assert device.batch_size == 2
    assert_same_directions(actual["raw"], extract_columns(SIGNALS, **settings)["raw"])


def test_unsupported_network_runs_on_cpu_only_under_auto(use_torch, device, tmp_path):
    path = str(write_network(tmp_path / "n.onnx", framework="3d-speaker"))
    model = onnx.load(path)
    model.graph.node[1].op_type = "Softplus"
    onnx.save(model, path)
    expected = extract_columns(SIGNALS[1:2], model=path)["raw"]
    with use_torch():
        with pytest.raises(spkid.SpkidError, match="Softplus"):
            extract_columns(SIGNALS[1:2], model=path)
        device.is_optional = True
        np.testing.assert_array_equal(extract_columns(SIGNALS[1:2], model=path)["raw"], expected)


@pytest.mark.parametrize(
    ("write", "whole_utterance", "expected"),
    [(write_nemo_network, False, True), (write_nemo_network, True, False), (write_network, False, False)],
)
def test_auto_uses_gpu_only_for_batches(use_torch, device, tmp_path, write, whole_utterance, expected):
    framework = "nemo" if write is write_nemo_network else "3d-speaker"
    path = write(tmp_path / "n.onnx", framework=framework)
    settings = NeuralSettings(str(path), whole_utterance=whole_utterance)
    device.is_optional = True
    with use_torch():
        assert (Neural(Config({NeuralSettings: settings})).batch_size > 1) == expected


def test_embed_with_worker_processes_matches_cpu(use_torch, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MIN_BLOCKS_FOR_PROCESSES", 1)
    monkeypatch.setattr(prefetch, "UTTERANCES_PER_GROUP", 2)
    monkeypatch.setattr(extractor, "MAX_REQUEST_SECONDS", 30)
    for index, samples in enumerate([*SIGNALS, np.zeros(RATE), np.tile(VOICE, 9), -VOICE]):
        soundfile.write(tmp_path / f"{index}.wav", samples, RATE)
    path = write_network(tmp_path / "n.onnx", framework="3d-speaker")
    model = build_network_model(NeuralSettings(str(path), exact=True))
    expected = spkid.embed(model, sorted(tmp_path.glob("*.wav")))
    with use_torch():
        actual = spkid.embed(model, sorted(tmp_path.glob("*.wav")), jobs=2)
    assert [skipped.code for skipped in actual.skipped] == ["no_speech"]
    assert list(actual.vectors) == list(expected.vectors)
    np.testing.assert_allclose(list(actual.vectors.values()), list(expected.vectors.values()), atol=0.02)


def test_campplus_matches_openvino(campplus, use_torch):
    signals = SIGNALS[1:3] + SIGNALS[-2:]
    with use_torch():
        actual = extract_columns(signals)
    assert_same_directions(actual["raw"], extract_columns(signals, exact=True)["raw"])


def test_pretrained_eer_matches_cpu(campplus, real_data, use_torch, tmp_path):
    rows = [row for row in read_manifest_rows(real_data / "pins.csv") if int(row["speaker"][-2:]) < 12][::2]
    corpus = write_manifest(tmp_path / "corpus.csv", rows)
    expected = spkid.run("pretrained", corpus, tmp_path / "cpu", {"neural.exact": True})
    with use_torch():
        actual = spkid.run("pretrained", corpus, tmp_path / "torch")
    assert actual["eer"] == pytest.approx(expected["eer"], abs=0.05)


def test_diarize_matches_cpu(campplus, hub, real_data, use_torch):
    path = real_data / "meetings/trn00.flac"
    expected = spkid.diarize("pretrained", path)
    with use_torch():
        actual = spkid.diarize("pretrained", path)
    assert spkid.evaluate_turns({"a": expected}, {"a": actual})["error"] < 3


def test_ivector_eer_and_exported_model_match_cpu(corpus, files, use_torch, tmp_path):
    settings = {"ubm.gaussians": 16, "ivector.rank": 10}
    expected = spkid.run("ivector-kaldi", corpus, tmp_path / "cpu", settings)
    with use_torch():
        actual = spkid.run("ivector-kaldi", corpus, tmp_path / "torch", settings)
        model = spkid.export(tmp_path / "torch", tmp_path / "model.h5")
        embedding = model.embed((VOICE, RATE))
    assert actual["eer"] == pytest.approx(expected["eer"], abs=0.05)
    assert_same_directions([spkid.Model(tmp_path / "model.h5").embed((VOICE, RATE))], [embedding])
