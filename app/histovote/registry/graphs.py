"""Look inside ONNX files before the runtime does, since a graph can name other files for it to read."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from histovote.errors import ModelError
from histovote.model.card import AnyCard
from histovote.registry.disk import check_path
from histovote.runtime.graph_builder import submessages


def check_graphs(card: AnyCard, files: dict[str, Path]) -> None:
    """Refuse a version whose graphs would read anything but `files`, its own."""
    for file in card.graph_files:
        # The runtime picks its parser by the suffix, and its other format would get past these checks.
        if not file.endswith(".onnx"):
            raise ModelError("bad_graph", f"The graph {file} is not named *.onnx.")
        if file not in files:
            raise ModelError("missing_file", f"The card names {file}, which the version lacks.")
        for location, _ in external_tensors(read_graph(files[file])):
            if posixpath.join(posixpath.dirname(file), location) not in files:
                raise ModelError("missing_file", f"{file} keeps weights in {location!r}, which the version lacks.")


def read_graph(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file, leaving its external weights unread."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ModelError("bad_graph", f"{path.name} is not an ONNX file, or it is cut short.") from error
    if not model.graph.node:
        raise ModelError("bad_graph", f"{path.name} holds no ONNX graph.")
    if any(isinstance(part, onnx.NodeProto) and part.op_type == "EPContext" for part in submessages(model)):
        raise ModelError("bad_graph", f"{path.name} points to a network compiled for one device. Use the plain graph.")
    return model


def external_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Each tensor that is kept in another file, with that file's path from the graph's folder."""
    for part in submessages(model):
        if isinstance(part, onnx.TensorProto):
            for entry in part.external_data:
                if entry.key == "location":
                    location = str(entry.value).removeprefix("./")
                    check_path(location)
                    yield location, part
