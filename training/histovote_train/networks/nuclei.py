"""ECNet's two ways to find nuclei: the SrCN segmenter with its edge step, and a threshold on haematoxylin."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from histovote_train.networks.blocks import Tensor, conv_norm, relu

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
        return ops.sum(ops.multiply(-ops.log((pixels + 1) / 256), _HAEMATOXYLIN), axis=-1, keepdims=True)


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
