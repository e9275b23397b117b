"""The graph for a CPU: a transformer's linear layers in 8-bit integers.

Plain int8 moves a transformer's embedding too far, since a few channels hold values many times the others'. So:
- each channel's size is shared out between the activations and the weights (SmoothQuant; Xiao et al., 2023);
- blocks of channels are mixed by a Hadamard matrix, which spreads what is left (QuaRot; Ashkboos et al., 2024);
- each token is scaled on its own, which also keeps a tile's embedding independent of its batch;
- the first token, which becomes the embedding, stays in float32.
"""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy.linalg import hadamard

from histovote.arrays import Floats, Pixels
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_builder import RUNTIME_DOMAIN, GraphBuilder, stored_values
from histovote_train.encoders.conversion import FLOAT32_WEIGHTS

_BLOCK = 32


def measure_inputs(source: GraphBuilder, folder: Path, tiles: Pixels) -> dict[str, Floats]:
    """`[2,C]` for each sequence of tokens that a linear layer reads: each channel's mean and mean square."""
    if not (names := list(_linear_layers(source))):
        return {}
    probe = source.copy()
    for name in names:
        probe.output(name, name)
    probe.write(path := folder / "inputs.onnx")
    graph = CpuGraph(path)
    path.unlink()
    moments = defaultdict(list)
    for tile in tiles:
        for name, values in graph.feed({"tiles": tile[None]}, names).items():
            if values.ndim == 3 and len(values) == 1 and values.shape[1] > 1:
                moments[name].append([values[0].mean(0), np.square(values[0]).mean(0)])
    return {name: np.mean(each, 0) for name, each in moments.items()}


def to_int8(source: GraphBuilder, folder: Path, inputs: dict[str, Floats]) -> GraphBuilder:
    """Rewrite the layers that read `inputs`. The source's weights lie in `folder`."""
    graph = replace(source.copy(nodes=False), prefix="int8/")
    layers = _linear_layers(source)
    for node in source.nodes:
        readers = layers[node.input[0]] if node.op_type == "MatMul" and node.input[0] in inputs else []
        if node not in readers:
            graph.nodes.append(node)
        elif node == readers[0]:
            weights = [stored_values(source.stored[reader.input[1]], folder / FLOAT32_WEIGHTS) for reader in readers]
            _add_layers(graph, readers, weights, inputs[node.input[0]])
    return graph


def _linear_layers(graph: GraphBuilder) -> dict[str, list[onnx.NodeProto]]:
    """The products with a matrix of weights, by the tensor that they read."""
    matrices = {name for name, t in graph.stored.items() if len(t.dims) == 2 and t.data_type == onnx.TensorProto.FLOAT}
    layers = defaultdict(list)
    for node in graph.nodes:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            layers[node.input[0]].append(node)
    return layers


def _add_layers(graph: GraphBuilder, layers: list[onnx.NodeProto], weights: list[Floats], moments: Floats) -> None:
    """Add the layers that read one tensor, `[N,tokens,channels]`, which is quantised once for all of them."""
    add, tokens, width = graph.add, layers[0].input[0], moments.shape[1]
    weight_norms = np.sqrt(sum(np.square(matrix).sum(1) for matrix in weights))
    smoothing = np.sqrt(_floored(weight_norms) / _floored(np.sqrt(moments[1])))
    block = math.gcd(width, _BLOCK)
    rotation = (hadamard(block) / math.sqrt(block)).astype(np.float32)

    blocks = add("Reshape", add("Mul", tokens, smoothing), [-1, block])
    rotated = add("Reshape", add("MatMul", blocks, rotation), add("Shape", tokens))
    step = add("Add", add("Mul", add("GlobalMaxPool", add("Abs", rotated)), 1 / 127), 1e-20)
    zero = np.uint8(128)
    integers = add("QuantizeLinear", add("Div", rotated, step), 1.0, zero)
    first = add("Slice", tokens, [0], [1], [1])
    rest, rest_step = (add("Slice", name, [1], [2**31 - 1], [1]) for name in (integers, step))

    mean = ((moments[0] * smoothing).reshape(-1, block) @ rotation).ravel()
    for layer, matrix in zip(layers, weights, strict=True):
        turned = (rotation.T @ (matrix / smoothing[:, None]).reshape(width // block, block, -1)).reshape(width, -1)
        rounded, weight_step = quantise_weights(turned, mean)
        product = add("MatMulIntegerToFloat", rest, rounded, rest_step, weight_step, zero, domain=RUNTIME_DOMAIN)
        add("Concat", add("MatMul", first, layer.input[1]), product, axis=1, named=layer.output[0])


def _floored(sizes: Floats) -> Floats:
    """A channel that was near zero on the calibration tiles may not be on others."""
    floored: Floats = np.maximum(sizes, 0.05 * sizes.mean() + 1e-12)
    return floored


def quantise_weights(weights: Floats, mean_input: Floats) -> tuple[NDArray[np.int8], Floats]:
    """`[inputs,outputs]` as integers, and each output's step.

    Each row makes up for the error that the earlier rows left on the mean input, which every token would share.
    Two neighbouring rows never sum to more than 128, since a CPU without VNNI adds their products in 16 bits.
    """
    pair_sums = weights[:-1:2] + weights[1::2]
    step = np.maximum(np.abs(weights).max(0), np.abs(pair_sums).max(0, initial=1e-20)) / 127
    remaining = np.cumsum(np.square(mean_input)[::-1])[::-1] + 4 * np.square(mean_input).mean() + 1e-20
    rounded = np.empty(weights.shape, np.int8)
    error = np.zeros_like(step)
    for index, row in enumerate(weights / step):
        values = np.rint(row + error * (mean_input[index] / remaining[index]))
        if index % 2:
            before = rounded[index - 1].astype(np.float32)
            values = values.clip(-128 - before, 128 - before)
        rounded[index] = values.clip(-127, 127)
        error += mean_input[index] * (row - rounded[index])
    return rounded, step
