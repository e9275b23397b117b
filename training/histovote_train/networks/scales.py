"""A feature map from every resolution of a backbone. Early layers describe texture, which ImageNet's last ones drop."""

import keras
import numpy as np
from keras import layers

from histovote.arrays import Floats
from histovote_train.networks.blocks import Tensor

_STANDARDISER = "standardiser"

_QUIET = 0.05
"""Of the typical deviation, added to each channel's, so that a nearly dead one is not blown up into noise."""


def join_scales(trunk: list[keras.Layer], output: Tensor) -> Tensor:
    """Each resolution's last activation, averaged onto the grid of the trunk's output, and that output."""
    rectified = [layer.output for layer in trunk if isinstance(layer, layers.ReLU)]
    *finer, last = {each.shape[1]: each for each in [*rectified, output]}.values()
    maps = [*(_onto_grid(each, last.shape[1]) for each in finer), last]
    standard = [
        layers.BatchNormalization(epsilon=1e-6, trainable=False, name=f"{_STANDARDISER}-{place}")(each)
        for place, each in enumerate(maps)
    ]
    return layers.Concatenate()(standard)


def standardisers(network: keras.Model) -> list[keras.Layer]:
    return [layer for layer in network.layers if layer.name.startswith(_STANDARDISER)]


def standardise(network: keras.Model, features: Floats) -> None:
    """Makes the network's features, of which these are a sample, centred and of about unit deviation."""
    found = standardisers(network)
    ends = np.cumsum([layer.output.shape[-1] for layer in found])
    for layer, own in zip(found, np.split(features, ends[:-1], axis=1), strict=True):
        deviation = own.std(axis=0)
        layer.moving_mean.assign(own.mean(axis=0))
        layer.moving_variance.assign(np.square(deviation + _QUIET * deviation.mean()))


def _onto_grid(x: Tensor, cells: int) -> Tensor:
    stride = x.shape[1] // cells
    return layers.AveragePooling2D(x.shape[1] - (cells - 1) * stride, stride)(x)
