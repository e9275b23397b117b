"""`encoders add`: convert a source, check the result against it, and make the cheaper precisions."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError, UsageError
from histovote.model.integrity import TEST_TILES
from histovote.names import Precision
from histovote.progress import Advance, Progress
from histovote.registry import Registry
from histovote.registry.encoder import EncoderGraph, EncoderRecord, StoredEncoder, lowest_cosine
from histovote.registry.graphs import read_graph
from histovote.registry.version import runtime_errors
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.threads import cpu_budget
from histovote_train.encoders import int8
from histovote_train.encoders.conversion import FLOAT32_GRAPH, Conversion
from histovote_train.encoders.float16 import to_float16
from histovote_train.encoders.onnx_file import convert_onnx
from histovote_train.encoders.options import EncoderOptions
from histovote_train.weight_files import write_graph

MAX_ERROR = 0.01
"""How far the float32 graph's embedding may lie from the source's, as a share of its length: a cosine of 0.99995."""
USEFUL_COSINE = 0.98
"""A cheaper precision that is further from float32 than this is not kept."""


_EXTRA_MODULES = ("huggingface_hub", "onnxscript", "skimage", "timm", "torch", "transformers")


def add_encoder(
    registry: Registry, source: str, name: str, options: EncoderOptions | None = None, progress: Progress | None = None
) -> StoredEncoder:
    """Add an ONNX file, or a timm or Transformers model by its folder, its name on the hub or its preset's name."""
    registry.encoders.check_addable(name)
    convert = _converter(source)

    chosen, step = options or EncoderOptions(), (progress or Progress()).step

    def fill(folder: Path) -> EncoderRecord:
        step("Converting")
        conversion = convert(source, folder, chosen)
        tiles = conversion.tiles
        exact = _check_float32(folder / FLOAT32_GRAPH, conversion, step("Checking float32", len(tiles)))
        graphs: dict[Precision, EncoderGraph] = {"float32": EncoderGraph(file=FLOAT32_GRAPH)}
        if len(tiles) > TEST_TILES:  # Only real tiles show what a cheaper precision loses.
            # int8 is calibrated on half of the tiles, and judged on the others.
            advance = step("Making int8 and float16", 2 * len(tiles[1::2]))
            for precision, model in _cheaper_graphs(folder, tiles[::2]).items():
                write_graph(model, path := folder / f"{precision}.onnx")
                cosine = _cosine_of(path, tiles[1::2], exact[1::2], advance)
                if cosine >= USEFUL_COSINE:
                    graphs[precision] = EncoderGraph(file=path.name, cosine=round(cosine, 5))
                else:
                    for file in folder.glob(f"{precision}.*"):
                        file.unlink()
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


def _converter(source: str) -> Callable[[str, Path, EncoderOptions], Conversion]:
    if source.lower().endswith(".onnx"):
        return convert_onnx
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise UsageError(
            "no_encoders_extra",
            "Converting a model that is not an ONNX file needs the `encoders` extra: "
            'pip install ".[encoders]" in a clone, or "FILE.whl[encoders]" for a wheel.',
        )
    from histovote_train.encoders.pytorch.convert import convert_pytorch

    return convert_pytorch


def _embed(graph: CpuGraph, tiles: Pixels, advance: Advance) -> Floats:
    parts = []
    for start in range(0, len(tiles), cpu_budget()):
        parts.append(graph.run(tiles[start : start + cpu_budget()])["embedding"])
        advance(len(parts[-1]))
    return np.concatenate(parts)


def _check_float32(path: Path, conversion: Conversion, advance: Advance) -> Floats:
    """The graph's embeddings, if they are the source's, for a tile alone and among others."""
    with runtime_errors("the converted graph"):
        graph = CpuGraph(path)
        found = _embed(graph, conversion.tiles, advance)
        together = dict(zip(graph.outputs, graph.session.run(None, {"tiles": conversion.tiles[:3]}), strict=True))
    expected = conversion.embeddings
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
    # A GPU's buffers are made from the declared shapes.
    model = read_graph(path)
    for output in model.graph.output:
        shape = ["N", *together[output.name].shape[1:]]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shape))
    write_graph(model, path)
    return found


def _cheaper_graphs(folder: Path, calibration_tiles: Pixels) -> dict[Precision, onnx.ModelProto]:
    """For a transformer, its int8 and float16 graphs."""
    model = read_graph(folder / FLOAT32_GRAPH)
    if not (inputs := int8.measure_inputs(model, folder, calibration_tiles)):
        return {}
    return {"int8": int8.to_int8(model, folder, inputs), "float16": to_float16(model)}


def _cosine_of(path: Path, tiles: Pixels, exact: Floats, advance: Advance) -> float:
    """The lowest cosine to the exact embeddings, or 0 for a graph that the runtime refuses."""
    try:
        with runtime_errors(path.name):
            return lowest_cosine(_embed(CpuGraph(path), tiles, advance), exact)
    except ModelError:
        return 0
