"""Measures the values that a graph's tensors take on sample tiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from histovote.arrays import Floats, Pixels
from histovote_train.export.draft import Draft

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


def measure_ranges(source: Draft, tensors: Collection[str], sample: Pixels) -> dict[str, Range]:
    """`tensors` are `[N,C,H,W]`. They are reduced inside the graph, since whole ones would take gigabytes."""
    draft = replace(source.without_nodes(), nodes=list(source.nodes), outputs=[])
    shapes = source.shapes()
    for name in tensors:
        outputs = [draft.add(reducer, [name], f"{name}.{reducer}", axes=[2, 3], keepdims=0) for reducer in _REDUCERS]
        # Where the size can't be inferred, the first pixels stand in for a grid.
        steps = np.maximum(np.array(shapes.get(name, ())[2:] or (0, 0), np.int64) // _GRID, 1)
        bounds = [steps // 2, steps * _GRID, np.array([2, 3], np.int64), steps]
        outputs.append(draft.add("Slice", [name, *bounds], f"{name}.grid"))
        draft.outputs += [helper.make_tensor_value_info(output, TensorProto.FLOAT, None) for output in outputs]
    values = draft.run(sample)

    def collect(name: str) -> Range:
        low, high, mean = (values[f"{name}.{reducer}"] for reducer in _REDUCERS)
        return Range(low, high, mean, np.moveaxis(values.pop(f"{name}.grid"), 1, -1).reshape(-1, low.shape[1]))

    return {name: collect(name) for name in tensors}
