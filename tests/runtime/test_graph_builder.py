import numpy as np
import onnx

from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_builder import GraphBuilder, rename, store_weights

KERNEL = np.random.default_rng(0).normal(size=(40, 10))
ROWS = np.random.default_rng(1).normal(size=(3, 40)).astype(np.float32)


def linear():
    graph = GraphBuilder()
    product = graph.add("MatMul", graph.input("x", ["N", 40]), KERNEL)
    graph.add("Mul", product, np.ones(10))
    graph.output("y", graph.add("Add", product, graph.input("bias", [10], default=np.ones(10))), ["N", 10])
    return graph


def test_a_graph_computes_and_holds_only_what_its_outputs_need():
    model = linear().model()
    onnx.checker.check_model(model)
    assert [node.op_type for node in model.graph.node] == ["MatMul", "Add", "Identity"]
    np.testing.assert_allclose(linear().load().feed({"x": ROWS}, ["y"])["y"], ROWS @ KERNEL + 1, atol=1e-4)


def test_a_stored_graph_can_be_extended_again_and_again(tmp_path):
    linear().write(path := tmp_path / "a.onnx", "a.weights")
    for step in range(3):
        rename(model := onnx.load(path, load_external_data=False), {"y": f"y{step}"})
        graph = GraphBuilder.read(model)
        graph.outputs = []
        graph.output("y", graph.add("Add", f"y{step}", 1.0))
        graph.write(path)
    assert path.stat().st_size < 4 * KERNEL.size
    np.testing.assert_allclose(CpuGraph(path).feed({"x": ROWS}, ["y"])["y"], ROWS @ KERNEL + 4, atol=1e-4)


def test_graphs_store_equal_weights_once(tmp_path):
    store_weights([linear(), linear()], path := tmp_path / "weights")
    assert path.stat().st_size == 4 * KERNEL.size
