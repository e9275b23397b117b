"""Static 8-bit quantisation: uint8 activations, and symmetric int8 weights with a scale for each output channel.

Convolutions, and the sums, pools and concatenations between them, become integer operators, and a ReLU or ReLU6
is left to the saturation of the operator before it. All else stays float32, such as the input's scaling and the head.
Two steps of Nagel et al. (arXiv:1906.04721) keep depthwise networks accurate at no cost: channels are brought to
like ranges, and the mean error of the rounded weights is taken out of the bias.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from histovote_train.export.draft import RUNTIME_DOMAIN, Array, Draft, attributes
from histovote_train.export.ranges import Range
from histovote_train.export.tidy import is_rectifier

_POOLS = ("MaxPool", "AveragePool")
_JOINS = ("Add", "Concat")
_SMALLEST_SCALE = 1e-8


@dataclass(frozen=True)
class Step:
    """A node that will run on integers."""

    node: onnx.NodeProto
    output: str
    """The node's own output, or that of the ReLU that it absorbs."""


def integer_steps(draft: Draft) -> list[Step]:
    """Every convolution, and each node of a known kind that reads only what integer nodes make."""
    readers = draft.readers()
    steps: dict[str, Step] = {}
    for node in draft.nodes:
        if node.op_type == "Conv":
            fits = all(name in draft.constants for name in node.input[1:]) and draft.constants[node.input[1]].ndim == 4
        elif node.op_type in (*_POOLS, "BatchNormalization"):
            fits = node.input[0] in steps
        else:
            fits = node.op_type in _JOINS and all(name in steps for name in node.input)
        if fits:
            after = readers[node.output[0]]
            absorbs = node.op_type != "MaxPool" and len(after) == 1 and is_rectifier(after[0], draft.constants)
            output = (after[0] if absorbs else node).output[0]
            steps[output] = Step(node, output)
    return list(steps.values())


def integer_tensors(steps: list[Step]) -> set[str]:
    """The tensors whose ranges `quantise` needs."""
    return {name for step in steps for name in (step.node.input[0], step.output)}


@dataclass(frozen=True)
class _Integers:
    """A uint8 tensor that stands for `(value - zero) * scale * gains[channel]`."""

    name: str
    scale: np.float32
    zero: np.uint8
    gains: Array

    @property
    def inputs(self) -> list[str | np.generic]:
        return [self.name, self.scale, self.zero]


def quantise(source: Draft, steps: list[Step], ranges: dict[str, Range], share: float) -> Draft:
    """The int8 graph. A tensor's range covers all its values in `share` of the sample's tiles."""
    draft = source.without_nodes()
    readers = source.readers()
    by_node = {step.node.output[0]: step for step in steps}
    absorbed = {step.output for step in steps} - set(by_node)
    integers: dict[str, _Integers] = {}

    def is_convolution(node: onnx.NodeProto) -> bool:
        return node.op_type in ("Conv", "BatchNormalization") and node.output[0] in by_node

    for node in source.nodes:
        if node.output[0] not in by_node:
            if node.output[0] not in absorbed:
                draft.nodes.append(node)
            continue
        name, output = node.input[0], by_node[node.output[0]].output
        if name not in integers:
            integers[name] = x = _choose_integers(name, ranges[name], share, equalise=False)
            draft.add("QuantizeLinear", [name, x.scale, x.zero], x.name)
        x = integers[name]
        # Only a convolution's weights can apply a gain to each channel, or undo it.
        y = _choose_integers(output, ranges[output], share, equalise=all(map(is_convolution, [node, *readers[output]])))
        if is_convolution(node):
            _add_convolution(draft, node, x, y, ranges[name].mean.mean(axis=0))
        elif node.op_type == "MaxPool":
            y = _Integers(y.name, x.scale, x.zero, x.gains)
            draft.add("MaxPool", [x.name], y.name, **attributes(node))
        else:
            operands = [value for each in node.input for value in integers[each].inputs]
            inputs = [y.scale, y.zero, *operands] if node.op_type == "Concat" else [*operands, y.scale, y.zero]
            draft.add(f"QLinear{node.op_type}", inputs, y.name, domain=RUNTIME_DOMAIN, **attributes(node))
        integers[output] = y
        # Pruned below, unless a float node reads it.
        draft.add("DequantizeLinear", y.inputs, output)
    return draft.pruned()


def _choose_integers(name: str, seen: Range, share: float, *, equalise: bool) -> _Integers:
    low = min(float(np.quantile(seen.low.min(axis=1), 1 - share)), 0.0)
    high = max(float(np.quantile(seen.high.max(axis=1), share)), 0.0)
    scale = max((high - low) / 255, _SMALLEST_SCALE)
    gains = np.ones(seen.low.shape[1])
    if equalise:
        used = np.maximum(seen.high.max(axis=0) / (high or np.inf), seen.low.min(axis=0) / (low or -np.inf))
        # Half way, on a log scale: a quiet channel keeps room for tiles unlike the sample.
        gains = np.sqrt(used.clip(1 / 64, 1))
    return _Integers(f"{name}.uint8", np.float32(scale), np.uint8(round(-low / scale)), gains)


def _add_convolution(draft: Draft, node: onnx.NodeProto, x: _Integers, y: _Integers, input_mean: Array) -> None:
    weights, bias, settings = _as_convolution(node, draft.constants)

    def for_each_weight(by_channel: Array) -> Array:
        groups = settings.get("group", 1)
        return np.repeat(by_channel.reshape(groups, -1), len(weights) // groups, axis=0)[..., None, None]

    weights = weights * for_each_weight(x.gains) / y.gains[:, None, None, None]
    bias = bias / y.gains
    # The second bound keeps the bias of a channel with next to no weights inside 32 bits.
    scales = np.maximum(_peaks(weights) / 127, np.abs(bias) / x.scale / 2**30)
    scales = np.maximum(scales, _SMALLEST_SCALE).astype(np.float32)
    rounded = np.rint(weights / scales[:, None, None, None])
    error = rounded * scales[:, None, None, None] - weights
    bias = bias - (error * for_each_weight(input_mean / x.gains)).sum(axis=(1, 2, 3))
    whole_bias = np.rint(bias / scales / x.scale).astype(np.int32)
    inputs = [*x.inputs, rounded.astype(np.int8), scales, np.int8(0), y.scale, y.zero, whole_bias]
    draft.add("QLinearConv", inputs, y.name, **settings)


def _peaks(weights: Array) -> Array:
    """For each filter, the largest weight, or sum of two neighbours, in the order in which the runtime reads them.

    Without VNNI, x86 adds two neighbouring products in 16 bits, which saturate. A pair of weights whose sum is at
    most 128 can't reach that limit, so every CPU gives the same answer at full speed, for a fraction of a bit.
    """
    filters = weights.transpose(0, 2, 3, 1).reshape(len(weights), -1)
    peaks: Array = np.abs(np.hstack([filters, filters[:, 1:] + filters[:, :-1]])).max(axis=1)
    return peaks


def _as_convolution(node: onnx.NodeProto, constants: dict[str, Array]) -> tuple[Array, Array, dict[str, int]]:
    """Weights, bias and attributes. A batch norm is a depthwise convolution of one pixel."""
    values = [constants[name].astype(np.float64) for name in node.input[1:]]
    if node.op_type == "Conv":
        return values[0], values[1] if len(values) > 1 else np.zeros(len(values[0])), attributes(node)
    gain, shift, mean, variance = values
    gain = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
    return gain[:, None, None, None], shift - mean * gain, {"group": len(gain)}
