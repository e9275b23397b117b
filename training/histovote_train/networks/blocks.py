"""Layers that the backbones share. Each takes the name that its weights have in the source checkpoint."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import keras
from keras import layers

# Keras's own 0.99 leaves the statistics of ImageNet in place for most of a short run.
MOMENTUM = 0.9


class BatchNorm(keras.layers.BatchNormalization):  # type: ignore[misc]
    """It is one TensorFlow operation, and so one ONNX node. Keras's own takes a dozen passes over each map."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs, training=training)
        import tensorflow as tf

        normalise = partial(tf.compat.v1.nn.fused_batch_norm, inputs, self.gamma, self.beta, epsilon=self.epsilon)
        if not (training and self.trainable):
            return normalise(self.moving_mean, self.moving_variance, is_training=False)[0]
        outputs, *statistics = normalise()
        for moving, current in zip((self.moving_mean, self.moving_variance), statistics, strict=True):
            moving.assign(self.momentum * moving + (1 - self.momentum) * current)
        return outputs


Tensor: TypeAlias = Any
Stages: TypeAlias = Iterator[Tensor]
"""A backbone yields the output of each of its stages, so that a caller can stop early."""


def layer_name(source_name: str) -> str:
    """The Keras name of a checkpoint's module. Keras on PyTorch allows no dots."""
    return source_name.replace(".", "-")


def conv(
    x: Tensor,
    name: str,
    filters: int | None,
    kernel: int | tuple[int, int],
    stride: int = 1,
    *,
    pad: bool = True,
    bias: bool = False,
) -> Tensor:
    """A convolution, depthwise when `filters` is None, padded evenly on both sides as PyTorch does."""
    padding = "same" if pad and stride == 1 else "valid"
    if pad and stride > 1 and isinstance(kernel, int) and kernel > 1:
        x = layers.ZeroPadding2D(kernel // 2)(x)
    settings = {"strides": stride, "padding": padding, "use_bias": bias, "name": layer_name(name)}
    if filters is None:
        return layers.DepthwiseConv2D(kernel, **settings)(x)
    return layers.Conv2D(filters, kernel, kernel_initializer="he_normal", **settings)(x)


def batch_norm(x: Tensor, name: str, epsilon: float = 1e-5) -> Tensor:
    return BatchNorm(momentum=MOMENTUM, epsilon=epsilon, name=layer_name(name))(x)


def relu(x: Tensor, ceiling: float | None = None) -> Tensor:
    return layers.ReLU(ceiling)(x)


def conv_norm(x: Tensor, name: str, filters: int | None, kernel: int, stride: int = 1) -> Tensor:
    """A convolution and its batch norm, stored as `name.conv` and `name.bn`."""
    return batch_norm(conv(x, f"{name}.conv", filters, kernel, stride), f"{name}.bn")


def stem_pool(x: Tensor) -> Tensor:
    """The 3x3 max pool of ResNet and DenseNet. It follows a ReLU, so zeros are a neutral border."""
    return layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
