"""The graph for a CPU: a transformer's linear layers in 8-bit integers.

Plain int8 moves a transformer's embedding too far, since a few channels hold values many times the others'. So:
- each channel's size is shared out between the activations and the weights (SmoothQuant; Xiao et al., 2023);
- blocks of channels are mixed by a Hadamard matrix, which spreads what is left (QuaRot; Ashkboos et al., 2024);
- each token is scaled on its own, which also keeps a tile's embedding independent of its batch;
- a tile's tokens are put in a few groups, whose means stay in float32. The error would otherwise be the same in all
  tokens that are alike, such as those of glass, and add up. The first token, the embedding, is a group of its own.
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
_GROUPS = 8
_REGROUP = 4
"""Tokens are grouped anew after this many inputs of linear layers: once for each block of a transformer."""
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
    layers, order = _linear_layers(source), list(inputs)
    groups: dict[tuple[int, int], tuple[str, str]] = {}
    for node in source.nodes:
        readers = layers[node.input[0]] if node.op_type == "MatMul" and node.input[0] in inputs else []
        if node not in readers:
            graph.nodes.append(node)
        elif node == readers[0]:
            weights = [stored_values(source.stored[reader.input[1]], folder / FLOAT32_WEIGHTS) for reader in readers]
            seen = inputs[tokens := node.input[0]]
            if (key := (order.index(tokens) // _REGROUP, seen.length)) not in groups:
                groups[key] = _add_groups(graph, tokens, seen)
            _add_layers(graph, readers, weights, seen, *groups[key])
    return graph


def _linear_layers(graph: GraphBuilder) -> dict[str, list[onnx.NodeProto]]:
    """The products with a matrix of weights, by the tensor that they read."""
    matrices = {name for name, t in graph.stored.items() if len(t.dims) == 2 and t.data_type == onnx.TensorProto.FLOAT}
    layers = defaultdict(list)
    for node in graph.nodes:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            layers[node.input[0]].append(node)
    return layers


def _add_layers(
    graph: GraphBuilder, layers: list[onnx.NodeProto], weights: list[Floats], seen: Tokens, groups: str, shares: str
) -> None:
    """Add the layers that read one tensor, `[N,tokens,channels]`, which is quantised once for all of them."""
    add, tokens, width = graph.add, layers[0].input[0], len(seen.covariance)
    weight_norms = np.sqrt(sum(np.square(matrix).sum(1) for matrix in weights))
    smoothing = np.sqrt(_floored(weight_norms) / _floored(np.sqrt(seen.covariance.diagonal())))
    block = math.gcd(width, _BLOCK)
    rotation = (hadamard(block) / math.sqrt(block)).astype(np.float32)

    def rotate_rows(matrix: Floats) -> Floats:
        return np.reshape(rotation.T @ matrix.reshape(width // block, block, -1), (width, -1))

    means = add("MatMul", shares, tokens)
    blocks = add("Reshape", add("Mul", add("Sub", tokens, add("MatMul", groups, means)), smoothing), [-1, block])
    rotated = add("Reshape", add("MatMul", blocks, rotation), [-1, 1 + seen.length, width])
    step = add("Add", add("Mul", add("GlobalMaxPool", add("Abs", rotated)), 1 / 127), 1e-20)
    zero = np.uint8(128)
    integers = add("QuantizeLinear", add("Div", rotated, step), 1.0, zero)

    covariance = rotate_rows(rotate_rows(seen.covariance * np.outer(smoothing, smoothing)).T)
    covariance += _SHRINKAGE * covariance.diagonal().mean() * np.eye(width)
    for layer, matrix in zip(layers, weights, strict=True):
        filters = rotate_rows(matrix / smoothing[:, None]).T[..., None, None]
        weight_step = weight_steps(filters).clip(1e-20)
        rounded = round_filters(filters / weight_step[:, None, None, None], covariance)[..., 0, 0].T
        product = add("MatMulIntegerToFloat", integers, rounded, step, weight_step, zero, domain=RUNTIME_DOMAIN)
        add("Add", product, add("MatMul", groups, add("MatMul", means, layer.input[1])), named=layer.output[0])


def _add_groups(graph: GraphBuilder, tokens: str, seen: Tokens) -> tuple[str, str]:
    """Each token's group, `[N,tokens,G]` of 0 and 1, and its share of that group's mean, `[N,G,tokens]`.

    A token joins the nearest of a few others.
    """
    add, count = graph.add, 1 + seen.length
    # Steps of the golden ratio spread them over both the rows and the columns of a tile.
    places = 1 + (np.arange(1, _GROUPS + 1) * 0.618034 % 1 * seen.length).astype(np.int64)
    centres = add("Transpose", add("Gather", tokens, [0, *places], axis=1), perm=[0, 2, 1])
    half_squares = add("MatMul", np.full((1, len(seen.covariance)), 0.5), add("Mul", centres, centres))
    barred = 1e30 * np.not_equal.outer(np.arange(count) == 0, np.arange(_GROUPS + 1) == 0)
    groups = add("Hardmax", add("Sub", add("MatMul", tokens, centres), add("Add", half_squares, barred)), axis=2)
    members = add("Transpose", groups, perm=[0, 2, 1])
    return groups, add("Div", members, add("Max", add("MatMul", members, np.ones((count, 1))), 1.0))


def _floored(sizes: Floats) -> Floats:
    """A channel that was near zero on the calibration tiles may not be on others."""
    floored: Floats = np.maximum(sizes, 0.05 * sizes.mean() + 1e-12)
    return floored
