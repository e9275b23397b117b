"""Writes a member's graphs, with one weights file that they share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from histovote.runtime.graph_builder import LARGE, Array, GraphBuilder, store_weights


def round_weights(source: GraphBuilder) -> GraphBuilder:
    """With its kernels rounded to float16, which `write_graphs` stores in half the space."""
    with np.errstate(over="ignore"):
        rounded = {
            name: value.astype(np.float16).astype(np.float32)
            for name, value in source.constants.items()
            if value.dtype == np.float32 and value.size >= LARGE and value.ndim > 1
        }
    return replace(source, constants=source.constants | rounded)


def write_graphs(graphs: dict[Path, GraphBuilder], weights_path: Path) -> None:
    """Write each graph to its path, with one file of weights beside them all. No value changes."""
    compact = [source.copy(nodes=False) for source in graphs.values()]
    for graph, source in zip(compact, graphs.values(), strict=True):
        for name, value in source.constants.items():
            if value.size >= LARGE and _fits_float16(value):
                graph.add("Cast", graph.constants.pop(name).astype(np.float16), named=name, to=TensorProto.FLOAT)
        graph.nodes += source.nodes
    weights_path.unlink(missing_ok=True)
    for path, graph in zip(graphs, store_weights(compact, weights_path), strict=True):
        graph.write(path)


def _fits_float16(value: Array) -> bool:
    with np.errstate(over="ignore"):
        return value.dtype == np.float32 and np.array_equal(value.astype(np.float16), value)
