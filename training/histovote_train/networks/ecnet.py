"""ECNet's networks: the SrCN segmenter with its edge step, a threshold on haematoxylin, and the attention ResNet."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from histovote_train.networks.blocks import Tensor, batch_norm, conv_norm, relu

_GAUSSIAN = np.outer([1, 2, 1], [1, 2, 1]) / 16
_INVERSE_LOG = 1 / -np.log(_GAUSSIAN)
# Keeps the root's slope finite on flat ground, where rounding would otherwise decide the answer.
_VARIANCE_FLOOR = 1e-4

# The optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_HAEMATOXYLIN = np.linalg.inv(_STAINS)[:, 0].astype(np.float32)
_THRESHOLD_SLOPE = 30.0


def edge_window(magnification: float) -> int:
    """0.15 x the magnification, rounded half up."""
    return max(2, math.floor(magnification * 3 / 20 + 0.5))


class Edges(layers.Layer):  # type: ignore[misc]
    """The red channel, smoothed; then its local standard deviation, weighted by the local brightness."""

    def __init__(self, window: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.window = window
        self.smoothing = (_INVERSE_LOG / _INVERSE_LOG.sum()).astype(np.float32)[..., None, None]

    def call(self, pixels: Tensor) -> Tensor:
        red = pixels[..., :1] / 255
        # The divisor makes up for the zeros beyond the border, which would look like an edge.
        smooth = ops.conv(red, self.smoothing, padding="same") / ops.conv(red * 0 + 1, self.smoothing, padding="same")
        variance = _local_mean(ops.square(smooth), self.window) - ops.square(_local_mean(smooth, self.window))
        return ops.sqrt(ops.relu(variance) + _VARIANCE_FLOOR) * 9 * _local_mean(smooth, 3)


class Haematoxylin(layers.Layer):  # type: ignore[misc]
    """Each pixel's amount of haematoxylin, by colour deconvolution."""

    def call(self, pixels: Tensor) -> Tensor:
        row = np.tile(_HAEMATOXYLIN, (pixels.shape[2] or 1, 1))  # As in `ScalePixels`, a whole row is faster.
        return ops.sum(ops.multiply(-ops.log((pixels + 1) / 256), row), axis=-1, keepdims=True)


def build_srcn(width: int, window: int) -> keras.Model:
    """From an image of any size to each pixel's logits of background and nucleus: 16 convolutions, no pooling."""
    pixels = keras.Input((None, None, 3))
    x = layers.Concatenate()([layers.Rescaling(1 / 127.5, offset=-1)(pixels), Edges(window)(pixels)])
    for number, kernel in enumerate([3] * 13 + [1] * 2, 1):
        x = relu(conv_norm(x, f"srcn{number}", width, kernel))
    return keras.Model(pixels, layers.Conv2D(2, 1)(x))


def srcn_segmenter(srcn: keras.Model) -> keras.Model:
    """A segmenter gives each pixel's probability of lying in a nucleus, `[N,H,W,1]`, and learns nothing."""
    segmenter = keras.Model(srcn.input, ops.sigmoid(srcn.output[..., 1:] - srcn.output[..., :1]), name="nuclei")
    segmenter.trainable = False
    return segmenter


def threshold_segmenter(threshold: float) -> keras.Model:
    pixels = keras.Input((None, None, 3))
    return keras.Model(pixels, ops.sigmoid((Haematoxylin()(pixels) - threshold) * _THRESHOLD_SLOPE), name="nuclei")


def _local_mean(x: Tensor, window: int) -> Tensor:
    return ops.average_pool(x, window, strides=1, padding="same")


MIN_SIZE = 16

_STEM, _WIDTHS = 16, (32, 64, 128)
_DILATIONS = (2, 3, 6, 8)
_ATTENTION_REDUCTION, _RESIDUAL_REDUCTION = 8, 4


def attention_resnet(x: Tensor) -> Tensor:
    """The hypercolumns: every stage's pyramid, brought to the first one's size and stacked."""
    x = layers.MaxPooling2D(2)(relu(conv_norm(x, "stem", _STEM, 3)))
    pyramids = []
    for stage, width in enumerate(_WIDTHS, 1):
        x = cbam(relu(conv_norm(x, f"stage{stage}.entry", width, 3)))
        x = layers.MaxPooling2D(2)(_residual(x, f"stage{stage}.residual"))
        pyramids.append(_pyramid(x, f"stage{stage}.pyramid"))
    first, *rest = pyramids
    return layers.Concatenate()([first, *(layers.Resizing(*first.shape[1:3])(each) for each in rest)])


def cbam(x: Tensor) -> Tensor:
    """Weighs the channels, and then the places."""
    squeeze = layers.Conv2D(x.shape[-1] // _ATTENTION_REDUCTION, 1, activation="relu")
    excite = layers.Conv2D(x.shape[-1], 1)
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(x), layers.GlobalMaxPooling2D(keepdims=True)(x)
    x = x * ops.sigmoid(excite(squeeze(pooled[0])) + excite(squeeze(pooled[1])))
    planes = layers.Concatenate()([ops.mean(x, axis=-1, keepdims=True), ops.max(x, axis=-1, keepdims=True)])
    return x * layers.Conv2D(1, 7, padding="same", activation="sigmoid")(planes)


def _residual(x: Tensor, name: str) -> Tensor:
    y = relu(conv_norm(x, f"{name}.1", x.shape[-1] // _RESIDUAL_REDUCTION, 3))
    return relu(layers.Add()([x, conv_norm(y, f"{name}.2", x.shape[-1], 3)]))


def _pyramid(x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    branches = [relu(conv_norm(x, f"{name}.point", width, 1))]
    for rate in _DILATIONS:
        y = layers.DepthwiseConv2D(3, padding="same", dilation_rate=rate, use_bias=False)(x)
        branches.append(relu(batch_norm(layers.Conv2D(width, 1, use_bias=False)(y), f"{name}.rate{rate}")))
    whole = relu(conv_norm(layers.GlobalAveragePooling2D(keepdims=True)(x), f"{name}.whole", width, 1))
    branches.append(layers.Resizing(*x.shape[1:3])(whole))
    return relu(conv_norm(layers.Concatenate()(branches), f"{name}.join", width, 1))
