"""The first step of a network: from pixels in 0..255 to what its backbone expects."""

from typing import Any

import numpy as np
from keras import layers, ops

from histovote_train.config.settings import Colour
from histovote_train.networks.backbones.table import Backbone
from histovote_train.networks.blocks import Tensor

# Added to a tile's deviation, in grey levels, so that the noise of blank glass is not blown up into texture.
_DEVIATION_FLOOR = 12.0


class ScalePixels(layers.Layer):  # type: ignore[misc]
    """Centres and scales pixels: by ImageNet's statistics, or by each tile's own, which removes its tint."""

    def __init__(self, backbone: Backbone, colour: Colour, **settings: Any) -> None:
        super().__init__(**settings)
        self.colour = colour
        self.mean = 255 * np.array(backbone.mean, np.float32)
        self.gain = 1 / (255 * np.array(backbone.deviation, np.float32))

    def call(self, pixels: Tensor) -> Tensor:
        if self.colour == "rgb":
            return ops.multiply(ops.subtract(pixels, self.mean), self.gain)
        if self.colour == "grey":
            pixels = ops.mean(pixels, axis=-1, keepdims=True)
        centred = pixels - ops.mean(pixels, axis=(1, 2), keepdims=True)
        deviation = ops.sqrt(ops.mean(ops.square(centred / 16), axis=(1, 2), keepdims=True)) * 16
        scaled = centred / (deviation + _DEVIATION_FLOOR)
        return ops.concatenate([scaled] * 3, axis=-1) if self.colour == "grey" else scaled
