"""Xception and MobileNet v1, from `keras.applications`, which also fetches and reads their weights."""

from functools import partial
from pathlib import Path

import keras

from histovote.errors import InputError
from histovote_train.networks.backbones.table import Backbone
from histovote_train.networks.blocks import BATCH_NORM_MOMENTUM, Stages, Tensor

_WEIGHTS_SITE = "https://storage.googleapis.com/tensorflow/keras-applications"

# The builder, its least input, its file of weights, and the layer that ends each stage.
APPLICATIONS = {
    "mobilenetv1": (
        keras.applications.MobileNet,
        32,
        "mobilenet/mobilenet_1_0_224_tf_no_top.h5",
        ("conv_pw_3_relu", "conv_pw_5_relu", "conv_pw_11_relu", "conv_pw_13_relu"),
    ),
    "xception": (
        keras.applications.Xception,
        71,
        "xception/xception_weights_tf_dim_ordering_tf_kernels_notop.h5",
        ("block3_sepconv1_act", "block4_sepconv1_act", "block13_sepconv1_act", "block14_sepconv2_act"),
    ),
}


def application(name: str, weights: str) -> Backbone:
    """A backbone with no `source`: it is built with its weights in place."""
    return Backbone(partial(_stages, name, weights), "", (0.5,) * 3, (0.5,) * 3, min_size=APPLICATIONS[name][1])


def _stages(name: str, weights: str, x: Tensor) -> Stages:
    build, _, _, ends = APPLICATIONS[name]
    network = build(include_top=False, weights=None, input_tensor=x)
    if weights != "random":
        network.set_weights(_pretrained(name, weights).get_weights())
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = BATCH_NORM_MOMENTUM
    return (network.get_layer(end).output for end in ends)


def _pretrained(name: str, weights: str) -> keras.Model:
    build, _, file, _ = APPLICATIONS[name]
    source = weights if weights == "imagenet" else str(Path(weights).expanduser())
    try:
        return build(include_top=False, weights=source, input_shape=(224, 224, 3))
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        if weights == "imagenet":
            raise InputError(
                "weights_unavailable",
                f"Can't get the ImageNet weights of {name}. On a closed network, fetch {_WEIGHTS_SITE}/{file} "
                "elsewhere and give its path with --set members.NAME.weights=FILE.",
            ) from error
        raise InputError(
            "wrong_weights", f"Can't read {source} as Keras's weights for {name} without its top, such as {file}."
        ) from error
