"""Time the registry on a small and a large model: `python -m benchmarks.registry`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from histovote.registry import Registry
from histovote.registry.import_settings import PREPROCESSING, ImportSettings
from histovote.registry.onnx_import import import_onnx
from histovote.registry.pack import import_pack, write_pack

SIDE = 64


def write_network(path: Path, megabytes: int) -> None:
    """Two dense layers, the first as wide as it takes to reach this size."""
    pixels = 3 * SIDE * SIDE
    width = megabytes * 10**6 // (4 * pixels)
    rng = np.random.default_rng(0)
    shapes = {"first": (pixels, width), "second": (width, 2)}
    weights = [numpy_helper.from_array(rng.standard_normal(s, np.float32) / s[0] ** 0.5, n) for n, s in shapes.items()]
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "first"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "second"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, SIDE, SIDE])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 2])
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def measure(folder: Path, megabytes: int) -> dict[str, float]:
    write_network(folder / "net.onnx", megabytes)
    here, there = Registry(folder / "here"), Registry(folder / "there")
    settings = ImportSettings(("a", "b"), PREPROCESSING["unit"], scores="logits")
    steps = {
        "import ONNX": lambda: import_onnx(here, [folder / "net.onnx"], "net", settings),
        "publish": lambda: here.publish(here.resolve("net").folder, here.resolve("net").card()),
        "alias, with its check": lambda: here.set_alias("net", "default", 2),
        "pack": lambda: write_pack(here.resolve("net"), folder / "net.zip"),
        "import a pack": lambda: import_pack(there, folder / "net.zip"),
    }
    seconds = {}
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        seconds[name] = time.perf_counter() - start
    return seconds


def main() -> None:
    columns = []
    for megabytes in (30, 500):
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), megabytes))
    print("| Seconds | 30 MB | 500 MB |\n| --- | --- | --- |")
    for name in columns[0]:
        print(f"| {name} | {columns[0][name]:.1f} | {columns[1][name]:.1f} |")


if __name__ == "__main__":
    main()
