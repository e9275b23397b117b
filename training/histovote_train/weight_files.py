"""Reading and writing graphs whose weights lie in a file beside them. A graph itself can't hold more than 2 GB."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from histovote.registry.graphs import submessages

ALIGNMENT = 64


def read_weights(tensor: onnx.TensorProto, folder: Path) -> NDArray[Any]:
    """A tensor's values, from the graph or from its file in `folder`."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    place, dtype = ExternalDataInfo(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    values = np.fromfile(folder / place.location, dtype, int(np.prod(tensor.dims)), offset=place.offset or 0)
    return values.reshape(tensor.dims)


def append_weights(path: Path, name: str, values: NDArray[Any]) -> onnx.TensorProto:
    """Write the values at the end of a file of weights, and return the tensor that points to them."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % ALIGNMENT))
        offset = file.tell()
        file.write(values.tobytes())
    return external_tensor(name, values, path.name, offset)


def external_tensor(name: str, values: NDArray[Any], file: str, offset: int) -> onnx.TensorProto:
    """A tensor that points to these values in a file of weights."""
    place = {"location": file, "offset": offset, "length": values.nbytes}
    return onnx.TensorProto(
        name=name,
        dims=values.shape,
        data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=key, value=str(text)) for key, text in place.items()],
    )


def write_graph(model: onnx.ModelProto, path: Path) -> None:
    """Write a graph without its exporter's notes, which name files on the user's computer."""
    for part in submessages(model):
        for field in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    path.write_bytes(model.SerializeToString())


def without_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The start of a rewritten copy."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.ClearField("node")
    copy.graph.ClearField("value_info")
    return copy
