"""The graph for a GPU: matrix products in float16. Normalisation, softmax and the residual sums stay in float32.

It reads the float32 graph's weights, which the runtime converts as it loads them, and so takes no space on the disk.
"""

import onnx
from onnx import TensorProto, helper

from histovote_train.weight_files import without_nodes

_PRODUCTS = {"Conv", "Gemm", "MatMul"}
_FOLLOWERS = {"Add", "Gelu", "Mul", "Relu", "Sigmoid"}
"""These run in float16 if all that they read, but for constants, is in float16 already."""
_RESHAPERS = {"Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
"""The same, but their inputs after the first are indices."""


def to_float16(source: onnx.ModelProto) -> onnx.ModelProto:
    model = without_nodes(source)
    nodes = model.graph.node
    constants = {tensor.name for tensor in source.graph.initializer}
    computed_in_half: set[str] = set()
    casts: set[str] = set()

    def in_float16(name: str) -> str:
        if name and name not in computed_in_half and name not in casts:
            casts.add(name)
            nodes.append(helper.make_node("Cast", [name], [f"{name}.float16"], to=TensorProto.FLOAT16))
        return name and f"{name}.float16"

    def cast_back(name: str) -> None:
        if name in computed_in_half and name not in casts:
            casts.add(name)
            nodes.append(helper.make_node("Cast", [f"{name}.float16"], [name], to=TensorProto.FLOAT))

    for original in source.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        values = node.input[:1] if node.op_type in _RESHAPERS else node.input[:]
        variables = set(values) - constants
        follows = node.op_type in _FOLLOWERS | _RESHAPERS and variables and variables <= computed_in_half
        if node.op_type in _PRODUCTS or follows:
            node.input[: len(values)] = [in_float16(name) for name in values]
            computed_in_half.update(node.output)
            node.output[:] = [f"{name}.float16" for name in node.output]
        else:
            for name in node.input:
                cast_back(name)
        nodes.append(node)
    for output in model.graph.output:
        cast_back(output.name)
    return model
