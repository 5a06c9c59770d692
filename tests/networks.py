"""Tiny ONNX speaker models."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def make_random_weights(seed=0):
    return np.random.default_rng(seed).normal(size=(80, 24)).astype(np.float32)


def write_network(path, takes="frames", seed=0, **metadata):
    """The mean size of each of 80 inputs, times a matrix. A waveform is cut into rows of 80 samples."""
    shape = {"frames": [1, "T", 80], "transposed": [1, 80, "T"], "waveform": [1, "T"]}[takes]
    first = (
        helper.make_node("Transpose", ["x"], ["rows"], perm=[0, 2, 1])
        if takes == "transposed"
        else helper.make_node("Reshape", ["x", "shape"], ["rows"])
    )
    nodes = [
        first,
        helper.make_node("Abs", ["rows"], ["sizes"]),
        helper.make_node("ReduceMean", ["sizes"], ["means"], axes=[1], keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["vector"]),
    ]
    constants = [
        numpy_helper.from_array(make_random_weights(seed), "weights"),
        numpy_helper.from_array(np.array([1, -1, 80]), "shape"),
    ]
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
        for n, s in (("x", shape), ("vector", [1, 24]))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "tiny", *ends, constants), opset_imports=[helper.make_opsetid("", 13)]
    )
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def add_logits(path):
    """Give the network at `path` two outputs: `logits`, and then its embedding as `embs`."""
    model = onnx.load(path)
    model.graph.node.append(helper.make_node("Neg", ["vector"], ["logits"]))
    model.graph.node.append(helper.make_node("Identity", ["vector"], ["embs"]))
    del model.graph.output[:]
    for name in ("logits", "embs"):
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 24]))
    onnx.save(model, path)
    return path


def write_nemo_network(path, filter_count=80, **metadata):
    """NeMo's signature. `embs` is the sum of the rectified frames, over `length`, times a matrix."""
    nodes = [
        helper.make_node("Relu", ["audio_signal"], ["rectified"]),
        helper.make_node("ReduceSum", ["rectified", "time_axis"], ["sums"], keepdims=0),
        helper.make_node("Cast", ["length"], ["frame_count"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["frame_count", "filter_axis"], ["divisors"]),
        helper.make_node("Div", ["sums", "divisors"], ["means"]),
        helper.make_node("MatMul", ["means", "weights"], ["embs"]),
        helper.make_node("Neg", ["embs"], ["logits"]),
    ]
    constants = [
        numpy_helper.from_array(make_random_weights()[:filter_count], "weights"),
        numpy_helper.from_array(np.array([2]), "time_axis"),
        numpy_helper.from_array(np.array([1]), "filter_axis"),
    ]
    inputs = [
        helper.make_tensor_value_info("audio_signal", TensorProto.FLOAT, ["B", filter_count, "T"]),
        helper.make_tensor_value_info("length", TensorProto.INT64, ["B"]),
    ]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["B", 24]) for name in ("logits", "embs")
    ]
    graph = helper.make_graph(nodes, "nemo", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path
