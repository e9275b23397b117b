"""The twelve-layer CNN of the horizontal voting paper. Its table of layers is lost, so the widths are ours."""

import keras
from keras import layers

from histovote_train.config.settings import MemberSettings

_WIDTHS = (16, 32, 32, 32)
_MIN_SIZE = 46
"""What four unpadded convolutions and pools reduce to one pixel."""


def build_plain(settings: MemberSettings, tile_size: int, classes: int) -> keras.Model:
    """Four convolutions with their max pools, a flattening, the hidden dense layers, and the logits."""
    tiles = keras.Input((tile_size, tile_size, 3), name="tiles")
    x = layers.Rescaling(1 / 127.5, offset=-1)(tiles)
    if (size := max(settings.input_size or tile_size, _MIN_SIZE)) != tile_size:
        x = layers.Resizing(size, size)(x)
    for width in _WIDTHS:
        x = layers.MaxPooling2D(2)(layers.Conv2D(width, 3, activation="relu")(x))
    x = layers.Flatten(name="features")(x)
    for width in settings.hidden:
        x = layers.Dense(width, activation="relu")(x)
    x = layers.Dropout(settings.dropout)(x) if settings.dropout else x
    return keras.Model(tiles, layers.Dense(classes, name="logits")(x))
