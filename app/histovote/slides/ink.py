"""Finding pen marks on a slide's overview.

Colour alone would also find blood and the blues of other stains. Unlike those, much of a pen's stroke has no texture.
"""

import numpy as np
from scipy import ndimage

from histovote.arrays import Flags, Pixels
from histovote.slides.morphology import dilate, erode

FLAT = 12
"""Neighbouring pixels of a stroke differ by at most this many levels."""
MIN_FLAT_SHARE = 0.15
MIN_MARK_UM2 = 10_000


def ink_mask(overview: Pixels, mpp: float) -> Flags:
    """Which pixels of a low-power view are blue, green, black or red ink."""
    ink = np.zeros(overview.shape[:2], bool)
    # Most slides have none, which a sample of the pixels is enough to show.
    step = max(1, int(MIN_MARK_UM2**0.5 / mpp / 4))
    if not erode(_has_ink_colour(overview[::step, ::step]), 3).any():
        return ink
    marks, _ = ndimage.label(_has_ink_colour(overview))
    for number, slices in enumerate(ndimage.find_objects(marks), 1):
        if marks[slices].size * mpp**2 < MIN_MARK_UM2:
            continue
        mark, green = marks[slices] == number, overview[slices][..., 1]
        flat = mark & (dilate(green, 3) - erode(green, 3) <= FLAT)
        if mark.sum() * mpp**2 >= MIN_MARK_UM2 and flat.sum() >= MIN_FLAT_SHARE * mark.sum():
            ink[slices] |= mark
    return ink


def _has_ink_colour(pixels: Pixels) -> Flags:
    """Haematoxylin and eosin both let through clearly more red and blue than green."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    blue_or_green = (red <= green + 5) & (brightest - red >= 35)
    # Pure black is what a scanner skipped.
    black = (brightest > 3) & (brightest < 150) & (brightest - green <= 10) & (green - np.minimum(red, blue) <= 15)
    bright_red = (red - green >= 100) & (blue - green <= 25)
    coloured: Flags = blue_or_green | black | bright_red
    return coloured
