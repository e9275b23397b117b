"""H&E-like tiles, and a tiny real ensemble that classifies them, so that tests need no data and no TensorFlow."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from histovote.calibration.fit import fit_trust
from histovote.model.card import Card, Graph, Member, read_card
from histovote.model.integrity import seal
from histovote.model.model import Model
from histovote.runtime.cpu import CpuGraph

CLASSES = ("tumor", "stroma", "lympho", "empty")
MEMBERS = ("small", "medium", "large")
TILE_SIZE = 64
MPP = 0.5

HAEMATOXYLIN = np.array([0.65, 0.70, 0.29])
EOSIN = np.array([0.07, 0.99, 0.11])

# The share that nuclei cover, their height and width, the amount of eosin, and its grain.
LOOKS = {
    "tumor": (0.35, (9, 9), 0.45, (8, 8)),
    "stroma": (0.05, (3, 9), 0.65, (2, 16)),
    "lympho": (0.55, (3, 3), 0.15, (6, 6)),
    "empty": (0.0, (8, 8), 0.0, (8, 8)),
}


def _field(rng, height, width, cell):
    knots = rng.standard_normal((height // cell[0] + 2, width // cell[1] + 2)).astype(np.float32)
    size = knots.shape[1] * cell[1], knots.shape[0] * cell[0]
    return np.asarray(Image.fromarray(knots).resize(size, Image.Resampling.BICUBIC))[:height, :width]


def make_tile(name="tumor", size=TILE_SIZE, seed=0):
    """One class's texture at `MPP`. `size` is a side, or (height, width)."""
    height, width = (size, size) if isinstance(size, int) else size
    rng = np.random.default_rng([seed, CLASSES.index(name)])
    cover, nucleus, eosin, grain = LOOKS[name]
    field = _field(rng, height, width, nucleus)
    nuclei = np.clip((field - np.quantile(field[:256, :256], 1 - cover)) * 6, 0, 1) * (cover > 0)
    fibres = np.clip(1 + 0.4 * _field(rng, height, width, grain), 0, None) * eosin
    amounts = np.stack([1.3 * nuclei + 0.2 * fibres, fibres], axis=-1) * rng.uniform(0.85, 1.15, 2)
    pixels = rng.uniform(236, 246, 3) * np.exp(-amounts @ [HAEMATOXYLIN, EOSIN])
    return np.clip(pixels + rng.normal(0, 1.5, (height, width, 1)), 0, 255).astype(np.uint8)


def make_tiles(per_class=8, classes=CLASSES, size=TILE_SIZE, seed=0):
    """Tiles `[N,size,size,3]` and their labels. The classes take turns, so any slice is about balanced."""
    labels = np.tile(np.arange(len(classes)), per_class)
    return np.stack([make_tile(classes[label], size, seed * 100_000 + n) for n, label in enumerate(labels)]), labels


def make_mosaic(rows, size=TILE_SIZE, seed=0):
    """An image of whole tiles, from rows of class names."""
    tiles = [[make_tile(name, size, seed + 1000 * y + x) for x, name in enumerate(row)] for y, row in enumerate(rows)]
    return np.vstack([np.hstack(row) for row in tiles])


def write_dataset(folder, per_class=8, classes=CLASSES, size=TILE_SIZE, seed=0, groups=4, suffix=".png"):
    """Class folders, `01_TUMOR/slide0_0000.png` and so on: `slide(\\d+)` finds the group. Returns `folder`."""
    tiles, labels = make_tiles(per_class, classes, size, seed)
    for number, (tile, label) in enumerate(zip(tiles, labels, strict=True)):
        place = folder / f"{label + 1:02}_{classes[label].upper()}"
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(tile).save(place / f"slide{number // len(classes) % groups}_{number:04}{suffix}")
    return folder


def _write_graph(path, tile_size, weights, outputs):
    nodes = [
        helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "filters", "offsets"], ["responses"], strides=[4, 4]),
        helper.make_node("Relu", ["responses"], ["maps"]),
        helper.make_node("ReduceMean", ["maps"], ["features"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["features", "head", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    if "class_maps" in outputs:
        nodes.append(helper.make_node("Transpose", ["maps"], ["cells"], perm=[0, 2, 3, 1]))
        nodes.append(helper.make_node("MatMul", ["cells", "head"], ["class_maps"]))
    width, classes = weights["head"].shape
    side = tile_size // 4
    shapes = {"probabilities": [classes], "features": [width], "class_maps": [side, side, classes]}
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["N", tile_size, tile_size, 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shapes[name]]) for name in outputs],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def _train_member(path, tiles, labels, width, rng, outputs):
    """Random filters, half for colour and half for edges, under a linear discriminant."""
    filters = rng.standard_normal((width, 3, 4, 4)) / 255
    filters[::2] -= filters[::2].mean((2, 3), keepdims=True)
    offsets = -filters.sum((1, 2, 3)) * rng.uniform(100, 220, width)
    classes = labels.max() + 1
    weights = {"filters": filters, "offsets": offsets, "head": np.zeros((width, classes)), "bias": np.zeros(classes)}
    _write_graph(path, tiles.shape[1], weights, ["features"])
    features = CpuGraph(path).run(tiles)["features"].astype(np.float64)
    means = np.stack([features[labels == label].mean(0) for label in range(classes)])
    within = np.cov((features - means[labels]).T) + 0.05 * np.diag(features.var(0) + 1e-6)
    head = np.linalg.solve(within, (means - means.mean(0)).T)
    head /= np.ptp(means @ head - np.diag((means + means.mean(0)) @ head) / 2, axis=1).mean() / 16
    _write_graph(
        path,
        tiles.shape[1],
        weights | {"head": head, "bias": -np.diag((means + means.mean(0)) @ head) / 2},
        outputs,
    )


@cache
def _built(classes, tile_size, mpp, seed, trust, outputs):
    holder = tempfile.TemporaryDirectory(prefix="histovote-synthetic-")
    folder = Path(holder.name)
    rng = np.random.default_rng(seed)
    tiles, labels = make_tiles(16, classes, tile_size, seed=1000 + seed)
    for number, name in enumerate(MEMBERS):
        _train_member(folder / f"{name}.onnx", tiles, labels, 16 + 8 * number, rng, outputs)
    members = [Member(name=name, graphs={"float32": Graph(file=f"{name}.onnx")}) for name in MEMBERS]
    card = Card(name="toy", version=1, classes=classes, tile_size=tile_size, mpp=mpp, members=members)
    if trust:
        tiles, labels = make_tiles(240 // len(classes), classes, tile_size, seed=2000 + seed)
        with Model(folder, card, "cpu") as draft:
            card = card.model_copy(update={"trust": fit_trust(draft, tiles, labels, folder, passes=600)})
    seal(folder, card)
    return holder


def write_version(
    folder,
    name="toy",
    *,
    classes=CLASSES,
    tile_size=TILE_SIZE,
    mpp=MPP,
    seed=0,
    trust=True,
    outputs=("probabilities", "features", "class_maps"),
    **fields,
):
    """Write a sealed three-member version into `folder`, and return its card.

    Another `seed` gives other weights and the same labels. `fields` replace the card's.
    """
    shutil.copytree(
        _built(tuple(classes), tile_size, mpp, seed, trust, tuple(outputs)).name, folder, dirs_exist_ok=True
    )
    Path(folder).chmod(0o755)
    return seal(folder, read_card(folder).model_copy(update={"name": name, **fields}))
