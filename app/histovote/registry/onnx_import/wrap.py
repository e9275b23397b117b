"""Wrap an imported network in a graph that takes uint8 tiles, in batches of any size."""

from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper, numpy_helper

from histovote.errors import ModelError
from histovote.registry.graphs import submessages
from histovote.registry.onnx_import.network import OnnxNetwork
from histovote.registry.onnx_import.outputs import ClassScores

_INNER = "foreign/"
_OLDEST_OPSET = 11
"""The nodes added here mean the same in every opset from this one on."""


class GraphBuilder:
    """Adds nodes to a graph, with a NumPy array wherever a constant goes."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph

    def __call__(self, op: str, *inputs: Any, named: str | None = None, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = named or f"{self.graph.name}/{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        return self("Constant", value=numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8")))


def wrap(network: OnnxNetwork, original: ClassScores, *, looped: bool) -> onnx.ModelProto:
    """A member's graph."""
    wanted = {original.output: original.scores.shape[1]}
    if original.features:
        wanted[original.features] = original.feature_count
    model, add, rows = wrap_outputs(network, wanted, looped=looped)
    add("Identity", _probabilities(add, rows[0], original), named="probabilities")
    model.graph.output.append(_rows("probabilities", "N", max(2, wanted[original.output])))
    if original.features:
        add("Identity", rows[1], named="features")
        model.graph.output.append(_rows("features", "N", original.feature_count))
    return model


def wrap_outputs(
    network: OnnxNetwork, wanted: dict[str, int], *, looped: bool
) -> tuple[onnx.ModelProto, GraphBuilder, list[str]]:
    """A graph with no outputs yet, from `tiles` to each of the network's `wanted` tensors as `[N,width]`.

    `looped` feeds the network batches of its fixed size. Otherwise it is given the whole batch.
    """
    model = _renamed(network.model)
    graph, size = model.graph, network.tile_size
    inner = list(graph.node)
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.name = "wrapper"
    graph.input.append(helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["N", size, size, 3]))
    add = GraphBuilder(graph)
    rows = _loop(add, network, inner, wanted) if looped else _run_once(add, "tiles", network, inner, wanted)
    return model, add, rows


def _renamed(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in a recent enough opset, whose names can't meet ours."""
    opset = max((entry.version for entry in original.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    model = onnx.ModelProto()
    try:
        old = opset < _OLDEST_OPSET
        model.CopyFrom(onnx.version_converter.convert_version(original, _OLDEST_OPSET) if old else original)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError("bad_graph", f"Opset {opset} is too old. Export it in {_OLDEST_OPSET} or later.") from error
    model.ir_version = max(model.ir_version, 6)
    for part in submessages(model.graph):
        if isinstance(part, onnx.NodeProto):
            part.input[:] = [name and _INNER + name for name in part.input]
            part.output[:] = [name and _INNER + name for name in part.output]
        elif isinstance(part, onnx.ValueInfoProto | onnx.TensorProto) and part.name:
            part.name = _INNER + part.name
    return model


def _run_once(
    add: GraphBuilder, tiles: str, network: OnnxNetwork, inner: list[onnx.NodeProto], wanted: dict[str, int]
) -> list[str]:
    steps = network.preprocessing
    pixels = add("Transpose", tiles, perm=[0, 3, 1, 2]) if network.channels_first else tiles
    if steps.bgr:
        pixels = add("Gather", pixels, [2, 1, 0], axis=1 if network.channels_first else 3)
    shape = (3, 1, 1) if network.channels_first else (3,)
    mean, std = (np.array(values, float).reshape(shape) for values in (steps.mean, steps.std))
    pixel_type = network.input.type.tensor_type.elem_type
    if pixel_type != TensorProto.UINT8:
        pixels = add("Cast", pixels, to=TensorProto.FLOAT)
        pixels = add("Sub", add("Mul", pixels, 1 / (steps.divisor * std)), mean / std)
    add("Cast", pixels, to=pixel_type, named=_INNER + network.input.name)
    add.graph.node.extend(inner)
    return [add("Reshape", add("Cast", _INNER + name, to=TensorProto.FLOAT), [-1, n]) for name, n in wanted.items()]


def _loop(add: GraphBuilder, network: OnnxNetwork, inner: list[onnx.NodeProto], wanted: dict[str, int]) -> list[str]:
    """Fill up the last batch with copies of the first tile, scan over the batches, and drop the copies' answers."""
    batch, size = network.batch or 1, network.tile_size
    body = onnx.GraphProto(name="batch")
    body.input.append(helper.make_tensor_value_info("batch/tiles", TensorProto.UINT8, [batch, size, size, 3]))
    rows = _run_once(GraphBuilder(body), "batch/tiles", network, inner, wanted)
    body.output.extend(_rows(name, batch, width) for name, width in zip(rows, wanted.values(), strict=True))

    count = add("Slice", add("Shape", "tiles"), [0], [1])
    spare = add("Mod", add("Neg", count), [batch])
    copies = add("Gather", "tiles", add("Expand", [0], spare), axis=0)
    batches = add("Reshape", add("Concat", "tiles", copies, axis=0), [-1, batch, size, size, 3])
    scanned = {f"{name}/all": width for name, width in zip(rows, wanted.values(), strict=True)}
    add.graph.node.append(helper.make_node("Scan", [batches], list(scanned), body=body, num_scan_inputs=1))
    return [add("Slice", add("Reshape", name, [-1, width]), [0], count) for name, width in scanned.items()]


def _probabilities(add: GraphBuilder, scores: str, original: ClassScores) -> str:
    width = original.scores.shape[1]
    if width == 1:
        second = add("Sigmoid", scores) if original.kind == "logits" else add("Clip", scores, 0.0, 1.0)
        return add("Concat", add("Sub", [1.0], second), second, axis=1)
    if original.kind == "logits":
        return add("Softmax", scores, axis=1)
    # A half-precision or quantised softmax sums to 1 only roughly.
    return add("Div", scores, add("MatMul", scores, np.ones((width, 1))))


def _rows(name: str, count: int | str, width: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [count, width])
