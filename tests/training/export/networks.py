"""Small networks with the kinds of layer that the exporter must handle, and heads fitted to the synthetic tiles."""

from functools import cache

import keras
import numpy as np
from keras import layers, ops

from histovote_train.networks.backbones import BACKBONES
from histovote_train.networks.blocks import BatchNorm
from histovote_train.networks.classifier import ScalePixels
from tests.synthetic import CLASSES, make_tiles

SIZE = 30
TILES, LABELS = make_tiles(12, size=SIZE, seed=1)
HELD_OUT, HELD_OUT_LABELS = make_tiles(10, size=SIZE, seed=2)


def _norm(x):
    spread = keras.initializers.RandomUniform(0.5, 1.5)
    return BatchNorm(gamma_initializer=spread, beta_initializer="random_normal")(x)


def _scaled(tiles):
    return (tiles - np.float32([180, 140, 170])) * np.float32([1 / 60, 1 / 70, 1 / 50])


def _pooled(x):
    return layers.GlobalAveragePooling2D(name="features")(layers.Identity(name="feature_map")(x))


def _residual(tiles):
    x = layers.ReLU()(_norm(layers.Conv2D(16, 3, 2, use_bias=False)(layers.ZeroPadding2D(1)(_scaled(tiles)))))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    y = layers.ReLU(6)(_norm(layers.Conv2D(32, 1, use_bias=False)(x)))
    y = layers.ReLU(6)(_norm(layers.DepthwiseConv2D(3, padding="same", use_bias=False)(y)))
    return _pooled(layers.ReLU()(x + _norm(layers.Conv2D(16, 1)(y))))


def _grey(tiles):
    x = ScalePixels(BACKBONES["resnet18"], "grey")(tiles)
    return _pooled(layers.Conv2D(32, 5, activation="relu")(x))


def _dense_block(tiles):
    x = layers.Conv2D(16, 3, activation="relu")(ScalePixels(BACKBONES["resnet18"], "standardised")(tiles))
    x = layers.Concatenate()([x, layers.Conv2D(8, 3, padding="same", dilation_rate=2)(layers.ReLU()(_norm(x)))])
    return _pooled(layers.Conv2D(16, 1, activation="relu")(layers.AveragePooling2D(2)(layers.ReLU()(_norm(x)))))


def _attention(tiles):
    # 30 x float32(19 / 30) is just under 19.
    x = layers.Conv2D(16, 3, activation="relu")(layers.Resizing(19, 19)(_scaled(tiles)))
    x = x * layers.Dense(16, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = x * layers.Conv2D(1, 3, padding="same", activation="sigmoid")(ops.max(x, axis=-1, keepdims=True))
    return _pooled(layers.Conv2D(16, 3, 2, padding="same", activation="relu")(layers.UpSampling2D()(x)))


def _flatten(tiles):
    x = layers.MaxPooling2D(4)(layers.Conv2D(8, 3, activation="relu")(_scaled(tiles)))
    return layers.Dense(24, activation="relu", name="features")(layers.Flatten()(x))


def _hidden(tiles):
    x = layers.Dropout(0.5)(layers.Dense(32, activation="relu")(_residual(tiles)))
    return layers.Dense(24, activation="relu")(x)


def _no_convolution(tiles):
    return _pooled(layers.Dense(16, activation="relu")(_scaled(tiles)))


TRUNKS = {
    "residual": _residual,
    "dense_block": _dense_block,
    "grey": _grey,
    "attention": _attention,
    "flatten": _flatten,
    "hidden": _hidden,
    "no_convolution": _no_convolution,
}


@cache
def network(kind):
    """Shared: don't change its weights."""
    keras.utils.set_random_seed(0)
    tiles = keras.Input((SIZE, SIZE, 3))
    trunk = TRUNKS[kind](tiles)
    inputs = np.c_[keras.Model(tiles, trunk)(TILES.astype(np.float32)), np.ones(len(TILES))]
    ridge = 0.03 * len(inputs) * inputs.var(axis=0).mean() * np.eye(inputs.shape[1])
    fitted = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ (8 * np.eye(len(CLASSES))[LABELS]))
    logits = (last := layers.Dense(fitted.shape[1]))(trunk)
    last.set_weights([fitted[:-1], fitted[-1]])
    return keras.Model(tiles, logits)
