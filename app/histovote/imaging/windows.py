"""Covering an image with tiles at a model's scale."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from histovote.arrays import Indices, Pixels
from histovote.errors import InputError
from histovote.imaging.picture import Picture
from histovote.imaging.resample import check_mpp, resize

MppSource = Literal["request", "file", "assumed", "none"]

SAME_SCALE = 0.03
"""Scales this close are one scale: resampling would cost sharpness and correct nothing."""

SPARE = 0.1
"""The share of a window's side that may be left uncovered, rather than spend another row or column on it."""

MIN_COVER = 0.5
"""The share of a window's side that an image must fill. The rest is mirrored."""

MAX_ENLARGEMENT = 4.25
"""Enough for a 5x scan at a 20x model. Coarser pixels no longer resolve nuclei."""

MAX_RESAMPLED_PIXELS = 128_000_000

WRONG_MPP = "mpp", "If that scale is wrong, give the right one with {}."
"""An error's option and advice."""

_ZERO = np.broadcast_to(np.intp(0), 1)


@dataclass(frozen=True, eq=False)
class Windows:
    """A grid of windows over an image. Tiles are cut on demand, so a large image is never held twice."""

    pixels: Pixels
    tile_size: int
    tops: Indices
    lefts: Indices
    field: tuple[int, int]
    """The height and width that a tile shows, in the source's pixels."""
    mpp: float | None
    """The scale that the source was taken to have."""
    mpp_source: MppSource

    @property
    def rows(self) -> int:
        return len(self.tops)

    @property
    def cols(self) -> int:
        return len(self.lefts)

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    @property
    def boxes(self) -> Indices:
        """`[n,4]`: each window's x, y, width and height in the source's pixels, row by row."""
        boxes = np.empty((self.rows, self.cols, 4), np.intp)
        boxes[..., 0] = self.lefts
        boxes[..., 1] = self.tops[:, None]
        boxes[..., 2:] = np.minimum(self.field, self.pixels.shape[:2])[::-1]
        return boxes.reshape(-1, 4)

    def tiles(self, start: int = 0, stop: int | None = None) -> Pixels:
        """`[n,T,T,3]`: the windows from `start` to `stop`, row by row. Don't write into it: it may be the image."""
        if self.pixels.shape[:2] == self.field == (self.tile_size, self.tile_size):
            return self.pixels[None][start:stop]
        numbers = range(len(self))[start:stop]
        tiles = np.empty((len(numbers), self.tile_size, self.tile_size, 3), np.uint8)
        for tile, number in zip(tiles, numbers, strict=True):
            row, col = divmod(number, self.cols)
            tile[:] = self.tile_at(self.tops[row], self.lefts[col])
        return tiles

    def tile_at(self, top: int, left: int) -> Pixels:
        """The tile with this corner. Where the image ends first, it is mirrored below and to the right."""
        height, width = self.field
        crop = self.pixels[top : top + height, left : left + width]
        if crop.shape[:2] != self.field:
            crop = np.pad(crop, ((0, height - crop.shape[0]), (0, width - crop.shape[1]), (0, 0)), "symmetric")
        return resize(crop, self.tile_size, self.tile_size)


def cut_windows(
    picture: Picture, tile_size: int, model_mpp: float | None, mpp: float | None = None, assumed: float | None = None
) -> Windows:
    """Lay a model's windows over a picture, whose scale is `mpp`, else its own, else `assumed`, else the model's.

    `assumed` does not apply to a picture of exactly one tile.
    """
    height, width = picture.pixels.shape[:2]
    if mpp is not None:
        check_mpp(mpp)
    if model_mpp is None:
        return Windows(picture.pixels, tile_size, _ZERO, _ZERO, (height, width), None, "none")

    source: MppSource = "request" if mpp else "file" if picture.mpp else "assumed"
    mpp = float(mpp or picture.mpp or (None if height == width == tile_size else assumed) or model_mpp)
    side = field_side(tile_size, model_mpp, mpp)
    _check_scale(height, width, tile_size, side, model_mpp, mpp, source)
    return Windows(picture.pixels, tile_size, _starts(height, side), _starts(width, side), (side, side), mpp, source)


def to_tile(
    picture: Picture, tile_size: int, model_mpp: float | None, mpp: float | None = None, assumed: float | None = None
) -> Pixels:
    """The one tile that stands for a labelled image: its middle at the model's scale, or all of it without one."""
    windows = cut_windows(picture, tile_size, model_mpp, mpp, assumed)
    return windows.tile_at((windows.tops[0] + windows.tops[-1]) // 2, (windows.lefts[0] + windows.lefts[-1]) // 2)


def field_side(tile_size: int, model_mpp: float, mpp: float) -> int:
    """How many pixels at `mpp` span one side of a model's tile."""
    if abs(mpp / model_mpp - 1) <= SAME_SCALE:
        return tile_size
    return max(1, round(tile_size * model_mpp / mpp))


def _starts(length: int, side: int) -> Indices:
    """Where the fewest windows that cover a length begin: overlapping evenly, or centred if a little is spare."""
    if length <= side:
        return _ZERO
    count = max(1, math.ceil(length / side - SPARE))
    margin = max(0, length - count * side) // 2
    overlap = max(0, count * side - length) / max(1, count - 1)
    return np.array([margin + round(number * (side - overlap)) for number in range(count)], np.intp)


def _check_scale(
    height: int, width: int, tile_size: int, side: int, model_mpp: float, mpp: float, source: MppSource
) -> None:
    def image() -> str:
        origin = "assumed" if source == "assumed" else f"from the {source}"
        return f"{width:,} x {height:,} pixels at {mpp:.3g} mpp ({origin})"

    if mpp / model_mpp > MAX_ENLARGEMENT:
        raise InputError(
            "too_coarse",
            f"The image is too coarse: {image()}, and the model needs {model_mpp:.3g} mpp, or at worst "
            f"{model_mpp * MAX_ENLARGEMENT:.3g}.",
            *WRONG_MPP,
        )
    if min(height, width) < side * MIN_COVER:
        raise InputError(
            "too_small",
            f"The image is too small: {image()}. The model looks at {side:,} x {side:,} such pixels, and needs "
            f"{math.ceil(side * MIN_COVER):,} or more a side.",
            *WRONG_MPP,
        )
    if height * width * (tile_size / side) ** 2 > MAX_RESAMPLED_PIXELS:
        raise InputError(
            "too_large",
            f"The image is too large: {image()} is over {MAX_RESAMPLED_PIXELS // 10**6} megapixels at the model's "
            f"{model_mpp:.3g} mpp. Crop it, or use `histovote slide`.",
        )
