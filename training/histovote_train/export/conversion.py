"""From a Keras network to a clean float32 graph with the inputs and outputs that every member has."""

import logging
import tempfile
from itertools import dropwhile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

from histovote.errors import ModelError
from histovote.runtime.graph_builder import OPSET, Array, GraphBuilder, attributes
from histovote.runtime.graph_file import session_options


def trace(network: keras.Model) -> Any:
    """The network as a `tf.function` from uint8 tiles to the outputs, by name."""
    taps = {"logits": network.output, "features": network.get_layer("features").output}
    head = _dense_head(network)
    if head:
        taps |= {layer.name: layer.output for layer in (network.get_layer("feature_map"), *head)}
    tapped = keras.Model(network.input, taps)

    def outputs(tiles: Any) -> dict[str, Any]:
        results = tapped(tf.cast(tiles, tf.float32), training=False)
        named = {"probabilities": tf.nn.softmax(results["logits"]), "features": results["features"]}
        return named | ({"class_maps": _class_maps(head, results)} if head else {})

    signature = [tf.TensorSpec((None, *network.inputs[0].shape[1:]), tf.uint8, name="tiles")]
    return tf.function(outputs, input_signature=signature, autograph=False)


def convert(traced: Any, name: str) -> GraphBuilder:
    """The graph of `trace`'s function. `name` is the member's, for messages."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    model, _ = tf2onnx.convert.from_function(traced, traced.input_signature, opset=OPSET)
    # tf2onnx keeps an operator that it can't convert, and only logs it.
    if unknown := sorted({node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}):
        raise ModelError("export_failed", f"Member {name} uses operations that ONNX lacks: {', '.join(unknown)}")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    simple = _simplify(_round_scales_up(GraphBuilder.read(model)).model())
    return _pad_inside_pools(GraphBuilder.read(simple))


def _round_scales_up(graph: GraphBuilder) -> GraphBuilder:
    """A Resize's size is its input's times a float32, rounded down: 150 x float32(96 / 150) would give 95."""
    for name in {node.input[2] for node in graph.nodes if node.op_type == "Resize"} & graph.constants.keys():
        scales = graph.constants[name]
        graph.constants[name] = np.where(scales * 4096 % 1 == 0, scales, np.nextafter(scales, np.float32(np.inf)))
    return graph


def _simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants, batch norms and pads, and cancel transposes. At this level the result suits any device."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "simple.onnx")
        options = session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(path)


def _pad_inside_pools(graph: GraphBuilder) -> GraphBuilder:
    """After a ReLU, a border of zeros never wins a max pool, so the pool's own padding does the same with no copy."""
    rectified = {node.output[0] for node in graph.nodes if is_rectifier(node, graph.constants)}
    pads = {node.output[0]: node for node in graph.nodes if node.op_type == "Pad" and node.input[0] in rectified}
    fused = graph.copy(nodes=False)
    for node in graph.nodes:
        if node.op_type == "MaxPool" and (pad := pads.get(node.input[0])):
            sides = graph.constants[pad.input[1]].reshape(2, -1)[:, 2:].ravel().tolist()
            fused.add("MaxPool", pad.input[0], named=node.output[0], **attributes(node) | {"pads": sides})
        else:
            fused.nodes.append(node)
    return fused.pruned()


def is_rectifier(node: onnx.NodeProto, constants: dict[str, Array]) -> bool:
    """Whether the node is a ReLU, with or without a ceiling."""
    return bool(node.op_type == "Relu" or (node.op_type == "Clip" and constants.get(node.input[1]) == 0))


# Grad-CAM (Selvaraju et al., arXiv:1610.02391) for every class, with no backward pass through the backbone.
#
# Grad-CAM weighs each channel of the feature map by the mean gradient of a class's logit. Where the map is averaged
# and then meets only Dense layers and ReLUs, that gradient is the product of the kernels, less the units that are off.


def _dense_head(network: keras.Model) -> list[keras.layers.Dense]:
    """The layers that `add_head` put on the feature map. A network that ends otherwise has no `feature_map`."""
    after = dropwhile(lambda layer: layer.name != "feature_map", network.layers)
    return [layer for layer in after if isinstance(layer, keras.layers.Dense)]


def _class_maps(head: list[keras.layers.Dense], results: dict[str, Any]) -> Any:
    """`[N,h,w,C]`, before Grad-CAM's ReLU. `results` holds what `feature_map` and each layer of `head` gave."""
    _, height, width, channels = results["feature_map"].shape
    classes = head[-1].units
    # The gradient of each logit, [C,units], or [N,C,units] once a ReLU has made it depend on the tile.
    gradient = tf.eye(classes) / (height * width)
    for layer in reversed(head):
        if layer.activation is keras.activations.relu:
            gradient = gradient * tf.cast(results[layer.name] > 0, tf.float32)[:, None, :]
        gradient = tf.matmul(gradient, tf.convert_to_tensor(layer.kernel), transpose_b=True)
    maps = tf.matmul(tf.reshape(results["feature_map"], [-1, height * width, channels]), gradient, transpose_b=True)
    return tf.reshape(maps, [-1, height, width, classes])
