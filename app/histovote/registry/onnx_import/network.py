"""Load an ONNX file made elsewhere, and work out how to feed it."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from histovote.errors import ModelError, UsageError
from histovote.registry.disk import reading
from histovote.registry.graphs import external_tensors, read_graph
from histovote.registry.onnx_import.settings import PREPROCESSING, ImportSettings, Preprocessing

MAX_BYTES = 2_000_000_000
"""The graph with its weights. Protocol buffers end at 2 GiB."""
MAX_BATCH = 1024

_PIXEL_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT8)


@dataclass(frozen=True)
class OnnxNetwork:
    """An imported graph, and how to feed it."""

    model: onnx.ModelProto
    input: onnx.ValueInfoProto
    channels_first: bool
    batch: int | None
    """The batch size that it insists on."""
    tile_size: int
    preprocessing: Preprocessing


def load_network(path: Path, settings: ImportSettings) -> OnnxNetwork:
    with reading(str(path)):
        return describe_network(_load_with_weights(path), settings.tile_size, settings.preprocessing)


def describe_network(
    model: onnx.ModelProto, tile_size: int | None, preprocessing: Preprocessing | None, usual_size: int | None = None
) -> OnnxNetwork:
    """`usual_size` is for a graph that takes images of any size, if no `tile_size` is asked for."""
    if any(map(_is_training, model.graph.node)):
        raise ModelError("bad_graph", "It was exported in training mode. Export it again, in PyTorch after .eval().")
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ModelError("bad_graph", f"It takes {[value.name for value in inputs]}, not one batch of images.")
    tensor = inputs[0].type.tensor_type
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    if len(shape) != 4 or 3 not in (shape[1], shape[3]) or tensor.elem_type not in _PIXEL_TYPES:
        found = onnx.helper.printable_value_info(inputs[0])
        raise ModelError("bad_graph", f"It takes {found}, not RGB as float or uint8 [N,3,H,W] or [N,H,W,3].")
    if (shape[0] or 1) > MAX_BATCH:
        raise ModelError("bad_graph", f"Its batch size is fixed at {shape[0]:,}. The limit is {MAX_BATCH:,}.")
    channels_first = shape[1] == 3
    return OnnxNetwork(
        model=model,
        input=inputs[0],
        channels_first=channels_first,
        batch=shape[0],
        tile_size=_tile_size(shape[2:] if channels_first else shape[1:3], tile_size, usual_size),
        preprocessing=_preprocessing(tensor.elem_type, preprocessing),
    )


def _is_training(node: onnx.NodeProto) -> bool:
    """Batch normalisation has further outputs only when it uses the batch's own statistics."""
    return node.op_type == "BatchNormalization" and len(node.output) > 1


def _load_with_weights(path: Path) -> onnx.ModelProto:
    total = path.stat().st_size
    _check_size(total)
    model = read_graph(path)
    tensors = list(external_tensors(model))
    for location, tensor in tensors:
        file = weights_file(path, location)
        length = {entry.key: entry.value for entry in tensor.external_data}.get("length", "")
        total += int(length) if length.isdecimal() and int(length) else file.stat().st_size
    _check_size(total)
    try:
        for _, tensor in tensors:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ModelError("bad_graph", f"Its weights can't be read: {error}") from error
    return model


def weights_file(graph: Path, location: str) -> Path:
    file = graph.parent / location
    if file.resolve() != graph.parent.resolve() / location or not file.is_file():
        raise ModelError("bad_path", f"Its weights, {location!r}, must lie beside it as a plain file, not a link.")
    return file


def _check_size(total: int) -> None:
    if total > MAX_BYTES:
        raise ModelError("graph_too_large", f"With its weights it has {total:,} bytes. The limit is {MAX_BYTES:,}.")


def _tile_size(sides: list[int | None], asked: int | None, usual: int | None) -> int:
    sizes = {side for side in (*sides, asked) if side}
    if not sizes and usual:
        return usual
    if not sizes:
        raise UsageError("bad_tile_size", "It takes images of any size. Give the one it was trained at: --tile-size.")
    if len(sizes) > 1:
        square = f"{asked} x {asked}" if asked else "square"
        raise UsageError("bad_tile_size", f"It takes {sides[0]} x {sides[1]} pixels, not {square} tiles.")
    if not 8 <= (size := sizes.pop()) <= 4096:
        raise UsageError("bad_tile_size", f"A tile's side must be 8 to 4,096 pixels, not {size:,}.")
    return size


def _preprocessing(pixel_type: int, asked: Preprocessing | None) -> Preprocessing:
    if pixel_type != onnx.TensorProto.UINT8:
        if asked is None:
            raise UsageError(
                "bad_preprocessing",
                "It takes floats, and a wrong scale would give wrong answers without a sign. Say how its training "
                f"scaled pixels: --preprocess {'|'.join(PREPROCESSING)}, or --mean and --std.",
            )
        return asked
    if asked not in (None, PREPROCESSING["raw"], Preprocessing(divisor=1, bgr=True)):
        raise UsageError("bad_preprocessing", "It takes uint8 pixels, so it scales them itself. Use --preprocess raw.")
    return asked or PREPROCESSING["raw"]
