"""Publishes three imported networks that take almost no time, as real ones do on a GPU.

Serving them shows what the server's own code costs. Their answers mean nothing.

    python -m benchmarks.serving.free_model REGISTRY          # publishes `free`
    python -m benchmarks.serving.free_model REGISTRY TILES    # and `free-calibrated`, fitted on labelled tiles
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.measure import encode, labelled_tiles
from benchmarks.serving.process import HISTOVOTE, checkout_variables
from histovote.model.card import Card
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry

FREE, CALIBRATED = "free", "free-calibrated"
_FEATURES = 64
_STEP = 30
_CALIBRATION_TILES = 600


def network(side: int, classes: int, seed: int) -> onnx.ModelProto:
    """Two dense layers with random weights, on every thirtieth pixel of every thirtieth row."""
    rng, inputs = np.random.default_rng(seed), 3 * len(range(seed, side, _STEP)) ** 2
    constants = {
        "starts": np.array([seed, seed]),
        "ends": np.array([side, side]),
        "axes": np.array([1, 2]),
        "steps": np.array([_STEP, _STEP]),
        "first": rng.normal(0, 1 / 255 / inputs**0.5, (inputs, _FEATURES)).astype(np.float32),
        "second": rng.normal(0, 1, (_FEATURES, classes)).astype(np.float32),
    }
    nodes = [
        helper.make_node("Slice", ["x", "starts", "ends", "axes", "steps"], ["pixels"]),
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("MatMul", ["flat", "first"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("MatMul", ["active", "second"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        FREE,
        [helper.make_tensor_value_info("x", TensorProto.UINT8, ["N", side, side, 3])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", classes])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def publish(registry: Path, tiles: Path | None, checkout: Path | None = None) -> None:
    """With the bundled model's classes and tile size. `checkout` publishes with other code, which can then open it."""
    card = Registry(registry).resolve(DEFAULT_MODEL).card()

    def histovote(*arguments: object) -> None:
        command = [HISTOVOTE, *map(str, arguments), "--registry", str(registry)]
        subprocess.run(command, env=os.environ | checkout_variables(checkout), stdout=subprocess.DEVNULL, check=True)

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.onnx") for name in "abc"]
        for seed, file in enumerate(files):
            onnx.save(network(card.tile_size, len(card.classes), seed), file)
        options = ["--classes", ",".join(card.classes), "--preprocess", "raw", "--scores", "logits", "--mpp", card.mpp]
        histovote("models", "import", *files, "--name", FREE, *options)
        if tiles:
            _copy_sample(tiles, card, Path(folder, "tiles"))
            histovote("calibrate", Path(folder, "tiles"), "--model", FREE, "--name", CALIBRATED, "--device", "cpu")


def _copy_sample(source: Path, card: Card, target: Path) -> None:
    tiles, labels, _ = labelled_tiles(source, card, _CALIBRATION_TILES)
    for number, (tile, label) in enumerate(zip(tiles, labels, strict=True)):
        (folder := target / card.classes[label]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.tif").write_bytes(encode(tile, "TIFF"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("registry", type=Path)
    parser.add_argument("tiles", type=Path, nargs="?")
    parser.add_argument("--checkout", type=Path, help="publish with the code of this checkout")
    publish(**vars(parser.parse_args()))
