"""The field's usual tile classifier at its best: one float ResNet-18 at 224 px in bare ONNX Runtime, batch 8."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.measure import median_seconds
from histovote.runtime.threads import cpu_budget

SHAPE = [8, 3, 224, 224]


def resnet18() -> onnx.ModelProto:
    """With batch norms folded, as any export has them, and random weights, which take the same time."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(operator: str, inputs: list[str], **settings: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"t{len(nodes)}"], **settings))
        return f"t{len(nodes) - 1}"

    def weight(*shape: int) -> str:
        values = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return str(weights[-1].name)

    def conv(x: str, before: int, after: int, kernel: int, stride: int) -> str:
        inputs = [x, weight(after, before, kernel, kernel), weight(after)]
        return add("Conv", inputs, strides=[stride] * 2, pads=[kernel // 2] * 4)

    x = add("MaxPool", [add("Relu", [conv("x", 3, 64, 7, 2)])], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    before = 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        y = conv(add("Relu", [conv(x, before, width, 3, width // before)]), width, width, 3, 1)
        x, before = add("Relu", [add("Add", [y, x if width == before else conv(x, before, width, 1, 2)])]), width
    x = add("Softmax", [add("Gemm", [add("Flatten", [add("GlobalAveragePool", [x])]), weight(8, 512)], transB=1)])
    ends = [
        [helper.make_tensor_value_info(*end)] for end in (("x", TensorProto.FLOAT, SHAPE), (x, TensorProto.FLOAT, None))
    ]
    graph = helper.make_graph(nodes, "resnet18", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def time_yardstick(seconds: float) -> float:
    """Tiles/s."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_budget()
    session = onnxruntime.InferenceSession(resnet18().SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {"x": np.random.default_rng(0).standard_normal(SHAPE, np.float32)}
    return SHAPE[0] / median_seconds(lambda: session.run(None, feed), seconds)
