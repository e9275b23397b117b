"""Decides which nodes of a graph run on integers, and evens out their channels."""

from dataclasses import dataclass

import numpy as np
import onnx

from histovote_train.export.draft import Array, Draft
from histovote_train.export.int8.ranges import Range
from histovote_train.export.node_fusion import is_rectifier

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
            step = Step(node, after[0] if absorbs else None)
            steps[step.output] = step
    return list(steps.values())


def integer_tensors(steps: list[Step]) -> list[str]:
    return sorted({name for step in steps for name in (step.node.input[0], step.output)})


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
