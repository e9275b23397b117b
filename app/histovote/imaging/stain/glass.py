"""Keeping glass and fat as pale as they were while the tissue round them is normalised."""

import numpy as np

from histovote.arrays import Pixels

GLASS = 220
"""A pixel whose three channels are all this bright is glass."""


def tissue_pixels(tile: Pixels) -> Pixels:
    """`[n,3]`: the pixels that are not glass."""
    return tile.reshape(-1, 3).compress(_darkest_channel(tile).ravel() < GLASS, axis=0)


def limit_change(tile: Pixels, normalised: Pixels, max_gain: float) -> Pixels:
    """Move each pixel towards its normalised colour, but by no more than would make it `max_gain` times as dark.

    Darkness is counted from `GLASS`, so glass doesn't move at all, and there is no edge where it ends.
    """
    change = np.subtract(normalised, tile, dtype=np.float32)
    allowed = np.maximum(GLASS - _darkest_channel(tile).astype(np.float32), 0) * (max_gain - 1)
    size = np.abs(change)
    largest = np.maximum(np.maximum(size[..., 0], size[..., 1]), np.maximum(size[..., 2], 1))
    change *= np.minimum(allowed / largest, 1)[..., None]
    limited: Pixels = (change + tile + 0.5).astype(np.uint8)
    return limited


def _darkest_channel(tile: Pixels) -> Pixels:
    darkest: Pixels = np.minimum(np.minimum(tile[..., 0], tile[..., 1]), tile[..., 2])
    return darkest
