"""Makes the encoders in `models/encoders/`: python training/bundled_encoders.py KATHER_2016_FOLDER

They are backbones of `kather-crc`, whose weights files they read, and timm's ImageNet EfficientNet-B0 (Tan and Le,
2019). An embedding holds each channel's mean and standard deviation at several depths. `feature_map` says what each
cell of the tile adds to those, so its mean over the cells is the embedding. A released encoder must never change, so
keep only the new folders from a run.
"""

import shutil
import sys
from itertools import accumulate, count
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from safetensors.numpy import load_file

from histovote.arrays import Floats, Pixels, evenly
from histovote.data.labelled import read_labelled
from histovote.heads.views import make_view
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.model.members import resize_tiles
from histovote.registry import BUNDLED
from histovote.registry.encoder import EncoderGraph, EncoderRecord, lowest_cosine, write_encoder_record
from histovote.registry.graphs import read_graph
from histovote.runtime.graph_builder import Array, GraphBuilder, attributes
from histovote_train.export import round_weights, write_graphs

_KATHER_LICENCE = "Apache-2.0. Trained on Kather et al., Sci Rep 6:27988 (2016), CC BY 4.0"
_EFFICIENTNET = "timm/efficientnet_b0.ra_in1k"
_SIZE, _SAMPLE = 224, 256
_MEAN, _DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def make_kather(version: int, member: str, tiles: Pixels, side: int | None = None) -> None:
    folder, weights = _empty_folder(f"kather-{member}", side), f"{member}.weights"
    paths = {p: BUNDLED / f"kather-crc/{version}/{member}.{p}.onnx" for p in ("float32", "int8")}
    exact, quantised = (GraphBuilder.read(onnx.load(path)) for path in paths.values())
    depths = _mobilenet_depths(exact) if member == "mobilenetv2" else _activations(exact)[2:]
    if side:  # The earliest maps are the largest, and the heads do as well without them.
        depths = depths[1 if member == "mobilenetv2" else 2 :]
    exact, quantised = _with_new_input(exact), _with_new_input(quantised, in_rows=bool(side))
    tiles = resize_tiles(tiles, side or _SIZE)
    integers = [quantised.add("Cast", f"{name}.uint8", named=f"{name}.float", to=TensorProto.FLOAT) for name in depths]
    cell = 16 if member == "resnet14" else 32
    exact, quantised = _pooled(exact, depths, cell), _pooled(quantised, integers, cell)

    # Each uint8 channel has a scale of its own. One line for each value of the embedding maps it to float32's.
    wanted, found = _embed(exact, tiles), _embed(quantised, tiles)
    gain = wanted.std(0) / np.maximum(found.std(0), 1e-3)
    shift = wanted.mean(0) - gain * found.mean(0)
    quantised = _with_outputs(quantised, gain, shift)
    cosine = lowest_cosine(found * gain + shift, wanted)

    for precision, graph in (("float32", _with_outputs(exact)), ("int8", quantised)):
        graph.stored = GraphBuilder.read(read_graph(paths[precision])).stored
        graph.constants = {name: value for name, value in graph.constants.items() if name not in graph.stored}
        graph.write(folder / f"{precision}.onnx")
    record = EncoderRecord(
        name=folder.name,
        description=f"kather-crc@{version}'s {member}, trained on colorectal tissue in many labs' colours",
        source=f"kather-crc@{version}",
        licence=_KATHER_LICENCE,
        embedding_size=wanted.shape[1],
        graphs={"float32": EncoderGraph(file="float32.onnx"), "int8": EncoderGraph(file="int8.onnx", cosine=cosine)},
        borrowed={weights: f"kather-crc/{version}/{weights}"},
    )
    write_encoder_record(folder, _at_most(record, side) if side else record)


def make_efficientnet(tiles: Pixels, side: int) -> None:
    """For tiles at their own size, and then, on the same files, for at most `side`."""
    folder, weights = _empty_folder("imagenet-efficientnet-b0"), "efficientnet.weights"
    graph = _pooled(*_efficientnet(load_file(hf_hub_download(_EFFICIENTNET, "model.safetensors"))))
    write_graphs({folder / "float32.onnx": _with_outputs(round_weights(graph))}, folder / weights)
    record = EncoderRecord(
        name=folder.name,
        description="EfficientNet-B0, trained on ImageNet's photographs",
        source=_EFFICIENTNET,
        licence="Apache-2.0. Weights by Ross Wightman (timm), trained on ImageNet-1k",
        embedding_size=_embed(graph, tiles[:1]).shape[1],
        graphs={"float32": EncoderGraph(file="float32.onnx")},
    )
    write_encoder_record(folder, record)
    borrowed = {name: f"encoders/{folder.name}/{name}" for name in (weights, "float32.onnx")}
    folder = _empty_folder(folder.name, side)
    write_encoder_record(folder, _at_most(record, side).model_copy(update={"name": folder.name, "borrowed": borrowed}))


def _at_most(record: EncoderRecord, side: int) -> EncoderRecord:
    description = f"{record.description}, at up to {side} px"
    return record.model_copy(update={"description": description, "input_size": side, "largest_input": side})


def _empty_folder(name: str, side: int | None = None) -> Path:
    folder = BUNDLED / "encoders" / (f"{name}-{side}" if side else name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _scaled_pixels(output: str, in_rows: bool = False) -> GraphBuilder:
    """From tiles of any size to channels first, less ImageNet's mean and over its deviation.

    int8 runs with channels last, where scaling whole rows is far faster than scaling each pixel.
    """
    graph = GraphBuilder()
    graph.input("tiles", ["N", "side", "side", 3], np.uint8)
    if in_rows:
        row = graph.add("Shape", "tiles", start=2)
        mean, gain = (graph.add("Expand", each, row) for each in (_MEAN, 1 / _DEVIATION))
        x = graph.add("Mul", graph.add("Sub", graph.add("Cast", "tiles", to=1), mean), gain)
        graph.add("Transpose", x, named=output, perm=[0, 3, 1, 2])
    else:
        x = graph.add("Cast", graph.add("Transpose", "tiles", named="planes", perm=[0, 3, 1, 2]), named="pixels", to=1)
        x = graph.add("Sub", x, _MEAN[:, None, None], named="centred")
        graph.add("Mul", x, 1 / _DEVIATION[:, None, None], named=output)
    return graph


def _with_new_input(member: GraphBuilder, in_rows: bool = False) -> GraphBuilder:
    """A member's graph takes one tile size, up to its first convolution or the quantisation before that."""
    scaled = next(node for node in member.nodes if node.op_type in ("Conv", "QuantizeLinear")).input[0]
    start = _scaled_pixels(scaled, in_rows)
    rest = [node for node in member.nodes if node.output[0] != scaled]
    return GraphBuilder(start.inputs, [], start.nodes + rest, member.constants | start.constants, prefix="encoder/")


def _activations(graph: GraphBuilder) -> list[str]:
    return [node.output[0] for node in graph.nodes if node.op_type in ("Relu", "Clip")]


def _mobilenet_depths(graph: GraphBuilder) -> list[str]:
    """The depthwise convolution that opens each of five groups of blocks, the last block, and the last layer."""
    activations = _activations(graph)
    last = [node for node in graph.nodes if node.op_type == "Conv"][-1]
    return [*(activations[2 * block + 1] for block in accumulate((1, 2, 3, 4, 3))), last.input[0], activations[-1]]


def _efficientnet(weights: dict[str, Array]) -> tuple[GraphBuilder, list[str]]:
    """The network, and the same depths as MobileNetV2's."""
    graph, depths = _scaled_pixels("scaled"), []

    def conv(x: str, name: str, norm: str | None, stride: int = 1) -> str:
        kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias", np.zeros(1))
        if norm:
            gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(1e-5))
            kernel = kernel * gain[:, None, None, None]
            bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        groups, pad = len(kernel) if kernel.shape[1] == 1 else 1, kernel.shape[2] // 2
        return graph.add("Conv", x, kernel, bias, named=name, strides=[stride] * 2, pads=[pad] * 4, group=groups)

    def gated(x: str, gate: str) -> str:
        return graph.add("Mul", x, graph.add("Sigmoid", gate, named=f"{gate}.sigmoid"), named=f"{gate}.gated")

    def silu(x: str) -> str:
        return gated(x, x)

    x = silu(conv("scaled", "conv_stem", "bn1", 2))
    for group, (blocks, stride) in enumerate([(1, 1), (2, 2), (2, 2), (3, 2), (3, 1), (4, 2), (1, 1)]):
        for index in range(blocks):
            name, y = f"blocks.{group}.{index}", x
            norms = (f"blocks.{group}.{index}.bn{number}" for number in count(1))
            if group:
                y = silu(conv(y, f"{name}.conv_pw", next(norms)))
            y = silu(conv(y, f"{name}.conv_dw", next(norms), 1 if index else stride))
            if 1 <= group <= 5 and not index:
                depths.append(y)
            squeezed = silu(conv(graph.add("GlobalAveragePool", y, named=f"{name}.se"), f"{name}.se.conv_reduce", None))
            y = gated(y, conv(squeezed, f"{name}.se.conv_expand", None))
            y = conv(y, f"{name}.conv_pwl" if group else f"{name}.conv_pw", next(norms))
            x = graph.add("Add", x, y, named=name) if index else y
    return graph, [*depths, x, silu(conv(x, "conv_head", "bn2"))]


def _pooled(graph: GraphBuilder, depths: list[str], cell: int = 32) -> GraphBuilder:
    """Adds `cells`, `[N,K,h,w]`: the mean at every depth, then the share of the deviation at all but the last."""
    strides = {graph.inputs[0].name: 1}
    for node in graph.nodes:
        known = [strides[name] for name in node.input if name in strides]
        strides[node.output[0]] = max(known, default=1) * attributes(node).get("strides", [1])[0]

    def in_cells(x: str, stride: int) -> str:
        side = [cell // stride] * 2
        return graph.add("AveragePool", x, named=f"{x}.cells", kernel_shape=side, strides=side, ceil_mode=1)

    means = [in_cells(x, strides[x]) for x in depths]
    squares = [in_cells(graph.add("Mul", x, x, named=f"{x}.squared"), strides[x]) for x in depths[:-1]]
    local, square = (
        graph.add("Concat", *means[:-1], named="means", axis=1),
        graph.add("Concat", *squares, named="squares", axis=1),
    )
    mean = graph.add("GlobalAveragePool", local, named="mean")
    # A cell's mean squared distance from the tile's mean is square + mean * (mean - 2 * local).
    gap = graph.add("Sub", mean, graph.add("Add", local, local, named="twice"), named="gap")
    spread = graph.add("Add", square, graph.add("Mul", mean, gap, named="cross"), named="spread")
    variance = graph.add(
        "Max", graph.add("GlobalAveragePool", spread, named="variance"), np.float32(1e-4), named="positive"
    )
    shares = graph.add("Div", spread, graph.add("Sqrt", variance, named="deviation"), named="shares")
    graph.add("Concat", local, means[-1], shares, named="cells", axis=1)
    return graph


def _with_outputs(source: GraphBuilder, gain: Floats | None = None, shift: Floats | None = None) -> GraphBuilder:
    graph, x = source.copy(), "cells"
    if gain is not None and shift is not None:
        x = graph.add(
            "Add", graph.add("Mul", x, gain[:, None, None], named="gained"), shift[:, None, None], named="shifted"
        )
    graph.output("embedding", graph.add("Flatten", graph.add("GlobalAveragePool", x)), ["N", "D"])
    graph.output("feature_map", graph.add("Transpose", x, perm=[0, 2, 3, 1]), ["N", "cells", "cells", "D"])
    return graph.pruned()


def _embed(graph: GraphBuilder, tiles: Pixels) -> Floats:
    return _with_outputs(graph).run(tiles, ["embedding"])["embedding"]


if __name__ == "__main__":
    paths = read_labelled(sys.argv[1]).paths
    images = [resize(read_image(paths[index]).pixels, _SIZE, _SIZE) for index in evenly(len(paths), _SAMPLE)]
    sample = np.stack([make_view(image, place % 2 * 2) for place, image in enumerate(images)])
    make_kather(1, "mobilenetv2", sample)
    make_kather(1, "resnet18", sample)
    make_kather(1, "mobilenetv2", sample, 128)
    make_kather(2, "resnet14", sample, 128)
    make_efficientnet(sample, 128)
