"""Optical density, in which stains add up (the Beer-Lambert law)."""

import numpy as np

from histovote.arrays import Floats, Pixels

MIN_DENSITY = 0.15
"""A pixel is stained when every channel absorbs this much: Macenko's threshold."""

MIN_STAINED_PIXELS = 64
MIN_STAINED_SHARE = 0.02
SAMPLE = 4096

_DENSITY = -np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)
_LIGHTEST = int(255 * np.exp(-MIN_DENSITY))


def to_density(pixels: Pixels) -> Floats:
    """`[3,n]`: the optical density of each pixel."""
    return _DENSITY.take(pixels.reshape(-1, 3)).T


def mix(stains: Floats, amounts: Floats) -> Pixels:
    """`[n,3]`: the pixels that show `amounts [2,n]` of `stains [2,3]`."""
    light = amounts.T @ -stains
    np.clip(light, -20, 0, out=light)
    np.exp(light, out=light)
    light *= 255
    return np.rint(light, out=light).astype(np.uint8)


def stained_sample(tile: Pixels) -> Floats | None:
    """`[3,n]`: the density of an even sample of a tile's stained pixels, or None if it has too few to judge by."""
    pixels = tile.reshape(-1, 3)
    red, green, blue = pixels.T
    stained = np.flatnonzero(np.maximum(np.maximum(red, green), blue) <= _LIGHTEST)
    if len(stained) < max(MIN_STAINED_PIXELS, MIN_STAINED_SHARE * len(pixels)):
        return None
    if len(stained) > SAMPLE:
        stained = stained[np.arange(SAMPLE) * len(stained) // SAMPLE]
    return np.ascontiguousarray(to_density(pixels.take(stained, axis=0)))


def percentile(values: Floats, percent: float) -> Floats:
    """The nearest-rank percentile along the last axis, at a fraction of `np.percentile`'s cost."""
    rank = round(percent / 100 * (values.shape[-1] - 1))
    return np.partition(values, rank)[..., rank]
