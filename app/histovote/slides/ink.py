"""Finding pen marks on a slide's overview.

Colour alone would also find blood and the blues of other stains. Unlike those, much of a pen's stroke has no texture.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from histovote.arrays import Flags, Pixels, evenly
from histovote.slides.morphology import dilate, erode

FLAT = 12
"""Neighbouring pixels of an even stroke differ by at most this many levels."""
MIN_FLAT_SHARE = 0.15
SMOOTH = 5
"""A mottled stroke's mean Laplacian at 1 mpp is under this. That of tissue in focus is 7 to 35."""
MIN_MARK_UM2 = 10_000

CloseUp = Callable[[int, int], Pixels]
"""Gives a few pixels at about 1 mpp from a row and a column of the overview."""


def ink_mask(overview: Pixels, mpp: float, close_up: CloseUp) -> Flags:
    """Which pixels of a low-power view are ink."""
    ink = np.zeros(overview.shape[:2], bool)
    # Most slides have none, which a sample of the pixels is enough to show.
    step = max(1, int(MIN_MARK_UM2**0.5 / mpp / 4))
    pen_colour, stain_colour = _ink_colours(sample := overview[::step, ::step])
    if not (erode(pen_colour, 3) | (erode(stain_colour, 3) & _is_flat(sample))).any():
        return ink
    (pen_colour, stain_colour), flat = _ink_colours(overview), _is_flat(overview)
    # Ink in a colour that tissue can have must be flat throughout.
    marks, _ = ndimage.label(pen_colour | (stain_colour & dilate(erode(stain_colour & flat, 5), 9)))
    for number, (rows, cols) in enumerate(ndimage.find_objects(marks), 1):
        if marks[rows, cols].size * mpp**2 < MIN_MARK_UM2:
            continue
        mark = marks[rows, cols] == number
        if mark.sum() * mpp**2 >= MIN_MARK_UM2 and (
            flat[rows, cols][mark].mean() >= MIN_FLAT_SHARE or _is_smooth(mark, (rows.start, cols.start), close_up)
        ):
            ink[rows, cols] |= mark
    return ink


def _is_flat(pixels: Pixels) -> Flags:
    green = np.ascontiguousarray(pixels[..., 1])
    return dilate(green, 3) - erode(green, 3) <= FLAT


def _is_smooth(mark: Flags, corner: tuple[int, int], close_up: CloseUp) -> bool:
    """Ink lies on the coverslip, out of focus, so even a mottled stroke has no fine detail."""
    places = np.argwhere(erode(mark, 3)) + corner
    views = [close_up(row, col)[..., 1] for row, col in places[evenly(len(places), 8)].tolist()]
    details = [np.abs(ndimage.laplace(view.astype(np.float32))).mean() for view in views]
    return bool(details and np.median(details) < SMOOTH)


def _ink_colours(pixels: Pixels) -> tuple[Flags, Flags]:
    """The colours of pens that H&E never has, and those that it can have: dark purple and dark red."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    # Haematoxylin and eosin both let through clearly more red and blue than green.
    blue_or_green = (red <= green + 5) & (brightest - red >= 35)
    navy = (red < 70) & (blue - red >= 35) & (5 * (red - green) <= blue - green)
    # Pure black is what a scanner skipped.
    black = (brightest > 3) & (brightest < 150) & (brightest - green <= 10) & (green - np.minimum(red, blue) <= 15)
    red_ink = (red - green >= 50) & (blue - green <= 25)
    purple = (green < 110) & (blue - red >= 15)
    return blue_or_green | navy | black | (red_ink & (red - green >= 100)), purple | red_ink
