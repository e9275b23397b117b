"""Xception and MobileNet v1, from `keras.applications`, which also fetches and reads their weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras

from histovote.errors import InputError
from histovote_train.networks.batch_norm import MOMENTUM
from histovote_train.networks.blocks import Stages, Tensor

_WEIGHTS_SITE = "https://storage.googleapis.com/tensorflow/keras-applications"


@dataclass(frozen=True)
class Application:
    build: Callable[..., keras.Model]
    file: str
    """Its ImageNet weights, on Keras's site."""
    stage_ends: tuple[str, ...]
    """The name of each stage's last layer."""

    def stages(self, x: Tensor) -> Stages:
        network = self.build(include_top=False, weights=None, input_tensor=x)
        for layer in network.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = MOMENTUM
        return (network.get_layer(end).output for end in self.stage_ends)

    def load(self, trunk: keras.Model, weights: str) -> None:
        source = weights if weights == "imagenet" else str(Path(weights).expanduser())
        try:
            pretrained = self.build(include_top=False, weights=source, input_shape=(224, 224, 3))
        except Exception as error:  # Keras reports a failed download as a bare Exception.
            if weights == "imagenet":
                raise InputError(
                    "weights_unavailable",
                    f"Can't get Keras's ImageNet weights. On a closed network, fetch {_WEIGHTS_SITE}/{self.file} "
                    "elsewhere and give its path with --set members.NAME.weights=FILE.",
                ) from error
            raise InputError(
                "wrong_weights", f"Can't read {source} as Keras's weights for this backbone, such as {self.file}."
            ) from error
        trunk.set_weights(pretrained.get_weights()[: len(trunk.weights)])


MOBILENET_V1 = Application(
    keras.applications.MobileNet,
    "mobilenet/mobilenet_1_0_224_tf_no_top.h5",
    ("conv_pw_3_relu", "conv_pw_5_relu", "conv_pw_11_relu", "conv_pw_13_relu"),
)
XCEPTION = Application(
    keras.applications.Xception,
    "xception/xception_weights_tf_dim_ordering_tf_kernels_notop.h5",
    ("block3_sepconv1_act", "block4_sepconv1_act", "block13_sepconv1_act", "block14_sepconv2_act"),
)
