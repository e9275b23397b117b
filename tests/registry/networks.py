"""Small ONNX classifiers in the styles that other frameworks export, and the same sums in NumPy."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from histovote.model.fusion import softmax

SIZE = 16
RNG = np.random.default_rng(0)
HIDDEN = RNG.normal(size=(3 * SIZE * SIZE, 6)).astype(np.float32) / 12
HEAD = RNG.normal(size=(6, 3)).astype(np.float32) * 2


def features(pixels):
    return np.tanh(pixels.reshape(len(pixels), -1) @ HIDDEN)


def probabilities(pixels, width=3):
    logits = features(pixels) @ HEAD[:, :width]
    return softmax(np.hstack([0 * logits, logits]) if width == 1 else logits)


def write_network(
    path,
    *,
    shape=("N", 3, SIZE, SIZE),
    rows=-1,
    last="Identity",
    width=3,
    opset=17,
    dtype=TensorProto.FLOAT,
    divisor=1,
    mix=False,
    twice=False,
    **saving,
):
    """`rows` bakes a batch size into the graph, and `mix` makes a tile's answer depend on the others'."""
    # Its names are the ones that the wrapper uses, on purpose.
    nodes = [
        helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["floats", "rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "hidden"], ["sums"]),
        helper.make_node("Softmax", ["sums"], ["features"], axis=0)
        if mix
        else helper.make_node("Tanh", ["sums"], ["features"]),
        helper.make_node("Gemm", ["features", "head", "bias"], ["logits"]),
        helper.make_node(last, ["logits"], ["probabilities"]),
    ]
    weights = {
        "rows": np.array([rows, 3 * SIZE * SIZE]),
        "hidden": HIDDEN / divisor,
        "head": HEAD[:, :width],
        "bias": np.zeros(width, np.float32),
    }
    inputs = [helper.make_tensor_value_info("tiles", dtype, shape)]
    tensors = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    if opset < 9:
        inputs += [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in tensors]
    names = ["probabilities", "logits"] if twice else ["probabilities"]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], width]) for name in names]
    graph = helper.make_graph(nodes, "net", inputs, outputs, tensors)
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)]), path, **saving)
    return path
