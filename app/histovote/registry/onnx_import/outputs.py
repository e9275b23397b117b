"""Run an imported network, to learn where its scores and features are and what the scores mean."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError, UsageError
from histovote.registry.onnx_import.network import OnnxNetwork
from histovote.registry.onnx_import.settings import ImportSettings, ScoreKind
from histovote.registry.version import runtime_errors
from histovote.runtime.cpu import CpuGraph

_AFTER_LAST_LAYER = {"Add", "Cast", "Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze"}


@dataclass(frozen=True)
class ClassScores:
    """What a network gave for some tiles, and where in its graph."""

    output: str
    kind: ScoreKind
    scores: Floats
    """`[N,C]`, or `[N,1]` for the second of two classes."""
    features: str | None = None
    """What its last dense layer reads."""
    feature_count: int = 0


def find_scores(network: OnnxNetwork, tiles: Pixels, settings: ImportSettings) -> ClassScores:
    """Run the graph as its makers would, and find its class scores and features."""
    graph = network.model.graph
    inner = {value.name: _last_layer_input(graph, value.name) for value in graph.output}
    found = _run(network, tiles, {name for name in inner.values() if name and name not in inner})
    output, scores = _pick_output({name: found[name] for name in inner if name in found}, settings)
    kind, features = _kind(scores, settings.scores), inner[output]
    if features is None or features not in found:
        return ClassScores(output, kind, scores.astype(np.float32))
    return ClassScores(output, kind, scores.astype(np.float32), features, found[features].shape[1])


def _run(network: OnnxNetwork, tiles: Pixels, inner: set[str]) -> dict[str, NDArray[Any]]:
    """Each output as a row of floats for each tile, and the tensors `inner` too."""
    outputs = network.model.graph.output
    declared = len(outputs)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in inner)
    with runtime_errors("it"):
        found = run_network(network, CpuGraph(network.model.SerializeToString()), tiles)
    del outputs[declared:]
    return {name: values.reshape(len(tiles), -1) for name, values in found.items()}


def run_network(network: OnnxNetwork, graph: CpuGraph, tiles: Pixels) -> dict[str, NDArray[Any]]:
    """Each output of the network's `graph` that has floats for each tile. The preprocessing is done outside it."""
    pixels = network.preprocessing.apply(tiles)
    pixels = pixels.transpose(0, 3, 1, 2) if network.channels_first else pixels
    pixels = pixels.astype(onnx.helper.tensor_dtype_to_np_dtype(network.input.type.tensor_type.elem_type))
    batch = network.batch or 1
    parts = defaultdict(list)
    for first in range(0, len(tiles), batch):
        feed = {network.input.name: pixels.take(range(first, first + batch), axis=0, mode="wrap")}
        for name, values in zip(graph.outputs, graph.session.run(graph.outputs, feed), strict=True):
            if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size % batch == 0:
                batched = values.ndim > 1 and len(values) == batch
                parts[name].append(values if batched else values.reshape(batch, values.size // batch))
    return {name: np.concatenate(found)[: len(tiles)] for name, found in parts.items()}


def _pick_output(outputs: dict[str, NDArray[Any]], settings: ImportSettings) -> tuple[str, NDArray[Any]]:
    widths = {name: values.shape[1] for name, values in outputs.items()}
    count = len(settings.classes)
    fitting = [name for name, width in widths.items() if width == count or (width, count) == (1, 2)]
    fitting = [name for name in fitting if settings.output in (None, name)]
    if len(fitting) > 1:
        raise UsageError("bad_output", f"Its outputs {fitting} could each be the class scores. Name one with --output.")
    if not fitting:
        which = f"no output {settings.output!r}" if settings.output else "no output"
        raise UsageError("bad_output", f"It has {which} for {count} classes. Numbers for each tile: {widths}.")
    if not np.isfinite(outputs[fitting[0]]).all():
        raise ModelError("bad_graph", "It gives NaN or infinity. Check the preprocessing.")
    return fitting[0], outputs[fitting[0]]


def _kind(scores: NDArray[Any], asked: ScoreKind | None) -> ScoreKind:
    in_range = bool(((scores >= 0) & (scores <= 1.001)).all())
    single = scores.shape[1] == 1
    sum_to_one = in_range and not single and np.allclose(scores.sum(1), 1, atol=0.02)
    if asked == "probabilities" and not (sum_to_one or (single and in_range)):
        raise UsageError("bad_scores", "Its scores are not probabilities that sum to 1. Are they --scores logits?")
    if asked == "logits" and sum_to_one:
        raise UsageError("bad_scores", "Its scores sum to 1, so they are probabilities, not logits.")
    if asked is None and in_range and not sum_to_one:
        raise UsageError("bad_scores", "Its scores lie in 0..1. Say what they are: --scores logits|probabilities.")
    return asked or ("probabilities" if sum_to_one else "logits")


def _last_layer_input(graph: onnx.GraphProto, output: str) -> str | None:
    makers = {name: node for node in graph.node if node.op_type != "Constant" for name in node.output}
    node = makers.get(output)
    while node and node.op_type in _AFTER_LAST_LAYER:
        sources = [makers[name] for name in node.input[: 2 if node.op_type == "Add" else 1] if name in makers]
        node = sources[0] if len(sources) == 1 else None
    if node is None or node.op_type not in ("Gemm", "MatMul") or node.input[0] not in makers:
        return None
    transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return None if transposed else str(node.input[0])
