"""The graph for a GPU: float16 from the first convolution to the last feature map, float32 before and after."""

import numpy as np
import onnx
from onnx import TensorProto

from histovote_train.export.draft import Draft, attributes

# These follow a float16 input into float16. Reductions are not among them, since their sums could overflow.
_FLOAT16_OPERATORS = {"Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "MaxPool", "Mul", "Relu", "Sigmoid"}


def to_float16(source: Draft, *, emulate: bool = False) -> Draft:
    """The float16 graph. With `emulate`, one that rounds the same tensors to float16 but computes in float32.

    A GPU also sums in float32 and rounds each result, whereas a CPU given the real graph skips the rounding.
    """
    draft = source.without_nodes()
    halves: dict[str, str] = {}
    computed: set[str] = set()

    def to_half(name: str, half: str) -> str:
        if not emulate:
            return draft.add("Cast", [name], half, to=TensorProto.FLOAT16)
        narrow = draft.add("Cast", [name], f"{half}.narrow", to=TensorProto.FLOAT16)
        return draft.add("Cast", [narrow], half, to=TensorProto.FLOAT)

    def half_of(name: str) -> str:
        if name and name not in halves:
            halves[name] = f"{name}.float16"
            if name in source.constants:
                draft.constants[halves[name]] = source.constants[name].astype(np.float16).astype(dtype)
            else:
                to_half(name, halves[name])
        return halves.get(name, name)

    def runs_in_half(node: onnx.NodeProto) -> bool:
        return node.op_type == "Conv" or (node.op_type in _FLOAT16_OPERATORS and not computed.isdisjoint(node.input))

    dtype = np.float32 if emulate else np.float16
    for node in source.nodes:
        if not runs_in_half(node):
            draft.nodes.append(node)
            continue
        output = node.output[0]
        half = halves[output] = f"{output}.float16"
        result = draft.add(
            node.op_type, [half_of(name) for name in node.input], half + "~" * emulate, **attributes(node)
        )
        if emulate:
            to_half(result, half)
        computed.add(output)
        # Pruned below, unless a float32 node reads it.
        draft.add("Cast", [half], output, to=TensorProto.FLOAT)
    return draft.pruned()
