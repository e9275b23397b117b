"""Static 8-bit quantisation: uint8 activations, and symmetric int8 weights with a step for each filter.

Convolutions, and the sums, pools and concatenations between them, become integer operators. All else stays float32,
such as the input's scaling and the head.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from histovote.arrays import Pixels
from histovote_train.export.draft import RUNTIME_DOMAIN, Array, Draft, attributes
from histovote_train.export.int8.ranges import measure_ranges
from histovote_train.export.int8.rounding import round_filters, weight_steps
from histovote_train.export.int8.steps import CONVOLUTIONS, Step, channel_gains, integer_tensors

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

    def __init__(self, source: Draft, steps: list[Step], sample: Pixels) -> None:
        self._source = source
        self._steps = {step.node.output[0]: step for step in steps}
        self._ranges = measure_ranges(source, integer_tensors(steps), sample)
        self._gains = channel_gains(steps, self._ranges)
        self._filters = {step.output: self._round(step) for step in steps if step.node.op_type in CONVOLUTIONS}

    def graph(self, share: float) -> Draft:
        """The int8 graph in which a tensor's range covers all its values in `share` of the sample's tiles."""
        draft = self._source.without_nodes()
        absorbed = {step.output for step in self._steps.values() if step.rectifier}
        integers: dict[str, _Integers] = {}
        for node in self._source.nodes:
            if step := self._steps.get(node.output[0]):
                if node.input[0] not in integers:
                    x = integers[node.input[0]] = self._integers(node.input[0], share)
                    draft.add("QuantizeLinear", [node.input[0], x.scale, x.zero], x.name)
                y = integers[step.output] = self._add_step(draft, step, integers, self._integers(step.output, share))
                self._add_floats(draft, y, step.output)
            elif node.output[0] not in absorbed:
                draft.nodes.append(node)
        return draft.pruned()

    def _integers(self, name: str, share: float) -> _Integers:
        seen, gains = self._ranges[name], self._gains[name]
        low = min(float(np.quantile((seen.low / gains).min(axis=1), 1 - share)), 0.0)
        high = max(float(np.quantile((seen.high / gains).max(axis=1), share)), 0.0)
        scale = max((high - low) / 255, _SMALLEST_SCALE)
        return _Integers(f"{name}.uint8", np.float32(scale), np.uint8(round(-low / scale)))

    def _add_step(self, draft: Draft, step: Step, integers: dict[str, _Integers], y: _Integers) -> _Integers:
        node, x = step.node, integers[step.node.input[0]]
        if node.op_type == "MaxPool":
            return _Integers(draft.add("MaxPool", [x.name], y.name, **attributes(node)), x.scale, x.zero)
        if filters := self._filters.get(step.output):
            bias = np.rint(filters.bias / filters.steps / x.scale).clip(-(2**30), 2**30).astype(np.int32)
            weights = filters.weights, filters.steps, np.int8(0)
            draft.add("QLinearConv", [*x.inputs, *weights, y.scale, y.zero, bias], y.name, **filters.settings)
        else:
            operands = [value for name in node.input for value in integers[name].inputs]
            inputs = [y.scale, y.zero, *operands] if node.op_type == "Concat" else [*operands, y.scale, y.zero]
            draft.add(f"QLinear{node.op_type}", inputs, y.name, domain=RUNTIME_DOMAIN, **attributes(node))
        return y

    def _add_floats(self, draft: Draft, y: _Integers, name: str) -> None:
        """The way back to float32, which is pruned unless a float node reads it."""
        gains = self._gains[name].astype(np.float32)
        if (gains == 1).all():
            draft.add("DequantizeLinear", y.inputs, name)
        else:
            draft.add("Mul", [draft.add("DequantizeLinear", y.inputs, f"{name}.even"), gains[:, None, None]], name)

    def _round(self, step: Step) -> _Filters:
        weights, bias, settings = _as_convolution(step.node, self._source.constants)
        seen, before, after = (
            self._ranges[step.node.input[0]],
            self._gains[step.node.input[0]],
            self._gains[step.output],
        )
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
