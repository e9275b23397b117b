"""Finding pen marks on a slide's overview.

Colour alone would also find blood and the blues of other stains. Unlike those, much of a pen's stroke has no texture.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage

from histovote.arrays import Flags, Pixels, evenly
from histovote.runtime.tables import join
from histovote.slides.morphology import dilate, erode

FLAT = 12
"""Neighbouring pixels of an even stroke differ by at most this many levels."""
MIN_FLAT_SHARE = 0.15
SMOOTH = 5
"""A mottled stroke's mean Laplacian at 1 mpp is under this. That of tissue in focus is 7 to 35."""
VIEWS = 12
MIN_MARK_UM2 = 10_000

Place = tuple[slice, slice]

CloseUp = Callable[[int, int], Pixels]
"""Gives a few pixels at about 1 mpp from a row and a column of the overview."""


def ink_mask(overview: Pixels, mpp: float, close_up: CloseUp) -> Flags:
    """Which pixels of a low-power view are ink."""
    ink = np.zeros(overview.shape[:2], bool)
    # Most slides have none, which a sample of the pixels is enough to show.
    step = max(1, int(MIN_MARK_UM2**0.5 / mpp / 4))
    if not any(erode(colour, 3).any() for colour in _ink_colours(overview[::step, ::step])):
        return ink
    # In strips, since the working arrays of a whole overview would take hundreds of megabytes.
    pen_colour, stain_colour = join([_ink_colours(strip) for strip in np.array_split(overview, 16)])
    flat = _is_flat(overview)
    # Ink in a colour that tissue can have must be flat throughout, or else smooth in every view.
    for place, mark in _marks(pen_colour | (stain_colour & dilate(erode(stain_colour & flat, 5), 9)), mpp):
        if flat[place][mark].mean() >= MIN_FLAT_SHARE or sum(_smooth_views(mark, place, close_up)) > VIEWS / 2:
            ink[place] |= mark
    for place, mark in _marks(dilate(erode(stain_colour, 3), 3), mpp):
        if all(_smooth_views(mark, place, close_up)):
            ink[place] |= mark
    return ink & ~_unscanned(overview)


def _marks(mask: Flags, mpp: float) -> Iterator[tuple[Place, Flags]]:
    """Each connected part that is large enough for a pen: its bounding box, and its pixels in that."""
    marks, _ = ndimage.label(mask)
    for number, place in enumerate(ndimage.find_objects(marks), 1):
        if (
            marks[place].size * mpp**2 >= MIN_MARK_UM2
            and (mark := marks[place] == number).sum() * mpp**2 >= MIN_MARK_UM2
        ):
            yield place, mark


def _unscanned(overview: Pixels) -> Flags:
    """Some scanners fill what they skip with pure black, which then reaches a corner of the slide."""
    corners = np.ix_([0, -1], [0, -1])
    if overview[corners].max(2).min() > 3:
        return np.zeros(overview.shape[:2], bool)
    parts, _ = ndimage.label(overview.max(2) <= 3)
    return dilate(np.isin(parts, parts[corners]) & (parts > 0), 3)


def _is_flat(pixels: Pixels) -> Flags:
    green = np.ascontiguousarray(pixels[..., 1])
    return dilate(green, 3) - erode(green, 3) <= FLAT


def _smooth_views(mark: Flags, place: Place, close_up: CloseUp) -> Iterator[bool]:
    """Ink lies on the coverslip, out of focus, so even a mottled stroke has no fine detail."""
    inner = np.argwhere(erode(np.pad(mark, 1), 3)[1:-1, 1:-1]) + np.array([side.start for side in place])
    if not len(inner):
        yield False
    for row, col in inner[evenly(len(inner), VIEWS)].tolist():
        yield np.abs(ndimage.laplace(close_up(row, col)[..., 1].astype(np.float32))).mean() < SMOOTH


def _ink_colours(pixels: Pixels) -> tuple[Flags, Flags]:
    """The colours of pens that H&E never has, and those that it can have: dark purple and dark red."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    # Haematoxylin and eosin both let through clearly more red and blue than green.
    blue_or_green = (red <= green + 5) & (brightest - red >= 35)
    navy = (red < 70) & (blue - red >= 35) & (5 * (red - green) <= blue - green)
    brown_or_orange = (green - blue >= 35) | ((green - blue >= 15) & (brightest < 170))
    black = (brightest < 150) & (brightest - green <= 10) & (green - np.minimum(red, blue) <= 15)
    red_ink = (red - green >= 50) & (blue - green <= 25)
    purple = (green < 110) & (blue - red >= 15)
    return blue_or_green | navy | brown_or_orange | black | (red_ink & (red - green >= 100)), purple | red_ink
