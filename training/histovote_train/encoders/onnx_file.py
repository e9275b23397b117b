"""An ONNX file as a source. It is wrapped to take uint8 tiles and to give `embedding`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from histovote.arrays import Floats, Pixels
from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.registry.disk import reading
from histovote.registry.graphs import external_tensors, read_graph
from histovote.registry.onnx_import.network import OnnxNetwork, describe_network, weights_file
from histovote.registry.onnx_import.outputs import run_network
from histovote.registry.onnx_import.wrap import GraphBuilder, wrap_outputs
from histovote.registry.version import runtime_errors
from histovote.runtime.cpu import CpuGraph
from histovote_train.encoders.conversion import FLOAT32_GRAPH, FLOAT32_WEIGHTS, Conversion, count_prefix_tokens
from histovote_train.encoders.options import DEFAULT_SIZE, EncoderOptions, Pooling
from histovote_train.encoders.presets import get_preset
from histovote_train.encoders.tiles import check_tiles
from histovote_train.weight_files import append_weights, read_weights, write_graph

_SMALL = 128
"""Tensors of fewer values stay in the graph: the runtime needs shapes and indices there."""


def convert_onnx(source: str, folder: Path, options: EncoderOptions) -> Conversion:
    path = Path(source).expanduser()
    try:
        return _convert(path, folder, options)
    except HistovoteError as error:
        raise type(error)(error.code, f"Can't add {path}. {error.message}") from error


def _convert(path: Path, folder: Path, options: EncoderOptions) -> Conversion:
    preset = get_preset(options.preset) if options.preset else None
    with reading("it"):
        model = read_graph(path)
    preprocessing = options.preprocessing or (preset.preprocessing if preset else None)
    network = describe_network(model, options.input_size, preprocessing, DEFAULT_SIZE)
    tiles = check_tiles(network.tile_size, options.tiles, with_tissue=False)
    _move_weights(model, path, folder / FLOAT32_WEIGHTS)
    write_graph(model, graph_path := folder / FLOAT32_GRAPH)
    with runtime_errors("it"):
        outputs = run_network(network, CpuGraph(graph_path), tiles)
    output = _choose_output(outputs, options.output)
    pooling = options.pooling or (preset.pooling if preset else None)
    embeddings = _pool(outputs[output], pooling, network.channels_first)
    shapes = {name: outputs[name].shape[1:] for name in (output, "pooled", "feature_map") if name in outputs}
    for looped in (False, True):  # As for a classifier: a loop serves a network whose batch size is fixed.
        write_graph(_wrap(network, shapes, pooling, looped), graph_path)
        if _takes_any_batch(graph_path, tiles[:3], embeddings[:3]):
            break
    return Conversion(path.name, "an ONNX graph", preset.licence if preset else None, tiles, embeddings)


def _move_weights(model: onnx.ModelProto, source: Path, target: Path) -> None:
    """Gather the weights, from the graph and from its own files, into one file."""
    external = list(external_tensors(model))
    for location, _ in external:
        weights_file(source, location)
    inline = [tensor for tensor in model.graph.initializer if not tensor.external_data]
    for tensor in [*inline, *(tensor for _, tensor in external)]:
        try:
            with reading("its weights"):
                values = read_weights(tensor, source.parent)
        except ValueError as error:
            raise ModelError("bad_graph", "Its weights are cut short. Copy them again.") from error
        if values.size >= _SMALL and values.dtype.isbuiltin == 1 and values.dtype.kind in "fiu":
            tensor.CopyFrom(append_weights(target, tensor.name, values))
        elif tensor.external_data:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))


def _choose_output(outputs: dict[str, NDArray[Any]], asked: str | None) -> str:
    if asked is None and len(outputs) == 1:
        return next(iter(outputs))
    if (asked or "embedding") not in outputs:
        shapes = ", ".join(f"{name} {list(values.shape[1:])}" for name, values in outputs.items()) or "none"
        raise UsageError("bad_output", f"Name the output that holds the embedding with --output. It has: {shapes}.")
    return asked or "embedding"


def _pool(values: NDArray[Any], pooling: Pooling | None, channels_first: bool) -> Floats:
    """One vector for each tile, from vectors, from tokens `[N,T,D]` or from a feature map."""
    values = values.astype(np.float32)
    if values.ndim == 4:
        values = values.mean((2, 3) if channels_first else (1, 2))
    elif values.ndim == 3 and values.shape[1] > 1:
        if pooling is None:
            raise UsageError(
                "bad_pooling",
                f"It gives {values.shape[1]} tokens for a tile. "
                "Say how its publisher makes one embedding of them: --pool class, mean or class+mean.",
            )
        parts = {"class": values[:, 0], "mean": values[:, count_prefix_tokens(values.shape[1]) :].mean(1)}
        values = np.hstack([parts[name] for name in pooling.split("+")])
    return values.reshape(len(values), -1)


def _wrap(
    network: OnnxNetwork, shapes: dict[str, tuple[int, ...]], pooling: Pooling | None, looped: bool
) -> onnx.ModelProto:
    """`shapes` has the output that holds the embedding first."""
    model, add, rows = wrap_outputs(network, {name: math.prod(shape) for name, shape in shapes.items()}, looped=looped)
    values = [add("Reshape", row, [-1, *shape]) for row, shape in zip(rows, shapes.values(), strict=True)]
    first, *others = shapes
    values[0] = _add_pooling(add, values[0], shapes[first], pooling, network.channels_first)
    for name, value in zip(["embedding", *others], values, strict=True):
        add("Identity", value, named=name)
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return model


def _add_pooling(
    add: GraphBuilder, values: str, shape: tuple[int, ...], pooling: Pooling | None, channels_first: bool
) -> str:
    """The nodes that do what `_pool` does."""
    if len(shape) == 3:
        values = add("GlobalAveragePool", values if channels_first else add("Transpose", values, perm=[0, 3, 1, 2]))
    elif len(shape) == 2 and shape[0] > 1 and pooling:
        tokens, prefix = np.arange(shape[0]), count_prefix_tokens(shape[0])
        shares = {"class": 1.0 * (tokens == 0), "mean": (tokens >= prefix) / (shape[0] - prefix)}
        values = add("MatMul", np.stack([shares[name] for name in pooling.split("+")]), values)
    return add("Flatten", values)


def _takes_any_batch(path: Path, tiles: Pixels, expected: Floats) -> bool:
    try:
        with runtime_errors("it"):
            graph = CpuGraph(path)
            alone, together = (graph.session.run(["embedding"], {"tiles": each})[0] for each in (tiles[:1], tiles))
    except ModelError:
        return False
    found, wanted = np.vstack([alone, together]), np.vstack([expected[:1], expected])
    return found.shape == wanted.shape and np.allclose(found, wanted, atol=0.01 * np.abs(wanted).max())
