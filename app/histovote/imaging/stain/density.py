"""Optical density, in which stains add up (the Beer-Lambert law)."""

import numpy as np

from histovote.arrays import Floats, Pixels

LIGHTEST = 198
"""Brighter pixels are glass. This grey is a lightness of 80%."""

MIN_STAINED_PIXELS = 64
MIN_STAINED_SHARE = 0.02
MIN_BREADTH = 0.025
MIN_CENTRED_BREADTH = 0.05
"""How far colours stray from one line, against how far they run along it. The line passes through white, or, for one
stain on tinted glass, through the mean colour."""

_DENSITY = -np.log(np.maximum(np.arange(256), 1) / 255).astype(np.float32)
_LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)


def to_density(pixels: Pixels) -> Floats:
    """`[3,n]`: the optical density of each pixel."""
    return _DENSITY.take(pixels.reshape(-1, 3).T, mode="wrap")


def mix(stains: Floats, amounts: Floats) -> Pixels:
    """`[n,3]`: the pixels that show `amounts [2,n]` of `stains [2,3]`."""
    light = -stains.T @ amounts
    np.clip(light, -20, 0, out=light)
    np.exp(light, out=light)
    light *= 255
    light += 0.5
    return np.stack(tuple(light.astype(np.uint8)), axis=1)


def stained_sample(tile: Pixels, size: int) -> Floats | None:
    """`[3,n]`: the density of up to `size` stained pixels, evenly chosen. None for a blank, tiny or one-stain tile."""
    pixels = tile.reshape(-1, 3)
    stained = np.flatnonzero(pixels.astype(np.float32) @ _LUMA < LIGHTEST)
    if len(stained) < max(MIN_STAINED_PIXELS, MIN_STAINED_SHARE * len(pixels)):
        return None
    if len(stained) > size:
        stained = stained[np.arange(size) * len(stained) // size]
    density = to_density(pixels.take(stained, axis=0))
    mean, spread = moments(density)
    _, across, along = np.linalg.eigvalsh(np.array([spread + mean * mean[:, None], spread])).T
    return density if (across > along * [MIN_BREADTH**2, MIN_CENTRED_BREADTH**2]).all() else None


def moments(density: Floats) -> tuple[Floats, Floats]:
    """The mean `[3]` and covariance `[3,3]` of `density [3,n]`."""
    mean = density.sum(axis=1) / density.shape[1]
    centred = density - mean[:, None]
    return mean, np.vecdot(centred[:, None], centred) / density.shape[1]


def percentile(values: Floats, percent: float) -> Floats:
    """The nearest-rank percentile along the last axis, at a fraction of `np.percentile`'s cost."""
    rank = round(percent / 100 * (values.shape[-1] - 1))
    return np.partition(values, rank)[..., rank]
