"""Builds a member's network: scaling, a backbone, global pooling and a dense head."""

from itertools import islice
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from histovote.errors import UsageError
from histovote_train.config import Colour, MemberSettings
from histovote_train.networks.backbones import BACKBONES, Backbone
from histovote_train.networks.blocks import Tensor
from histovote_train.networks.weights import is_exported, load_exported, load_pretrained

# Added to a tile's deviation, in grey levels, so that the noise of blank glass is not blown up into texture.
_DEVIATION_FLOOR = 12.0


class ScalePixels(layers.Layer):  # type: ignore[misc]
    """Centres and scales pixels: by ImageNet's statistics, or by each tile's own, which removes its tint.

    It works on whole rows. ONNX Runtime would otherwise start a new loop for each pixel, which takes almost as long as
    all the layers of a small int8 network.
    """

    def __init__(self, backbone: Backbone, colour: Colour, **settings: Any) -> None:
        super().__init__(**settings)
        self.colour = colour
        self.mean = 255 * np.array(backbone.mean, np.float32)
        self.gain = 1 / (255 * np.array(backbone.deviation, np.float32))

    def call(self, pixels: Tensor) -> Tensor:
        if self.colour == "rgb":
            row = pixels.shape[2], 1
            return ops.multiply(ops.subtract(pixels, np.tile(self.mean, row)), np.tile(self.gain, row))
        if self.colour == "grey":
            pixels = ops.mean(pixels, axis=-1, keepdims=True)
        centred = pixels - _mean_colour(pixels)
        deviation = ops.sqrt(_mean_colour(ops.square(centred / 16))) * 16
        scaled = centred / (deviation + _DEVIATION_FLOOR)
        return ops.concatenate([scaled] * 3, axis=-1) if self.colour == "grey" else scaled


def _mean_colour(pixels: Tensor) -> Tensor:
    """As a row. It is taken plane by plane, since ONNX Runtime's order of summing would else depend on the batch."""
    _, height, width, channels = pixels.shape
    planes = ops.reshape(ops.transpose(pixels, (0, 3, 1, 2)), (-1, channels, height * width, 1))
    return ops.tile(ops.reshape(ops.mean(planes, axis=(2, 3)), (-1, 1, 1, channels)), (1, 1, width, 1))


def build_classifier(settings: MemberSettings, tile_size: int, classes: int) -> keras.Model:
    """A network from tiles in 0..255 to logits, with its pretrained weights in place."""
    tiles = keras.Input((tile_size, tile_size, 3), name="tiles")
    network = keras.Model(tiles, add_head(add_backbone(tiles, settings), settings, classes))
    if is_exported(settings.weights):
        load_exported(network, Path(settings.weights).expanduser())
    return network


def add_backbone(tiles: Tensor, settings: MemberSettings) -> Tensor:
    """The backbone's last feature map."""
    if settings.backbone not in BACKBONES:
        raise UsageError("bad_recipe", f"No backbone is called {settings.backbone!r}. Use: {', '.join(BACKBONES)}.")
    backbone = BACKBONES[settings.backbone]
    size = max(settings.input_size or tiles.shape[1], backbone.min_size)
    x = ScalePixels(backbone, settings.colour)(tiles)
    if size != tiles.shape[1]:
        x = layers.Resizing(size, size)(x)
    stages = list(islice(backbone.stages(x), settings.stages))

    if settings.weights != "random" and not is_exported(settings.weights):
        load_pretrained(backbone.source, keras.Model(x, stages[-1]), settings.weights)
    frozen = stages if settings.freeze == "all" else stages[: settings.freeze]
    if frozen:
        keras.Model(x, frozen[-1]).trainable = False
    return stages[-1]


def backbone_layers(network: keras.Model) -> list[keras.Layer]:
    """A classifier's layers from its first convolution to its feature map, in order."""
    first = next(place for place, layer in enumerate(network.layers) if layer.weights)
    return list(network.layers[first : network.layers.index(network.get_layer("feature_map"))])


def add_head(feature_map: Tensor, settings: MemberSettings, classes: int) -> Tensor:
    """Logits. The exporter finds the layers `feature_map` and `features` by name."""
    x = layers.GlobalAveragePooling2D(name="features")(layers.Identity(name="feature_map")(feature_map))
    for width in settings.hidden:
        x = layers.Dense(width, activation="relu")(x)
    return layers.Dense(classes, name="logits")(layers.Dropout(settings.dropout)(x))
