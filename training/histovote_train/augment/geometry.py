"""Tissue has no up or down, and scanners differ a little in scale."""

import math

from keras import ops

from histovote_train.augment.random_values import RandomValues
from histovote_train.networks.blocks import Tensor

_LEAST_SIDE = 96
"""Every backbone takes this."""

_LEAST_CROP = 5 / 8
"""Of a tile's side. Such a crop always holds the tile's middle, where some sets put what they label."""


def crop(tiles: Tensor, wanted: int, random: RandomValues) -> Tensor:
    """A square at a random place, the same for the whole batch."""
    count, whole = tiles.shape[:2]
    side = max(wanted, _LEAST_SIDE, math.ceil(_LEAST_CROP * whole))
    if side >= whole:
        return tiles
    top, left = ops.unstack(ops.cast(random.uniform(0, whole - side + 0.999, 2)[0, 0, 0], "int32"))
    return ops.slice(tiles, [0, top, left, 0], [count, side, side, 3])


def flip(pixels: Tensor, random: RandomValues) -> Tensor:
    """One of the square's eight symmetries."""
    count, side = pixels.shape[:2]
    rows = ops.reshape(ops.arange(count * side, dtype="int32"), (count, side))
    for _ in range(2):
        order = ops.where(random.chance(0.5)[..., 0, 0], ops.flip(rows, 1), rows)
        upright = ops.take(ops.reshape(pixels, (count * side, side, 3)), order, axis=0)
        pixels = ops.transpose(upright, (0, 2, 1, 3))
    places = ops.arange(count, dtype="int32") + count * ops.cast(random.chance(0.5)[:, 0, 0, 0], "int32")
    return ops.take(ops.concatenate([upright, pixels]), places, axis=0)


def rescale(pixels: Tensor, random: RandomValues) -> Tensor:
    """Shows the tile at another magnification. At a lower one, its mirror images fill the wider field."""
    side = pixels.shape[1]
    positions = ops.arange(side, dtype="float32")
    step = random.factor(0.45, 4.4)[..., 0]

    def weights() -> Tensor:
        centres = (positions[:, None] - side / 2) * step + side * random.uniform(0.3, 0.7)[..., 0]
        mirrored = side - 0.5 - ops.abs(ops.mod(centres, 2 * side) - side)
        return ops.relu(1 - ops.abs(mirrored - positions) / ops.maximum(0.8 * step, 1))

    return resample(pixels, weights(), weights())


def resample(pixels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each new row, and then each new column, is a weighted mean of the old ones. Weights are `[N,new,old]`."""
    count, side = pixels.shape[:2]
    for weights in (down, across):
        rows = ops.matmul(weights / ops.sum(weights, axis=-1, keepdims=True), ops.reshape(pixels, (count, side, -1)))
        pixels = ops.transpose(ops.reshape(rows, pixels.shape), (0, 2, 1, 3))
    return pixels


def warp(pixels: Tensor, random: RandomValues) -> Tensor:
    """Rotates, zooms and shifts, filling the corners with the tile's mirror image."""
    count, side = pixels.shape[:2]
    last = side - 1
    angle, step = random.uniform(0, 2 * math.pi), random.factor(0.72, 1.25)
    cos, sin = step * ops.cos(angle), step * ops.sin(angle)
    offsets = ops.arange(side, dtype="float32") - last / 2
    down, across = ops.reshape(offsets, (1, side, 1, 1)), ops.reshape(offsets, (1, 1, side, 1))

    def locate(offset: Tensor) -> tuple[Tensor, Tensor]:
        position = last - ops.abs(last - ops.abs(offset + last * random.uniform(0.4, 0.6)))
        whole = ops.clip(ops.floor(position), 0, last - 1)
        return ops.cast(whole, "int32"), position - whole

    row, row_part = locate(cos * down + sin * across)
    column, column_part = locate(cos * across - sin * down)
    corner = ((ops.reshape(ops.arange(count, dtype="int32"), (count, 1, 1, 1)) * side + row) * side + column)[..., 0]
    flat = ops.reshape(pixels, (-1, 3))

    def along_row(start: Tensor) -> Tensor:
        return ops.take(flat, start, axis=0) * (1 - column_part) + ops.take(flat, start + 1, axis=0) * column_part

    return along_row(corner) * (1 - row_part) + along_row(corner + side) * row_part
