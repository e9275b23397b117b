"""Grad-CAM (Selvaraju et al., arXiv:1610.02391) for every class, with no backward pass through the backbone.

Grad-CAM weighs each channel of the feature map by the mean gradient of a class's logit. Where the map is averaged
and then meets only Dense layers and ReLUs, that gradient is the product of the kernels, less the units that are off.
"""

from typing import Any

import keras
import tensorflow as tf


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


def _rectifies(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.ReLU) or getattr(layer, "activation", None) is keras.activations.relu


def class_maps(head: list[keras.Layer], feature_map: Any, results: list[Any]) -> Any:
    """`[N,h,w,C]`, before Grad-CAM's ReLU. `results` holds what each layer of `head` gave."""
    _, height, width, channels = feature_map.shape
    classes = head[-1].units
    # The gradient of each logit, [C,units], or [N,C,units] once a ReLU has made it depend on the tile.
    gradient = tf.eye(classes) / (height * width)
    for layer, result in zip(head[::-1], results[::-1], strict=True):
        if _rectifies(layer):
            gradient = gradient * tf.cast(result > 0, tf.float32)[:, None, :]
        if isinstance(layer, keras.layers.Dense):
            gradient = tf.matmul(gradient, tf.convert_to_tensor(layer.kernel), transpose_b=True)
    maps = tf.matmul(tf.reshape(feature_map, [-1, height * width, channels]), gradient, transpose_b=True)
    return tf.reshape(maps, [-1, height, width, classes])
