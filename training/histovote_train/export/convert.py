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
from histovote.runtime.graph_file import session_options
from histovote_train.export.class_maps import class_maps, dense_head
from histovote_train.export.draft import OPSET, Draft
from histovote_train.export.node_fusion import fuse_nodes
from histovote_train.export.pixel_scaling import vectorise_pixel_scaling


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


def convert(traced: Any, name: str) -> Draft:
    """The graph of `trace`'s function. `name` is the member's, for messages."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    model, _ = tf2onnx.convert.from_function(traced, traced.input_signature, opset=OPSET)
    # tf2onnx keeps an operator that it can't convert, and only logs it.
    if unknown := sorted({node.op_type for node in model.graph.node if not onnx.defs.has(node.op_type)}):
        raise ModelError("export_failed", f"Member {name} uses operations that ONNX lacks: {', '.join(unknown)}")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    simple = _simplify(_round_scales_up(Draft.read(model)).model())
    return vectorise_pixel_scaling(fuse_nodes(Draft.read(simple)))


def _round_scales_up(draft: Draft) -> Draft:
    """A Resize's size is its input's times a float32, rounded down: 150 x float32(96 / 150) would give 95."""
    for name in {node.input[2] for node in draft.nodes if node.op_type == "Resize"} & draft.constants.keys():
        scales = draft.constants[name]
        draft.constants[name] = np.where(scales * 4096 % 1 == 0, scales, np.nextafter(scales, np.float32(np.inf)))
    return draft


def _simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants, batch norms and pads, and cancel transposes. At this level the result suits any device."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "simple.onnx")
        options = session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(path)
