"""Tissue has no up or down, and scanners differ a little in scale."""

import math

from keras import ops

from histovote_train.augment.draws import Draws
from histovote_train.networks.blocks import Tensor

_LEAST_SIDE = 96
"""Every backbone takes this."""

_LEAST_CROP = 5 / 8
"""Of a tile's side. Such a crop always holds the tile's middle, where some sets put what they label."""


def crop(tiles: Tensor, wanted: int, draws: Draws) -> Tensor:
    """A square at a random place, the same for the whole batch."""
    count, whole = tiles.shape[:2]
    side = max(wanted, _LEAST_SIDE, math.ceil(_LEAST_CROP * whole))
    if side >= whole:
        return tiles
    top, left = ops.unstack(ops.cast(draws.uniform(0, whole - side + 0.999, 2)[0, 0, 0], "int32"))
    return ops.slice(tiles, [0, top, left, 0], [count, side, side, 3])


def flip(pixels: Tensor, draws: Draws) -> Tensor:
    """One of the square's eight symmetries."""
    pixels = ops.where(draws.chance(0.5), ops.flip(pixels, 1), pixels)
    pixels = ops.where(draws.chance(0.5), ops.flip(pixels, 2), pixels)
    return ops.where(draws.chance(0.5), ops.transpose(pixels, (0, 2, 1, 3)), pixels)


def warp(pixels: Tensor, draws: Draws) -> Tensor:
    """Rotates, zooms and shifts, filling the corners with the tile's mirror image."""
    count, side = pixels.shape[:2]
    last = side - 1
    angle, step = draws.uniform(0, 2 * math.pi), draws.factor(0.72, 1.25)
    cos, sin = step * ops.cos(angle), step * ops.sin(angle)
    offsets = ops.arange(side, dtype="float32") - last / 2
    down, across = ops.reshape(offsets, (1, side, 1, 1)), ops.reshape(offsets, (1, 1, side, 1))

    def locate(offset: Tensor) -> tuple[Tensor, Tensor]:
        position = last - ops.abs(last - ops.abs(offset + last * draws.uniform(0.4, 0.6)))
        whole = ops.clip(ops.floor(position), 0, last - 1)
        return ops.cast(whole, "int32"), position - whole

    row, row_part = locate(cos * down + sin * across)
    column, column_part = locate(cos * across - sin * down)
    corner = ((ops.reshape(ops.arange(count, dtype="int32"), (count, 1, 1, 1)) * side + row) * side + column)[..., 0]
    flat = ops.reshape(pixels, (-1, 3))

    def along_row(start: Tensor) -> Tensor:
        return ops.take(flat, start, axis=0) * (1 - column_part) + ops.take(flat, start + 1, axis=0) * column_part

    return along_row(corner) * (1 - row_part) + along_row(corner + side) * row_part
