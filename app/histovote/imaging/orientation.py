"""TIFF and Exif orientation tags, which are always applied."""

import numpy as np

from histovote.arrays import Pixels


def is_transposed(orientation: int) -> bool:
    """Whether a TIFF or Exif orientation swaps height and width."""
    return orientation in (5, 6, 7, 8)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Turn pixels as viewers do, so that windows and evidence maps lie where the user sees them."""
    if is_transposed(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
