"""`encoders add`: convert a source, check the result against it, and make the cheaper precisions."""

import importlib.util
import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.model.integrity import TEST_TILES
from histovote.names import Precision
from histovote.progress import Advance, Progress
from histovote.registry import Registry
from histovote.registry.encoder import EncoderGraph, EncoderRecord, StoredEncoder, lowest_cosine
from histovote.registry.graphs import read_graph
from histovote.registry.onnx_import import OnnxNetwork
from histovote.registry.version import runtime_errors
from histovote.runtime.cpu import CpuGraph, Outputs, run_graphs
from histovote.runtime.graph_builder import GraphBuilder, store_weights
from histovote.runtime.threads import cpu_budget
from histovote_train.encoders import int8
from histovote_train.encoders.conversion import (
    DEFAULT_SIZE,
    FLOAT32_GRAPH,
    Conversion,
    EncoderOptions,
    Pooling,
    check_tiles,
    count_prefix_tokens,
    get_preset,
)
from histovote_train.float16 import to_float16

MAX_ERROR = 0.01
"""How far the float32 graph's embedding may lie from the source's, as a share of its length: a cosine of 0.99995."""
USEFUL_COSINE = 0.98
"""A cheaper precision that is further from float32 than this is not kept."""

_EXTRA_MODULES = ("huggingface_hub", "onnxscript", "skimage", "timm", "torch", "transformers")


def add_encoder(
    registry: Registry, source: str, name: str, options: EncoderOptions | None = None, progress: Progress | None = None
) -> StoredEncoder:
    """Add an ONNX file, or a timm or Transformers model by its folder, its name on the hub or its preset's name."""
    chosen, step = options or EncoderOptions(), (progress or Progress()).step

    def fill(folder: Path) -> EncoderRecord:
        step("Converting")
        conversion = _convert(source, folder, chosen)
        tiles = conversion.tiles
        exact = _check_float32(folder / FLOAT32_GRAPH, conversion, step("Checking float32", len(tiles)))
        graphs: dict[Precision, EncoderGraph] = {"float32": EncoderGraph(file=FLOAT32_GRAPH)}
        if len(tiles) > TEST_TILES:  # Only real tiles show what a cheaper precision loses.
            graphs |= _cheaper_graphs(folder, tiles, exact, step("Making int8 and float16", 2 * len(tiles[1::2])))
        return EncoderRecord(
            name=name,
            description=conversion.description,
            source=conversion.source,
            licence=chosen.licence or conversion.licence,
            input_size=tiles.shape[1],
            embedding_size=exact.shape[1],
            graphs=graphs,
            expected=[float(f"{value:.5g}") for value in exact[1]],
        )

    return registry.encoders.add(name, fill)


def _convert(source: str, folder: Path, options: EncoderOptions) -> Conversion:
    if source.lower().endswith(".onnx"):
        try:
            return _convert_onnx(path := Path(source).expanduser(), folder, options)
        except HistovoteError as error:
            raise type(error)(error.code, f"Can't add {path}. {error.message}") from error
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise UsageError(
            "no_encoders_extra",
            "Converting a model that is not an ONNX file needs the `encoders` extra: "
            'pip install ".[encoders]" in a clone, or "FILE.whl[encoders]" for a wheel.',
        )
    from histovote_train.encoders.pytorch.convert import convert_pytorch

    return convert_pytorch(source, folder, options)


def _embed(graph: CpuGraph, tiles: Pixels, advance: Advance) -> Floats:
    parts = []
    for start in range(0, len(tiles), cpu_budget()):
        parts.append(run_graphs([graph], tiles[start : start + cpu_budget()], ["embedding"])[0]["embedding"])
        advance(len(parts[-1]))
    return np.concatenate(parts)


def _check_float32(path: Path, conversion: Conversion, advance: Advance) -> Floats:
    """The graph's embeddings, if they are the source's, for a tile alone and among others."""
    with runtime_errors("the converted graph"):
        graph = CpuGraph(path)
        found = _embed(graph, conversion.tiles, advance)
        together = graph.run_chunk(conversion.tiles[:3], ["embedding"])
    expected = found if conversion.embeddings is None else conversion.embeddings
    if not np.isfinite(expected).all() or not np.ptp(expected, axis=0).any():
        raise ModelError("bad_encoder", "It gives NaN, or one embedding for every tile. Check its weights and --mean.")
    for ours, theirs in ((found, expected), (together["embedding"], expected[:3])):
        if ours.shape != theirs.shape or not np.all(
            np.linalg.norm(ours - theirs, axis=1) <= MAX_ERROR * np.linalg.norm(theirs, axis=1)
        ):
            raise ModelError(
                "conversion_differs",
                "The converted graph does not give the source's embeddings, so it was not kept. "
                "A network whose answer is random, or depends on the other tiles in a batch, can't be an encoder.",
            )
    return found


def _cheaper_graphs(folder: Path, tiles: Pixels, exact: Floats, advance: Advance) -> dict[Precision, EncoderGraph]:
    """A transformer's int8 and float16 graphs, if they are close. Half of the tiles calibrate, and the others judge."""
    source = GraphBuilder.read(read_graph(folder / FLOAT32_GRAPH))
    if not (inputs := int8.measure_inputs(source, folder, tiles[::2])):
        return {}
    quantised = store_weights([int8.to_int8(source, folder, inputs)], folder / "int8.weights")[0]
    halved = [to_float16(source, ("Conv", "Gemm", "MatMul"), emulate=emulate) for emulate in (False, True)]
    candidates: dict[Precision, list[GraphBuilder]] = {"int8": [quantised, quantised], "float16": halved}
    kept = {}
    for precision, (graph, emulation) in candidates.items():
        emulation.write(path := folder / f"{precision}.onnx")
        cosine = 0.0
        with suppress(ModelError), runtime_errors(path.name):  # A graph that the runtime refuses is not kept either.
            cosine = lowest_cosine(_embed(CpuGraph(path), tiles[1::2], advance), exact[1::2])
        if cosine >= USEFUL_COSINE:
            graph.write(path)
            kept[precision] = EncoderGraph(file=path.name, cosine=round(cosine, 5))
        else:
            for file in folder.glob(f"{precision}.*"):
                file.unlink()
    return kept


def _convert_onnx(path: Path, folder: Path, options: EncoderOptions) -> Conversion:
    """An ONNX file is wrapped to take uint8 tiles and to give `embedding`."""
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
