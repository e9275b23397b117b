"""The graph for a CPU: a transformer's linear layers in 8-bit integers.

Plain int8 moves a transformer's embedding too far, since a few channels hold values many times the others'. So:
- each channel's size is shared out between the activations and the weights (SmoothQuant; Xiao et al., 2023);
- blocks of channels are mixed by a Hadamard matrix, which spreads what is left (QuaRot; Ashkboos et al., 2024);
- each token is scaled on its own, which also keeps a tile's embedding independent of its batch;
- the first token, which becomes the embedding, stays in float32;
- so does the mean of a tile's other tokens. The weights' error on it would be the same in all of them, and add up.
"""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from scipy.linalg import hadamard

from histovote.arrays import Floats, Pixels
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_builder import RUNTIME_DOMAIN, GraphBuilder, stored_values
from histovote_train.encoders.conversion import FLOAT32_WEIGHTS
from histovote_train.rounding import round_filters, weight_steps

_BLOCK = 32
_SHRINKAGE = 0.5
"""A few tiles give only a rough covariance, so this share of the mean variance is added to each channel's."""


class Tokens(NamedTuple):
    """Those after the first that a linear layer reads."""

    length: int
    covariance: Floats
    """`[C,C]`, within a tile."""


def measure_inputs(source: GraphBuilder, folder: Path, tiles: Pixels) -> dict[str, Tokens]:
    """By the name of their tensor."""
    if not (names := list(_linear_layers(source))):
        return {}
    probe = source.copy()
    for name in names:
        probe.output(name, name)
    probe.write(path := folder / "inputs.onnx")
    graph = CpuGraph(path)
    path.unlink()
    seen: dict[str, Tokens] = {}
    for tile in tiles:
        for name, values in graph.feed({"tiles": tile[None]}, names).items():
            if values.ndim == 3 and len(values) == 1 and values.shape[1] > 1:
                centred = values[0, 1:] - values[0, 1:].mean(0)
                share = centred.T @ centred / (len(centred) * len(tiles))
                seen[name] = Tokens(len(centred), seen[name].covariance + share if name in seen else share)
    return seen


def to_int8(source: GraphBuilder, folder: Path, inputs: dict[str, Tokens]) -> GraphBuilder:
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


def _add_layers(graph: GraphBuilder, layers: list[onnx.NodeProto], weights: list[Floats], seen: Tokens) -> None:
    """Add the layers that read one tensor, `[N,tokens,channels]`, which is quantised once for all of them."""
    add, tokens, width = graph.add, layers[0].input[0], len(seen.covariance)
    weight_norms = np.sqrt(sum(np.square(matrix).sum(1) for matrix in weights))
    smoothing = np.sqrt(_floored(weight_norms) / _floored(np.sqrt(seen.covariance.diagonal())))
    block = math.gcd(width, _BLOCK)
    rotation = (hadamard(block) / math.sqrt(block)).astype(np.float32)

    def rotate_rows(matrix: Floats) -> Floats:
        return np.reshape(rotation.T @ matrix.reshape(width // block, block, -1), (width, -1))

    first, rest = add("Slice", tokens, [0], [1], [1]), add("Slice", tokens, [1], [2**31 - 1], [1])
    mean = add("MatMul", np.full((1, seen.length), 1 / seen.length), rest)
    blocks = add("Reshape", add("Mul", add("Sub", rest, mean), smoothing), [-1, block])
    rotated = add("Reshape", add("MatMul", blocks, rotation), add("Shape", rest))
    step = add("Add", add("Mul", add("GlobalMaxPool", add("Abs", rotated)), 1 / 127), 1e-20)
    zero = np.uint8(128)
    integers = add("QuantizeLinear", add("Div", rotated, step), 1.0, zero)
    exact_rows = add("Concat", first, mean, axis=1)

    covariance = rotate_rows(rotate_rows(seen.covariance * np.outer(smoothing, smoothing)).T)
    covariance += _SHRINKAGE * covariance.diagonal().mean() * np.eye(width)
    for layer, matrix in zip(layers, weights, strict=True):
        filters = rotate_rows(matrix / smoothing[:, None]).T[..., None, None]
        weight_step = weight_steps(filters).clip(1e-20)
        rounded = round_filters(filters / weight_step[:, None, None, None], covariance)[..., 0, 0].T
        product = add("MatMulIntegerToFloat", integers, rounded, step, weight_step, zero, domain=RUNTIME_DOMAIN)
        exact = add("MatMul", exact_rows, layer.input[1])
        of_first, of_mean = (add("Slice", exact, [row], [row + 1], [1]) for row in (0, 1))
        add("Concat", of_first, add("Add", product, of_mean), axis=1, named=layer.output[0])


def _floored(sizes: Floats) -> Floats:
    """A channel that was near zero on the calibration tiles may not be on others."""
    floored: Floats = np.maximum(sizes, 0.05 * sizes.mean() + 1e-12)
    return floored
