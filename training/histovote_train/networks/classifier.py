"""Builds a member's network: scaling, a backbone, global pooling and a dense head."""

from itertools import islice
from pathlib import Path

import keras
from keras import layers

from histovote.errors import UsageError
from histovote_train.config.settings import MemberSettings
from histovote_train.networks.backbones.applications import APPLICATIONS, application
from histovote_train.networks.backbones.table import BACKBONES
from histovote_train.networks.blocks import Tensor
from histovote_train.networks.scaling import ScalePixels
from histovote_train.networks.weights import download, load_weights


def build_classifier(settings: MemberSettings, tile_size: int, classes: int) -> keras.Model:
    """A network from tiles in 0..255 to logits, with its pretrained weights in place."""
    tiles = keras.Input((tile_size, tile_size, 3), name="tiles")
    return keras.Model(tiles, add_head(add_backbone(tiles, settings), settings, classes))


def add_backbone(tiles: Tensor, settings: MemberSettings) -> Tensor:
    """The backbone's last feature map."""
    known = BACKBONES | {name: application(name, settings.weights) for name in APPLICATIONS}
    if settings.backbone not in known:
        raise UsageError("bad_recipe", f"No backbone is called {settings.backbone!r}. Use: {', '.join(sorted(known))}.")
    backbone = known[settings.backbone]
    size = max(settings.input_size or tiles.shape[1], backbone.min_size)
    x = ScalePixels(backbone, settings.colour)(tiles)
    if size != tiles.shape[1]:
        x = layers.Resizing(size, size)(x)
    stages = list(islice(backbone.stages(x), settings.stages))

    trunk = keras.Model(x, stages[-1])
    if backbone.source and settings.weights != "random":
        path = download(backbone.source) if settings.weights == "imagenet" else Path(settings.weights).expanduser()
        load_weights(trunk.layers, path)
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
