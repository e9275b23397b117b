"""Building, rewriting and writing ONNX graphs. It imports onnx, which `predict` and `serve` start without."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper

from histovote.arrays import Pixels
from histovote.runtime.cpu import CpuGraph, Outputs, run_graphs

OPSET = 17
RUNTIME_DOMAIN = "com.microsoft"
"""ONNX Runtime's own operators: ONNX has an integer convolution, but no integer sum, mean or concatenation."""
LARGE = 256
"""Constants with fewer values stay inside their graph, where the runtime needs shapes and indices to be."""
_ALIGNMENT = 64

Array = NDArray[Any]
Dimensions = Sequence[int | str | None] | None


@dataclass
class GraphBuilder:
    """Nodes in the order in which they run, and the constants that they read."""

    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    stored: dict[str, onnx.TensorProto] = field(default_factory=dict)
    """Constants that lie in a file of weights, and are left there."""
    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    functions: Sequence[onnx.FunctionProto] = ()
    sparse: Sequence[onnx.SparseTensorProto] = ()
    prefix: str = ""
    """What the names that `add` chooses start with."""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, model: onnx.ModelProto, prefix: str = "") -> "GraphBuilder":
        """It shares the model's nodes, so changing a node changes both."""
        graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer if tensor.external_data}
        constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name not in stored}
        opsets = {each.domain if each.domain != "ai.onnx" else "": each.version for each in model.opset_import}
        taken = {*stored, *constants, *(name for node in graph.node for name in node.output)}
        parts = list(graph.input), list(graph.output), list(graph.node), constants, stored, opsets
        return cls(*parts, model.functions, graph.sparse_initializer, prefix, taken)

    def copy(self, *, nodes: bool = True) -> "GraphBuilder":
        """One to add to. Without `nodes`, it is the start of a rewritten graph."""
        copy = replace(self, inputs=list(self.inputs), outputs=list(self.outputs), constants=dict(self.constants))
        return replace(copy, nodes=list(self.nodes) if nodes else [])

    def input(self, name: str, shape: Dimensions, dtype: DTypeLike = np.float32, default: Array | None = None) -> str:
        """An input with a default need not be fed."""
        self.inputs.append(_declared(name, shape, dtype))
        if default is not None:
            self.constants[name] = default.astype(dtype)
        return name

    def output(self, name: str, value: str, shape: Dimensions = None) -> None:
        """Give `value` out under this name, in place of any output that has it."""
        if value != name:
            self.add("Identity", value, named=name)
        self.outputs = [*(each for each in self.outputs if each.name != name), _declared(name, shape, np.float32)]

    def add(self, operator: str, /, *inputs: str | ArrayLike, named: str | None = None, **settings: Any) -> str:
        """Append a node and return its output's name. An input that is no name is a constant, float64 as float32."""
        free = (f"{self.prefix}{operator}.{number}" for number in count(len(self.nodes)))
        output = named or next(name for name in free if name not in self.taken)
        self.taken.add(output)
        names = [value if isinstance(value, str) else f"{output}.{place}" for place, value in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                array = np.asarray(value)
                self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        self.nodes.append(helper.make_node(operator, names, [output], **settings))
        return output

    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        """The nodes that read each tensor. Whoever takes a graph output counts as a reader of no known type."""
        readers = defaultdict(list, {output.name: [onnx.NodeProto()] for output in self.outputs})
        for node in self.nodes:
            for name in node.input:
                readers[name].append(node)
        return readers

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor whose rank can be inferred. 0 stands for a length that isn't known."""
        graph = onnx.shape_inference.infer_shapes(self.model(), data_prop=True).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        shapes = {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
        return shapes | {name: value.shape for name, value in self.constants.items()}

    def pruned(self) -> "GraphBuilder":
        """Without the nodes and constants that no output depends on."""
        makers = {name: node for node in self.nodes for name in node.output if name}
        needed, waiting = set(), [output.name for output in self.outputs]
        while waiting:
            if (name := waiting.pop()) and name not in needed:
                needed.add(name)
                # The branches and loops within a node read tensors too.
                inner = submessages(makers[name]) if name in makers else ()
                waiting += (read for part in inner if isinstance(part, onnx.NodeProto) for read in part.input)
        needed |= {each.name for each in self.inputs}
        return replace(
            self,
            nodes=[node for node in self.nodes if needed.intersection(node.output)],
            constants={name: value for name, value in self.constants.items() if name in needed},
            stored={name: tensor for name, tensor in self.stored.items() if name in needed},
        )

    def model(self) -> onnx.ModelProto:
        """Without an exporter's notes, which name files on the user's computer."""
        kept = self.pruned()
        tensors = [*(numpy_helper.from_array(v, name) for name, v in kept.constants.items()), *kept.stored.values()]
        graph = helper.make_graph(kept.nodes, "graph", self.inputs, self.outputs, tensors)
        graph.sparse_initializer.extend(self.sparse)
        # Only the operator sets in use and the oldest format that will do, since a runtime refuses newer ones.
        parts = (part for whole in (*kept.nodes, *self.functions) for part in submessages(whole))
        used = {"", *(part.domain for part in parts if isinstance(part, onnx.NodeProto))} - {"ai.onnx"}
        opsets = [helper.make_opsetid(domain, self.opsets.get(domain, 1)) for domain in sorted(used)]
        oldest = max(8, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = helper.make_model(graph, opset_imports=opsets, functions=self.functions, ir_version=oldest)
        for part in submessages(model):
            for note in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
                part.ClearField(note)
        return model

    def write(self, path: Path, weights: str | None = None) -> None:
        """With `weights`, large constants go to a file of that name beside it. A graph can't hold more than 2 GB."""
        graph = store_weights([self], path.with_name(weights))[0] if weights else self
        path.write_bytes(graph.model().SerializeToString())

    def load(self) -> CpuGraph:
        """On the CPU, just as it would be served. It must have no stored constants."""
        return CpuGraph(self.model().SerializeToString())

    def run(self, tiles: Pixels, outputs: Sequence[str] | None = None) -> Outputs:
        return run_graphs([self.load()], tiles, outputs or [each.name for each in self.outputs])[0]


def store_weights(graphs: Sequence[GraphBuilder], path: Path) -> list[GraphBuilder]:
    """The graphs, with their large constants moved to the end of one file. Equal ones are written once."""
    offsets: dict[bytes, int] = {}

    def store(name: str, value: Array) -> onnx.TensorProto:
        data = np.ascontiguousarray(value).data
        if (key := hashlib.sha256(data).digest()) not in offsets:
            with path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[key] = file.tell()
                file.write(data)
        place = {"location": path.name, "offset": offsets[key], "length": value.nbytes}
        return onnx.TensorProto(
            name=name,
            dims=value.shape,
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key=key, value=str(text)) for key, text in place.items()],
        )

    moved = [graph.pruned() for graph in graphs]
    for graph in moved:
        for name, value in list(graph.constants.items()):
            if value.size >= LARGE and value.dtype.isbuiltin == 1 and value.dtype.kind in "fiu":
                graph.stored[name] = store(name, graph.constants.pop(name))
    return moved


def stored_values(tensor: onnx.TensorProto, path: Path) -> Array:
    """A stored constant, mapped from its file, `path`, and so in no need of memory."""
    offset = onnx.external_data_helper.ExternalDataInfo(tensor).offset or 0
    return np.asarray(np.memmap(path, helper.tensor_dtype_to_np_dtype(tensor.data_type), "r", offset, (*tensor.dims,)))


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    """Give some tensors other names, wherever they are made, read or declared."""
    for part in submessages(model.graph):
        if isinstance(part, onnx.NodeProto):
            part.input[:] = [names.get(name, name) for name in part.input]
            part.output[:] = [names.get(name, name) for name in part.output]
        elif isinstance(part, onnx.ValueInfoProto | onnx.TensorProto) and part.name in names:
            part.name = names[part.name]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def submessages(message: Message) -> Iterator[Message]:
    """Every message within this one. Tensors also lie in attributes, branches, functions and sparse weights."""
    yield message
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its bytes.
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from submessages(child)


def _declared(name: str, shape: Dimensions, dtype: DTypeLike) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
