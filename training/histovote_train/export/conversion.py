"""From a Keras network to a clean float32 graph with the inputs and outputs that every member has."""

import logging
import tempfile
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
    head = dense_head(network)
    taps = [network.outputs[0], network.get_layer("features").output]
    if head:
        taps += [network.get_layer("feature_map").output, *(layer.output for layer in head)]
    tapped = keras.Model(network.inputs[0], taps)

    def outputs(tiles: Any) -> dict[str, Any]:
        logits, features, *rest = tapped(tf.cast(tiles, tf.float32), training=False)
        named = {"probabilities": tf.nn.softmax(logits), "features": features}
        return named | ({"class_maps": class_maps(head, rest[0], rest[1:])} if head else {})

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
    return vectorise_pixel_scaling(fuse_nodes(GraphBuilder.read(simple)))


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


# Grad-CAM (Selvaraju et al., arXiv:1610.02391) for every class, with no backward pass through the backbone.
#
# Grad-CAM weighs each channel of the feature map by the mean gradient of a class's logit. Where the map is averaged
# and then meets only Dense layers and ReLUs, that gradient is the product of the kernels, less the units that are off.


def dense_head(network: keras.Model) -> list[keras.Layer] | None:
    """The layers from `features` to the logits, or None unless there is a feature map and they are such a stack."""
    if "feature_map" not in {layer.name for layer in network.layers}:
        return None
    makers = {id(layer.output): layer for layer in network.layers}
    head: list[keras.Layer] = []
    layer = makers.get(id(network.outputs[0]))
    while layer is not None and layer.name != "features":
        if not _is_piecewise_linear(layer):
            return None
        head.insert(0, layer)
        layer = makers.get(id(layer.input))
    return head if layer is not None and head and isinstance(head[-1], keras.layers.Dense) else None


def _is_piecewise_linear(layer: keras.Layer) -> bool:
    if type(layer) in (keras.layers.Dense, keras.layers.Activation):
        return layer.activation in (keras.activations.linear, keras.activations.relu)
    if type(layer) is keras.layers.ReLU:
        return layer.max_value is None and not layer.negative_slope and not layer.threshold
    return type(layer) in (keras.layers.Dropout, keras.layers.Identity)


def class_maps(head: list[keras.Layer], feature_map: Any, results: list[Any]) -> Any:
    """`[N,h,w,C]`, before Grad-CAM's ReLU. `results` holds what each layer of `head` gave."""
    _, height, width, channels = feature_map.shape
    classes = head[-1].units
    # The gradient of each logit, [C,units], or [N,C,units] once a ReLU has made it depend on the tile.
    gradient = tf.eye(classes) / (height * width)
    for layer, result in zip(head[::-1], results[::-1], strict=True):
        if isinstance(layer, keras.layers.ReLU) or getattr(layer, "activation", None) is keras.activations.relu:
            gradient = gradient * tf.cast(result > 0, tf.float32)[:, None, :]
        if isinstance(layer, keras.layers.Dense):
            gradient = tf.matmul(gradient, tf.convert_to_tensor(layer.kernel), transpose_b=True)
    maps = tf.matmul(tf.reshape(feature_map, [-1, height * width, channels]), gradient, transpose_b=True)
    return tf.reshape(maps, [-1, height, width, classes])


def fuse_nodes(source: GraphBuilder) -> GraphBuilder:
    graph = source.copy(nodes=False)
    makers = {name: node for node in source.nodes for name in node.output}
    for node in source.nodes:
        before = makers.get(node.input[0], onnx.NodeProto()) if node.input else onnx.NodeProto()
        if not (_pad_inside_pool(graph, node, before, makers) or _join_batch_norm(graph, node, before)):
            graph.nodes.append(node)
    return graph.pruned()


def is_rectifier(node: onnx.NodeProto, constants: dict[str, Array]) -> bool:
    """Whether the node is a ReLU, with or without a ceiling."""
    return bool(node.op_type == "Relu" or (node.op_type == "Clip" and constants.get(node.input[1]) == 0))


def _pad_inside_pool(
    graph: GraphBuilder, pool: onnx.NodeProto, pad: onnx.NodeProto, makers: dict[str, onnx.NodeProto]
) -> bool:
    """After a ReLU, a border of zeros never wins a max pool, so the pool's own padding does the same with no copy."""
    if (pad.op_type, pool.op_type) != ("Pad", "MaxPool") or len(pad.input) != 2 or pad.input[1] not in graph.constants:
        return False
    settings = attributes(pool)
    sides = graph.constants[pad.input[1]].reshape(2, -1)
    if (
        not is_rectifier(makers.get(pad.input[0], onnx.NodeProto()), graph.constants)
        or attributes(pad).get("mode", b"constant") != b"constant"
        or settings.get("auto_pad", b"NOTSET") != b"NOTSET"
        or any(settings.get("pads", ()))
        or sides[:, :2].any()
        or (sides[:, 2:] >= settings["kernel_shape"]).any()
    ):
        return False
    graph.add("MaxPool", *pad.input[:1], named=pool.output[0], **settings | {"pads": sides[:, 2:].ravel().tolist()})
    return True


def _join_batch_norm(graph: GraphBuilder, add: onnx.NodeProto, multiply: onnx.NodeProto) -> bool:
    """A batch norm with no convolution before it, as in DenseNet, arrives as a product and a sum."""
    if (multiply.op_type, add.op_type) != ("Mul", "Add"):
        return False
    gain, shift = (graph.constants.get(node.input[1], np.empty(0)) for node in (multiply, add))
    if gain.size < 2 or not gain.shape == shift.shape == (1, gain.size, 1, 1):
        return False
    mean, variance = np.zeros(gain.size, np.float32), np.ones(gain.size, np.float32)
    # cuDNN has refused an epsilon below 1e-5.
    inputs = [multiply.input[0], gain.ravel(), shift.ravel(), mean, variance - np.float32(2**-10)]
    graph.add("BatchNormalization", *inputs, named=add.output[0], epsilon=2**-10)
    return True


_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ONE_COLOUR = ((3,), (1, 3), (1, 1, 3))


def vectorise_pixel_scaling(source: GraphBuilder) -> GraphBuilder:
    """Make arithmetic on `[N,H,W,3]` work on whole rows. ONNX Runtime would start a new loop for each pixel.

    That takes almost as long as all the layers of a small int8 network.
    """
    graph, shapes = source.copy(nodes=False), source.shapes()
    for node in source.nodes:
        shape, output = shapes.get(node.input[0], ()) if node.input else (), node.output[0]
        if len(shape) != 4 or shape[3] not in (1, 3) or min(shape[1:3]) < 2:
            graph.nodes.append(node)
        elif node.op_type in _ARITHMETIC and shape[3] == 3 and shapes.get(node.input[1], ())[-3:] in _ONE_COLOUR:
            graph.add(node.op_type, node.input[0], _add_row(graph, node.input[1], shape, f"{output}.row"), named=output)
        elif node.op_type == "ReduceMean" and {"keepdims": 1} | attributes(node) == {"axes": [1, 2], "keepdims": 1}:
            _add_mean_colour(graph, node, shape[3])
        else:
            graph.nodes.append(node)
    return graph.pruned()


def _add_row(graph: GraphBuilder, colour: str, shape: tuple[int, ...], name: str) -> str:
    if colour not in graph.constants:
        return graph.add("Expand", colour, np.array(shape[2:], np.int64), named=name)
    graph.constants[name] = np.tile(graph.constants[colour].ravel(), (shape[2], 1))
    return name


def _add_mean_colour(graph: GraphBuilder, node: onnx.NodeProto, channels: int) -> None:
    output = node.output[0]
    # ReduceMean sums in an order that depends on the batch, and int8 would magnify that last bit.
    planes = graph.add("Transpose", *node.input, named=f"{output}.planes", perm=[0, 3, 1, 2])
    means = graph.add("GlobalAveragePool", planes, named=f"{output}.means")
    graph.add("Reshape", means, np.array([-1, 1, 1, channels], np.int64), named=output)
