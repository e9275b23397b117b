"""An ONNX file as a source. It is wrapped to take uint8 tiles and to give `embedding`."""

import math
from pathlib import Path

import numpy as np

from histovote.errors import HistovoteError, UsageError
from histovote.registry.onnx_import.network import OnnxNetwork
from histovote.runtime.cpu import Outputs
from histovote.runtime.graph_builder import GraphBuilder
from histovote_train.encoders.conversion import (
    DEFAULT_SIZE,
    FLOAT32_GRAPH,
    Conversion,
    EncoderOptions,
    Pooling,
    check_tiles,
    count_prefix_tokens,
)
from histovote_train.encoders.presets import get_preset


def convert_onnx(source: str, folder: Path, options: EncoderOptions) -> Conversion:
    path = Path(source).expanduser()
    try:
        return _convert(path, folder, options)
    except HistovoteError as error:
        raise type(error)(error.code, f"Can't add {path}. {error.message}") from error


def _convert(path: Path, folder: Path, options: EncoderOptions) -> Conversion:
    preset = get_preset(options.preset) if options.preset else None
    preprocessing = options.preprocessing or (preset.preprocessing if preset else None)
    network = OnnxNetwork.read(path, folder / FLOAT32_GRAPH, options.input_size, preprocessing, DEFAULT_SIZE)
    tiles = check_tiles(network.tile_size, options.tiles, with_tissue=False)
    outputs = network.run(tiles[:4])
    chosen = _choose_output(outputs, options.output)
    wanted = {name: outputs[name] for name in (chosen, "pooled", "feature_map") if name in outputs}
    graph, (first, *others), _ = network.wrap(tiles, wanted)
    pooling = options.pooling or (preset.pooling if preset else None)
    _add_embedding(graph, first, wanted.pop(chosen).shape[1:], pooling, network.channels_first)
    for name, value in zip(wanted, others, strict=True):
        graph.output(name, value, ["N", *wanted[name].shape[1:]])
    graph.write(folder / FLOAT32_GRAPH)
    return Conversion(path.name, "an ONNX graph", preset.licence if preset else None, tiles)


def _choose_output(outputs: Outputs, asked: str | None) -> str:
    if asked is None and len(outputs) == 1:
        return next(iter(outputs))
    if (asked or "embedding") not in outputs:
        shapes = ", ".join(f"{name} {list(values.shape[1:])}" for name, values in outputs.items()) or "none"
        raise UsageError("bad_output", f"Name the output that holds the embedding with --output. It has: {shapes}.")
    return asked or "embedding"


def _add_embedding(
    graph: GraphBuilder, values: str, shape: tuple[int, ...], pooling: Pooling | None, channels_first: bool
) -> None:
    """One vector for each tile, from vectors, from tokens `[N,T,D]` or from a feature map."""
    width = math.prod(shape)
    if len(shape) == 3:
        planes = values if channels_first else graph.add("Transpose", values, perm=[0, 3, 1, 2])
        values, width = graph.add("GlobalAveragePool", planes), shape[0 if channels_first else 2]
    elif len(shape) == 2 and shape[0] > 1:
        if pooling is None:
            raise UsageError(
                "bad_pooling",
                f"It gives {shape[0]} tokens for a tile. "
                "Say how its publisher makes one embedding of them: --pool class, mean or class+mean.",
            )
        tokens, prefix = np.arange(shape[0]), count_prefix_tokens(shape[0])
        shares = {"class": 1.0 * (tokens == 0), "mean": (tokens >= prefix) / (shape[0] - prefix)}
        parts = np.stack([shares[name] for name in pooling.split("+")])
        values, width = graph.add("MatMul", parts, values), len(parts) * shape[1]
    graph.output("embedding", graph.add("Flatten", values), ["N", width])
