"""An ONNX graph in a form that is easy to rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from histovote.arrays import Pixels
from histovote.runtime.cpu import CpuGraph, Outputs, run_graphs

OPSET = 17
IR_VERSION = 8
RUNTIME_DOMAIN = "com.microsoft"
"""ONNX Runtime's own operators: ONNX has an integer convolution, but no integer sum, mean or concatenation."""

Array = NDArray[Any]
Shape = tuple[int, ...]
"""0 stands for a length that isn't known."""


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@dataclass
class Draft:
    """Nodes in the order in which they run, and the constants that they read."""

    inputs: list[onnx.ValueInfoProto]
    outputs: list[onnx.ValueInfoProto]
    nodes: list[onnx.NodeProto]
    constants: dict[str, Array]

    @classmethod
    def read(cls, model: onnx.ModelProto) -> "Draft":
        graph = model.graph
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        return cls(list(graph.input), list(graph.output), list(graph.node), constants)

    def without_nodes(self) -> "Draft":
        """The start of a rewritten copy."""
        return Draft(self.inputs, self.outputs, [], dict(self.constants))

    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        """The nodes that read each tensor. Whoever takes a graph output counts as a reader of no known type."""
        readers = defaultdict(list, {output.name: [onnx.NodeProto()] for output in self.outputs})
        for node in self.nodes:
            for name in node.input:
                readers[name].append(node)
        return readers

    def shapes(self) -> dict[str, Shape]:
        """The shape of each tensor whose rank can be inferred."""
        graph = onnx.shape_inference.infer_shapes(self.model(), data_prop=True).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        shapes = {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
        return shapes | {name: value.shape for name, value in self.constants.items()}

    def add(self, operator: str, inputs: Sequence[str | Array | np.generic], output: str, /, **settings: Any) -> str:
        """Append a node and return its output's name. An input that is not a name becomes a constant."""
        names = []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}.{index}")
            if not isinstance(value, str):
                self.constants[names[-1]] = np.asarray(value)
        self.nodes.append(helper.make_node(operator, names, [output], **settings))
        return output

    def pruned(self) -> "Draft":
        """Without what no output depends on."""
        needed = {output.name for output in self.outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return Draft(self.inputs, self.outputs, nodes[::-1], constants)

    def model(self, tensors: Iterable[onnx.TensorProto] = ()) -> onnx.ModelProto:
        """The ONNX model. `tensors` are initialisers besides the constants."""
        draft = self.pruned()
        initialisers = [*(numpy_helper.from_array(value, name) for name, value in draft.constants.items()), *tensors]
        graph = helper.make_graph(draft.nodes, "member", draft.inputs, draft.outputs, initialisers)
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == RUNTIME_DOMAIN for node in draft.nodes):
            opsets.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="histovote")

    def run(self, tiles: Pixels, outputs: Sequence[str] | None = None) -> Outputs:
        """On the CPU, just as it would be served."""
        graph = CpuGraph(self.model().SerializeToString())
        return run_graphs([graph], tiles, outputs or graph.outputs)[0]
