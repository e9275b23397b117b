"""Measures the values that a graph's tensors take on sample tiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from onnx import TensorProto, helper

from histovote.arrays import Floats, Pixels
from histovote_train.export.draft import Draft

_REDUCERS = ("ReduceMin", "ReduceMax", "ReduceMean")


@dataclass(frozen=True)
class Range:
    """Of one tensor, for each tile and channel: `[N,C]`."""

    low: Floats
    high: Floats
    mean: Floats


def measure_ranges(source: Draft, tensors: Collection[str], sample: Pixels) -> dict[str, Range]:
    """`tensors` are `[N,C,H,W]`. They are reduced inside the graph, so memory doesn't grow with the sample."""
    draft = replace(source.without_nodes(), nodes=list(source.nodes), outputs=[])
    for name in tensors:
        for reducer in _REDUCERS:
            reduced = draft.add(reducer, [name], f"{name}.{reducer}", axes=[2, 3], keepdims=0)
            draft.outputs.append(helper.make_tensor_value_info(reduced, TensorProto.FLOAT, None))
    values = draft.run(sample)
    return {name: Range(*(values[f"{name}.{reducer}"] for reducer in _REDUCERS)) for name in tensors}
