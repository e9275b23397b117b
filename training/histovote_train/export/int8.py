"""Static 8-bit quantisation of a CNN: uint8 activations, and symmetric int8 weights with a step for each filter.

Convolutions, and the sums, pools and concatenations between them, become integer operators. All else stays float32,
such as the input's scaling and the head. ONNX Runtime's own quantiser moves a MobileNet's answers too far for it to be
served in int8 (benchmarks.int8).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from histovote.arrays import Floats, Pixels
from histovote.runtime.graph_builder import RUNTIME_DOMAIN, Array, GraphBuilder, attributes
from histovote_train.export.conversion import is_rectifier
from histovote_train.rounding import round_filters, weight_steps

_REDUCERS = ("ReduceMin", "ReduceMax", "ReduceMean")
_GRID = 3


@dataclass(frozen=True)
class Range:
    """What one tensor held. The first three are `[N,C]`: for each tile and channel."""

    low: Floats
    high: Floats
    mean: Floats
    pixels: Floats
    """`[n,C]`: a grid of a few pixels from each tile."""


def measure_ranges(source: GraphBuilder, tensors: Collection[str], sample: Pixels) -> dict[str, Range]:
    """`tensors` are `[N,C,H,W]`. They are reduced inside the graph, since whole ones would take gigabytes."""
    graph, shapes = replace(source.copy(), outputs=[]), source.shapes()
    for name in tensors:
        outputs = [graph.add(each, name, named=f"{name}.{each}", axes=[2, 3], keepdims=0) for each in _REDUCERS]
        # Where the size can't be inferred, the first pixels stand in for a grid.
        steps = np.maximum(np.array(shapes.get(name, ())[2:] or (0, 0), np.int64) // _GRID, 1)
        bounds = [steps // 2, steps * _GRID, np.array([2, 3], np.int64), steps]
        outputs.append(graph.add("Slice", name, *bounds, named=f"{name}.grid"))
        for output in outputs:
            graph.output(output, output)
    values = graph.run(sample)

    def collect(name: str) -> Range:
        low, high, mean = (values[f"{name}.{reducer}"] for reducer in _REDUCERS)
        return Range(low, high, mean, np.moveaxis(values.pop(f"{name}.grid"), 1, -1).reshape(-1, low.shape[1]))

    return {name: collect(name) for name in tensors}


CONVOLUTIONS = ("Conv", "BatchNormalization")
_POOLS = ("MaxPool", "AveragePool")
_JOINS = ("Add", "Concat")

EVENNESS = 0.7
"""How far channels are brought to like ranges, on a log scale. A quiet one keeps room for tiles unlike the sample."""


@dataclass(frozen=True)
class Step:
    """A node that will run on integers."""

    node: onnx.NodeProto
    rectifier: onnx.NodeProto | None
    """The ReLU or ReLU6 after it, which is left to uint8's saturation."""

    @property
    def output(self) -> str:
        return str((self.rectifier or self.node).output[0])


def integer_steps(graph: GraphBuilder) -> list[Step]:
    """Every convolution, and each node of a known kind that reads only what integer nodes make."""
    readers = graph.readers()
    steps: dict[str, Step] = {}
    for node in graph.nodes:
        if node.op_type == "Conv":
            fits = all(name in graph.constants for name in node.input[1:]) and graph.constants[node.input[1]].ndim == 4
        elif node.op_type in (*_POOLS, "BatchNormalization"):
            fits = node.input[0] in steps
        else:
            fits = node.op_type in _JOINS and all(name in steps for name in node.input)
        if fits:
            after = readers[node.output[0]]
            absorbs = node.op_type != "MaxPool" and len(after) == 1 and is_rectifier(after[0], graph.constants)
            step = Step(node, after[0] if absorbs else None)
            steps[step.output] = step
    return list(steps.values())


def channel_gains(steps: list[Step], ranges: dict[str, Range]) -> dict[str, Array]:
    """What each channel of each tensor is divided by, so that a few loud ones don't take all 256 levels.

    The convolutions on either side absorb the gains (Nagel et al., arXiv:1906.04721). Sums and pools can't, so the
    tensors that they link have the same ones.
    """
    groups = {name: {name} for name in ranges}
    for step in steps:
        if step.node.op_type not in CONVOLUTIONS:
            linked = set().union(*(groups[name] for name in (*step.node.input, step.output)))
            groups |= dict.fromkeys(linked, linked)

    makers = {step.output: step for step in steps}

    def is_free(name: str, alone: bool) -> bool:
        if (step := makers.get(name)) is None or step.node.op_type == "Concat":
            return False
        # Saturation stands in for a ceiling only while no channel's range passes it, which holds for a lone tensor.
        return alone or step.rectifier is None or step.rectifier.op_type == "Relu"

    gains = {}
    for name, group in groups.items():
        gains[name] = np.ones(ranges[name].low.shape[1])
        widths = {ranges[each].low.shape[1] for each in group}
        if len(widths) == 1 and all(is_free(each, len(group) == 1) for each in group):
            peaks = np.max([np.maximum(ranges[each].high, -ranges[each].low).max(axis=0) for each in group], axis=0)
            gains[name] = (peaks / (peaks.max() or 1)).clip(1 / 64, 1).astype(np.float64) ** EVENNESS
    return gains


_SMALLEST_SCALE = 1e-8


@dataclass(frozen=True)
class _Integers:
    """A uint8 tensor that stands for `(value - zero) * scale`, times its channel's gain."""

    name: str
    scale: np.float32
    zero: np.uint8

    @property
    def inputs(self) -> list[str | np.generic]:
        return [self.name, self.scale, self.zero]


@dataclass(frozen=True)
class _Filters:
    """A convolution with its weights rounded."""

    weights: Array
    steps: Array
    bias: Array
    settings: dict[str, Any]


class Quantiser:
    """Measures a graph on sample tiles and rounds its weights, once. It then makes int8 graphs of any range."""

    def __init__(self, source: GraphBuilder, steps: list[Step], sample: Pixels) -> None:
        self._source = source
        self._steps = {step.node.output[0]: step for step in steps}
        tensors = sorted({name for step in steps for name in (step.node.input[0], step.output)})
        self._ranges = measure_ranges(source, tensors, sample)
        self._gains = channel_gains(steps, self._ranges)
        self._filters = {step.output: self._round(step) for step in steps if step.node.op_type in CONVOLUTIONS}

    def graph(self, share: float) -> GraphBuilder:
        """The int8 graph in which a tensor's range covers all its values in `share` of the sample's tiles."""
        graph = self._source.copy(nodes=False)
        absorbed = {step.output for step in self._steps.values() if step.rectifier}
        integers: dict[str, _Integers] = {}
        for node in self._source.nodes:
            if step := self._steps.get(node.output[0]):
                if node.input[0] not in integers:
                    x = integers[node.input[0]] = self._integers(node.input[0], share)
                    graph.add("QuantizeLinear", node.input[0], x.scale, x.zero, named=x.name)
                y = integers[step.output] = self._add_step(graph, step, integers, self._integers(step.output, share))
                self._add_floats(graph, y, step.output)
            elif node.output[0] not in absorbed:
                graph.nodes.append(node)
        return graph.pruned()

    def _integers(self, name: str, share: float) -> _Integers:
        seen, gains = self._ranges[name], self._gains[name]
        low = min(float(np.quantile((seen.low / gains).min(axis=1), 1 - share)), 0.0)
        high = max(float(np.quantile((seen.high / gains).max(axis=1), share)), 0.0)
        scale = max((high - low) / 255, _SMALLEST_SCALE)
        return _Integers(f"{name}.uint8", np.float32(scale), np.uint8(round(-low / scale)))

    def _add_step(self, graph: GraphBuilder, step: Step, integers: dict[str, _Integers], y: _Integers) -> _Integers:
        node, x = step.node, integers[step.node.input[0]]
        if node.op_type == "MaxPool":
            return _Integers(graph.add("MaxPool", x.name, named=y.name, **attributes(node)), x.scale, x.zero)
        if filters := self._filters.get(step.output):
            bias = np.rint(filters.bias / filters.steps / x.scale).clip(-(2**30), 2**30).astype(np.int32)
            weights = filters.weights, filters.steps, np.int8(0)
            graph.add("QLinearConv", *x.inputs, *weights, y.scale, y.zero, bias, named=y.name, **filters.settings)
        else:
            operands = [value for name in node.input for value in integers[name].inputs]
            inputs = [y.scale, y.zero, *operands] if node.op_type == "Concat" else [*operands, y.scale, y.zero]
            graph.add(f"QLinear{node.op_type}", *inputs, named=y.name, domain=RUNTIME_DOMAIN, **attributes(node))
        return y

    def _add_floats(self, graph: GraphBuilder, y: _Integers, name: str) -> None:
        """The way back to float32, which is pruned unless a float node reads it."""
        gains = self._gains[name].astype(np.float32)
        scaled = (gains != 1).any()
        floats = graph.add("DequantizeLinear", *y.inputs, named=f"{name}.even" if scaled else name)
        if scaled:
            graph.add("Mul", floats, gains[:, None, None], named=name)

    def _round(self, step: Step) -> _Filters:
        weights, bias, settings = _as_convolution(step.node, self._source.constants)
        seen = self._ranges[step.node.input[0]]
        before, after = self._gains[step.node.input[0]], self._gains[step.output]
        groups, channels = settings.get("group", 1), weights.shape[1]

        def for_each_weight(by_channel: Array) -> Array:
            return np.repeat(by_channel.reshape(groups, channels), len(weights) // groups, axis=0)[..., None, None]

        weights = weights * for_each_weight(before) / after[:, None, None, None]
        bias = bias / after
        # The second bound keeps the bias of a filter with next to no weights inside 32 bits.
        finest_input = self._integers(step.node.input[0], 0.5).scale
        steps = np.maximum(weight_steps(weights), np.abs(bias) / finest_input / 2**30)
        steps = np.maximum(steps, _SMALLEST_SCALE).astype(np.float32)[:, None, None, None]
        centred = (seen.pixels - seen.pixels.mean(axis=0)) / before
        rounded = round_filters(weights / steps, centred.T @ centred if groups == 1 else np.eye(channels))
        # What the rounding adds to the output on average comes off the bias.
        drift = (rounded * steps - weights) * for_each_weight(seen.mean.mean(axis=0) / before)
        return _Filters(rounded, steps.ravel(), bias - drift.sum(axis=(1, 2, 3)), settings)


def _as_convolution(node: onnx.NodeProto, constants: dict[str, Array]) -> tuple[Array, Array, dict[str, Any]]:
    """Weights, bias and attributes. A batch norm is a depthwise convolution of one pixel."""
    values = [constants[name].astype(np.float64) for name in node.input[1:]]
    if node.op_type == "Conv":
        return values[0], values[1] if len(values) > 1 else np.zeros(len(values[0])), attributes(node)
    gain, shift, mean, variance = values
    gain = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
    return gain[:, None, None, None], shift - mean * gain, {"group": len(gain)}
