"""What int8 gains and loses: a model's stored int8 graphs, and today's exporter's, beside its float32 ones.

    python -m benchmarks.int8 TILES

The exporter uses `onnxruntime.quantization` with `reduce_range`. The stored graphs of kather-crc@1 were made by a
hand-written quantiser. Ranges are set on tiles that the model was trained on, and answers are compared on tiles that
it has not seen, in four turns each. Speed is tiles for each second of processor time. Size is that of the graph with
all its weights. The cosine is the least between a tile's features and float32's.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import onnx

from benchmarks.measure import labelled_tiles, table
from histovote.arrays import Pixels
from histovote.data.duplicates.hashes import were_seen
from histovote.data.duplicates.search import exact_keys
from histovote.registry import Registry
from histovote.runtime.cpu import CpuGraph, run_graphs
from histovote_train.export.draft import Draft
from histovote_train.export.int8 import quantise

RANGE_TILES = 256


def as_converted(stored: onnx.ModelProto) -> Draft:
    """A stored float32 graph as the exporter had it, before its weights were packed as float16."""
    draft = Draft.read(stored)
    for node in [node for node in draft.nodes if node.op_type == "Cast" and node.input[0] in draft.constants]:
        draft.constants[node.output[0]] = draft.constants[node.input[0]].astype(np.float32)
        draft.nodes.remove(node)
    return draft.pruned()


def compare(graphs: dict[str, onnx.ModelProto], tiles: Pixels) -> Iterator[list[str]]:
    """A row for each graph, against the first."""
    expected = None
    for name, model in graphs.items():
        graph, start = CpuGraph(model.SerializeToString()), time.process_time()
        (found,) = run_graphs([graph], tiles, ["probabilities", "features"])
        speed, expected = len(tiles) / (time.process_time() - start), expected or found
        (p, f), (q, g) = ((each["probabilities"], each["features"]) for each in (found, expected))
        cosine = (np.vecdot(f, g) / np.linalg.norm(f, axis=1) / np.linalg.norm(g, axis=1)).min()
        same, change = (p.argmax(axis=1) == q.argmax(axis=1)).mean(), np.abs(p - q).max(axis=1).mean()
        yield [name, f"{speed:,.0f}", f"{model.ByteSize() / 1e6:.1f}", f"{same:.1%}", f"{change:.4f}", f"{cosine:.3f}"]


@click.command(help=__doc__)
@click.argument("folder", metavar="TILES", type=click.Path(exists=True, path_type=Path))
@click.option("--model", "ref", default="kather-crc@1")
@click.option("--tiles", "count", default=400, help="How many unseen tiles to compare on.")
def main(folder: Path, ref: str, count: int) -> None:
    version = Registry().resolve(ref)
    card = version.card()
    tiles = labelled_tiles(folder, card, 10 * count)[0]
    seen = were_seen(version.folder, exact_keys(tiles))
    unseen = np.concatenate([np.rot90(tiles[~seen][:count], turns, (1, 2)) for turns in range(4)])
    rows = []
    for member in card.members:
        exact, stored = (onnx.load(version.folder / member.graphs[kind].file) for kind in ("float32", "int8"))
        exported = quantise(as_converted(exact), tiles[seen][:RANGE_TILES]).model()
        graphs = {"float32": exact, "int8, stored": stored, "int8, ONNX Runtime's quantiser": exported}
        rows += [[member.name, *row] for row in compare(graphs, unseen)]
    print(table(["Member", "Graph", "Tiles/s", "MB", "Same class", "Mean change in probability", "Cosine"], rows))


if __name__ == "__main__":
    main()
