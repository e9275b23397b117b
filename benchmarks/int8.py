"""histovote's int8 quantiser beside ONNX Runtime's, on the float32 graphs of a model's members.

    python -m benchmarks.int8 TILES [--backbone densenet121]... [--encoder kather-resnet18]...

Each sets its ranges on tiles that the model was trained on, and is compared with float32 on tiles that it has not
seen. ONNX Runtime's is static and per channel, and leaves the input's scaling and the head in float32 as ours does. It
has `reduce_range`, without which processors that lack VNNI can overflow. Speed is tiles for each second of processor
time. Size is that of the graph with all its weights. The cosine is the least between a tile's features and float32's.
A `--backbone` is built with random weights in place of the members, so only its speed and size are shown.
An `--encoder` is compared by its embedding: `histovote embed` uses int8 only where that cosine is 0.999 or more.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import histovote  # noqa: F401  # It turns ONNX Runtime's telemetry off, so it comes first.

# isort: split
import click
import numpy as np
import onnx
from onnxruntime import quantization

from benchmarks.measure import labelled_tiles, table
from histovote.arrays import Pixels
from histovote.data.duplicates import exact_keys
from histovote.data.seen import were_seen
from histovote.imaging.resample import resize
from histovote.registry import Registry
from histovote.runtime.cpu import CpuGraph, run_graphs

RANGE_TILES = 256
LAYERS = ["Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat"]
SETTINGS = {"ONNX Runtime": LAYERS, "ONNX Runtime, with batch norms": [*LAYERS, "BatchNormalization", "Mul"]}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, tiles: Pixels) -> None:
        self._waiting = ({"tiles": tiles[start : start + 4]} for start in range(0, len(tiles), 4))

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._waiting, None)


def with_onnxruntime(exact: onnx.ModelProto, sample: Pixels) -> Iterator[tuple[str, bytes]]:
    with tempfile.TemporaryDirectory() as folder:
        prepared, result = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        onnx.save(exact, result)
        quantization.quant_pre_process(result, prepared, skip_symbolic_shape=True)
        nodes = onnx.load(prepared).graph.node
        first, *_, last = (number for number, node in enumerate(nodes) if node.op_type == "Conv")
        outside = [node.name for node in (*nodes[:first], *nodes[last + 3 :])]
        has_batch_norms = any(node.op_type in ("BatchNormalization", "Mul") for node in nodes[first:last])
        for name, operators in list(SETTINGS.items())[: 1 + has_batch_norms]:
            quantization.quantize_static(
                *(prepared, result, Batches(sample)),
                op_types_to_quantize=operators,
                nodes_to_exclude=outside,
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
            )
            yield name, result.read_bytes()


def untrained(backbone: str, sample: Pixels) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """A backbone's float32 graph, and our int8 one."""
    from histovote_train.config import MemberSettings
    from histovote_train.export.conversion import convert, trace
    from histovote_train.export.int8 import Quantiser, integer_steps
    from histovote_train.networks.classifier import build_classifier

    network = build_classifier(MemberSettings(backbone=backbone, weights="random"), sample.shape[1], 8)
    exact = convert(trace(network), backbone)
    return exact.model(), Quantiser(exact, integer_steps(exact), sample).graph(1.0).model()


def compare(
    exact: onnx.ModelProto, ours: onnx.ModelProto, sample: Pixels, tiles: Pixels
) -> Iterator[tuple[list[str], list[str]]]:
    """For each graph, the cells on its cost and those on its answers."""
    graphs = {"float32": exact.SerializeToString(), "histovote": ours.SerializeToString()}
    expected = None
    for name, data in (graphs | dict(with_onnxruntime(exact, sample))).items():
        graph, start = CpuGraph(data), time.process_time()
        (found,) = run_graphs([graph], tiles, ["probabilities", "features", "embedding"])
        speed, expected = len(tiles) / (time.process_time() - start), expected or found
        f, g = (each.get("embedding", each.get("features")) for each in (found, expected))
        cosines = np.vecdot(f, g) / np.linalg.norm(f, axis=1) / np.linalg.norm(g, axis=1)
        answers = ["", ""]
        if "probabilities" in found:
            p, q = found["probabilities"], expected["probabilities"]
            answers = [
                f"{(p.argmax(axis=1) == q.argmax(axis=1)).mean():.1%}",
                f"{np.abs(p - q).max(axis=1).mean():.4f}",
            ]
        yield [name, f"{speed:,.0f}", f"{len(data) / 1e6:.1f}"], [*answers, f"{cosines.min():.4f}"]


def encoder_rows(name: str, tiles: Pixels) -> list[list[str]]:
    encoder = Registry().encoders.get(name)
    with tempfile.TemporaryDirectory() as folder:
        for file, path in encoder.paths.items():
            shutil.copyfile(path, Path(folder, file))
        exact, ours = (onnx.load(Path(folder, encoder.record.graphs[kind].file)) for kind in ("float32", "int8"))
    side = encoder.record.input_size
    sample, rest = np.array_split(np.stack([resize(tile, side, side) for tile in tiles]), 2)
    return [[name, *cost, *answers] for cost, answers in compare(exact, ours, sample, rest)]


@click.command(help=__doc__)
@click.argument("folder", metavar="TILES", type=click.Path(exists=True, path_type=Path))
@click.option("--model", "ref", default="kather-crc@1")
@click.option("--backbone", "backbones", multiple=True)
@click.option("--encoder", "encoders", multiple=True)
def main(folder: Path, ref: str, backbones: tuple[str, ...], encoders: tuple[str, ...]) -> None:
    version = Registry().resolve(ref)
    card = version.card()
    tiles = labelled_tiles(folder, card, 200 if backbones or encoders else 4000)[0]
    seen = were_seen(version.folder, exact_keys(tiles))
    rows = [row for name in encoders for row in encoder_rows(name, tiles)]
    for backbone in backbones:
        rows += [
            [backbone, *cost, "", "", ""] for cost, _ in compare(*untrained(backbone, tiles[:8]), tiles[:8], tiles)
        ]
    for member in () if backbones or encoders else card.members:
        exact, ours = (onnx.load(version.folder / member.graphs[kind].file) for kind in ("float32", "int8"))
        unseen = np.concatenate([np.rot90(tiles[~seen][:400], turns, (1, 2)) for turns in range(4)])
        rows += [[member.name, *a, *b] for a, b in compare(exact, ours, tiles[seen][:RANGE_TILES], unseen)]
    print(table(["Network", "Graph", "Tiles/s", "MB", "Same class", "Mean change in probability", "Cosine"], rows))


if __name__ == "__main__":
    main()
