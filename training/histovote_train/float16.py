"""The graph for a GPU: convolutions or matrix products, and the light operations after them, in float16.

Reductions, softmax and layer normalisation stay in float32, since their sums could overflow. So do a transformer's
residual sums. Weights that lie in a file stay there, and the runtime converts them as it loads them.
"""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto

from histovote.runtime.graph_builder import GraphBuilder

_RESHAPERS = {"Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
"""Their inputs after the first are indices."""
_ELEMENTWISE = {"Add", "BatchNormalization", "Clip", "Gelu", "Mul", "Relu", "Sigmoid"}
_FOLLOWERS = {"AveragePool", "Concat", "MaxPool", *_ELEMENTWISE, *_RESHAPERS}
"""These run in float16 if all that they read, but for constants, was computed in it."""


def to_float16(source: GraphBuilder, operators: Collection[str], *, emulate: bool = False) -> GraphBuilder:
    """With `operators` in float16. With `emulate`, a graph that rounds the same tensors but computes in float32.

    Check that one. A GPU also sums in float32 and rounds each result, but a CPU skips the real graph's rounding.
    """
    graph = source.copy(nodes=False)
    halved: set[str] = set()
    computed: set[str] = set()

    def add_rounding(value: str, name: str) -> None:
        narrow = graph.add("Cast", value, named=None if emulate else f"{name}.float16", to=TensorProto.FLOAT16)
        if emulate:
            graph.add("Cast", narrow, named=f"{name}.float16", to=TensorProto.FLOAT)

    def half_of(name: str) -> str:
        if name in source.constants:
            with np.errstate(over="ignore"):
                rounded = source.constants[name].astype(np.float16)
            graph.constants[f"{name}.float16"] = rounded.astype(np.float32) if emulate else rounded
        elif name and name not in computed and name not in halved:
            add_rounding(name, name)
            halved.add(name)
        return name and f"{name}.float16"

    for original in source.nodes:
        values = original.input[:1] if original.op_type in _RESHAPERS else original.input[:]
        variables = {name for name in values if name and name not in source.constants and name not in source.stored}
        if not (
            original.op_type in operators or (original.op_type in _FOLLOWERS and variables and variables <= computed)
        ):
            graph.nodes.append(original)
            continue
        node = onnx.NodeProto()
        node.CopyFrom(original)
        node.input[: len(values)] = [half_of(name) for name in values]
        node.output[:] = [f"{name}.unrounded" if emulate else f"{name}.float16" for name in original.output]
        graph.nodes.append(node)
        computed.update(original.output)
        for name in original.output:
            if emulate:
                add_rounding(f"{name}.unrounded", name)
            graph.add("Cast", f"{name}.float16", named=name, to=TensorProto.FLOAT)  # Pruned, unless float32 is wanted.
    return graph.pruned()
