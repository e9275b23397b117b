"""What every reader gives: the levels of an image pyramid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import InputError

CACHE_BYTES = 128 * 2**20
"""Holds the file's own tiles from one row of ours to the next, so that each is decoded once."""

Box = tuple[int, int, int, int]
"""x, y, width and height."""

StatedMpp = tuple[float, float] | InputError | None
"""The scale that a file states, across and down, or why it can't be used."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float
    read: Callable[[Box], Pixels]
    """Reads a box that lies inside the level, in the level's own pixels. Any thread may call it."""
    reduced: tuple["Level", ...] = ()
    """The same data decoded at a smaller size, which JPEG allows. Their downsamples count from this level."""


@dataclass(frozen=True)
class Pyramid:
    levels: list[Level]
    """Finest first, with the downsamples that the file implies."""
    mpp: StatedMpp
    bounds: Box | None = None
    """The scanned part of level 0, where that is not all of it."""


def pixel_level(pixels: Pixels, downsample: float) -> Level:
    """A level that is held in memory."""
    height, width = pixels.shape[:2]
    return Level(width, height, downsample, lambda box: pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]])


def on_white(image: Image.Image) -> Pixels:
    """The RGB pixels of an RGBA image. What a scanner left out is transparent, and stands for glass."""
    if image.getchannel("A").getextrema()[0] != 255:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
