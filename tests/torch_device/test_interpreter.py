"""The ONNX interpreter, against ONNX's reference implementation and OpenVINO."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from spkid import SpkidError
from spkid.device import download_array
from spkid.models.neural.network import OnnxNetwork
from spkid.models.neural.segmentation import load_segmentation_network
from tests.models.neural.extraction import SAMPLES

RNG = np.random.default_rng(0)


def draw_normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def make_case(operator, x, *constants, **attributes):
    return pytest.param(operator, x, constants, attributes, id=operator)


FRAMES = draw_normal(2, 4, 9)
IMAGES = draw_normal(2, 4, 6, 7)
CASES = [
    *(make_case(name, FRAMES) for name in ("Abs", "Identity", "Neg", "Relu", "Sigmoid", "Tanh", "Transpose")),
    *(make_case(name, FRAMES, draw_normal(4, 1)) for name in ("Add", "Div", "Equal", "Less", "Mul", "Sub")),
    *(make_case(name, FRAMES, axis=1) for name in ("Flatten", "LogSoftmax", "Softmax")),
    *(make_case(name, FRAMES, axes=[0, -1], keepdims=0) for name in ("ReduceMean", "ReduceProd")),
    make_case("AveragePool", FRAMES, kernel_shape=[5], strides=[5], ceil_mode=1),
    make_case("AveragePool", IMAGES, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
    make_case(
        "BatchNormalization",
        FRAMES,
        draw_normal(4),
        draw_normal(4),
        draw_normal(4),
        abs(draw_normal(4)),
        epsilon=0.1,
    ),
    make_case("Cast", 3 * FRAMES, to=TensorProto.INT64),
    make_case("Clip", FRAMES, None, np.float32(0.5)),
    make_case("Concat", FRAMES, draw_normal(2, 3, 9), axis=-2),
    make_case("Conv", FRAMES, draw_normal(3, 4, 1), draw_normal(3)),
    make_case("Conv", FRAMES, draw_normal(6, 2, 3), group=2, dilations=[2], pads=[2, 1], strides=[2]),
    make_case("Conv", IMAGES, draw_normal(3, 4, 3, 2), draw_normal(3), pads=[1, 0, 1, 0], strides=[2, 1]),
    make_case("Expand", FRAMES[:, :1], [3, 1, 5, 1]),
    make_case("Gather", FRAMES, [[-1, 2]], axis=-1),
    make_case("Gemm", FRAMES[0], draw_normal(3, 9), draw_normal(3), transB=1, alpha=0.5, beta=2.0),
    make_case("GlobalAveragePool", IMAGES),
    make_case("InstanceNormalization", FRAMES, draw_normal(4), draw_normal(4)),
    make_case(
        "LSTM", FRAMES, draw_normal(1, 12, 9), draw_normal(1, 12, 3), draw_normal(1, 24), hidden_size=3
    ),
    make_case("LeakyRelu", FRAMES, alpha=0.2),
    make_case("MatMul", FRAMES, draw_normal(9, 2)),
    make_case("MaxPool", IMAGES, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 2]),
    make_case("Pad", FRAMES, [0, 1, 2, 0, 0, 3], np.float32(7)),
    make_case("Pad", FRAMES, [0, 0, 2, 0, 0, 3], mode="reflect"),
    make_case("Pow", FRAMES, np.float32(2)),
    make_case("ReduceSum", FRAMES, [1]),
    make_case("Reshape", FRAMES, [0, -1, 3]),
    make_case("Shape", FRAMES, start=1),
    make_case("Slice", FRAMES, [1, -2], [2**62, -(2**62)], [1, -1], [2, -3]),
    make_case("Sqrt", abs(FRAMES)),
    make_case("Squeeze", FRAMES[:1, :1], [1]),
    make_case("Unsqueeze", FRAMES, [-1, 1]),
]


def write_graph(path, nodes, constants=(), opset=17):
    """Write a network from `x` to `y`, with the constants `c0`, `c1` and so on."""
    initializers = [
        numpy_helper.from_array(np.asarray(value), f"c{index}")
        for index, value in enumerate(constants)
        if value is not None
    ]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph(nodes, "test", *ports, initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return str(path)


@pytest.fixture
def load_network(device):
    from spkid.models.neural.torch_network import TorchNetwork

    return lambda path: TorchNetwork(str(path), device)


def assert_matches_reference(network, x):
    (expected,) = ReferenceEvaluator(network.path).run(None, {"x": x})
    for _ in range(2):  # The second run replays the first.
        actual = download_array(network(network.device.upload_array(x)))
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("operator", "x", "constants", "attributes"), CASES)
def test_operator_matches_reference(load_network, tmp_path, operator, x, constants, attributes):
    inputs = ["" if value is None else f"c{index}" for index, value in enumerate(constants)]
    node = helper.make_node(operator, ["x", *inputs], ["y"], **attributes)
    assert_matches_reference(load_network(write_graph(tmp_path / "n.onnx", [node], constants)), x)


def test_static_values_follow_input_shape(load_network, tmp_path):
    ones = numpy_helper.from_array(np.ones(1, np.float32))
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "c0"], ["length"]),
        helper.make_node("Range", ["c1", "length", "c2"], ["indices"]),
        helper.make_node("Div", ["length", "c0"], ["half"]),
        helper.make_node("Less", ["indices", "half"], ["is_early"]),
        helper.make_node("Not", ["is_early"], ["is_late"]),
        helper.make_node("ConstantOfShape", ["shape"], ["ones"], value=ones),
        helper.make_node("Where", ["is_late", "x", "ones"], ["y"]),
    ]
    network = load_network(write_graph(tmp_path / "n.onnx", nodes, [2, 0, 1]))
    for x in (FRAMES, FRAMES[:1, :, :4], -FRAMES):
        assert_matches_reference(network, x)


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        (helper.make_node("Erf", ["x"], ["y"]), 17, "Erf"),
        (helper.make_node("Softmax", ["x"], ["y"]), 11, "Softmax of opset 11"),
        (helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2], auto_pad="VALID"), 17, "with auto_pad"),
        (helper.make_node("Reshape", ["x", "x"], ["y"]), 17, "Reshape with a parameter that depends on"),
    ],
)
def test_unsupported_operator_error(load_network, device, tmp_path, node, opset, expected):
    with pytest.raises(SpkidError, match=f"n.onnx has ONNX operators .*{expected}.* --device cpu"):
        load_network(write_graph(tmp_path / "n.onnx", [node], opset=opset))(device.upload_array(FRAMES))


@pytest.mark.parametrize("content", [b"", b"not a network"])
def test_unreadable_file_rejected(load_network, tmp_path, content):
    (tmp_path / "n.onnx").write_bytes(content)
    with pytest.raises(SpkidError, match="is not an ONNX model"):
        load_network(tmp_path / "n.onnx")


def test_run_in_batches_rejects_merged_rows(load_network, device, tmp_path):
    node = helper.make_node("ReduceMean", ["x"], ["y"], axes=[0])
    network = load_network(write_graph(tmp_path / "n.onnx", [node]))
    with pytest.raises(SpkidError, match="--batch-size 1"):
        network.run_in_batches(device.upload_array(FRAMES).__getitem__, len(FRAMES))


def test_segmentation_network_matches_openvino(hub, load_network, device):
    path = load_segmentation_network().path
    windows = SAMPLES[:48000].reshape(3, 1, -1)
    expected = np.concatenate([OnnxNetwork(path, exact=True)(window[None]) for window in windows])
    actual = download_array(
        load_network(path).run_in_batches(device.upload_array(windows).__getitem__, len(windows))
    )
    np.testing.assert_allclose(np.exp(actual), np.exp(expected), atol=0.01)
