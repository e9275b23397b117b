"""What every reader gives: the levels of an image pyramid."""

from collections.abc import Callable
from dataclasses import dataclass

from histovote.arrays import Pixels
from histovote.imaging.picture import Scale

CACHE_BYTES = 128 * 2**20
"""Holds the file's own tiles from one row of ours to the next, so that each is decoded once."""

Box = tuple[int, int, int, int]
"""x, y, width and height."""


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
    mpp: Scale
    bounds: Box | None = None
    """The scanned part of level 0, where that is not all of it."""
    separate: bool = False
    """Whether its colours are three grey channels."""


def pixel_level(pixels: Pixels, downsample: float) -> Level:
    """A level that is held in memory."""
    height, width = pixels.shape[:2]
    return Level(width, height, downsample, lambda box: pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]])
