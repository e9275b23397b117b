"""Telling tissue from glass and pen marks, on an overview of the slide.

A threshold on brightness loses fat, which is glass but for thin membranes. So this looks for any trace of stain,
drops specks and the grey lines of bubbles and coverslip edges, and then fills the spaces that the traces enclose.

To find ink, colour alone would also find blood and other stains. Unlike those, much of a pen's stroke has no texture.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from histovote.arrays import Flags, Floats, Indices, Pixels, evenly
from histovote.imaging.to_rgb import is_fill
from histovote.runtime.tables import join
from histovote.slides.errors import unclear_layout, wrong_colours
from histovote.slides.readers.slide import Slide

Sample = TypeVar("Sample", np.uint8, np.bool_)

OVERVIEW_MPP = 8.0
"""Fat's membranes still show at this scale."""
MAX_OVERVIEW_PIXELS = 24_000_000
"""Enough for a whole 25 x 60 mm slide."""

MIN_TISSUE = 0.5
"""With less, a tile at the edge of a section is mostly glass, and models take it for fat."""

PINKER = 6
"""Both stains absorb green most. Tissue has this many levels less of it than red and blue, beyond the glass's tint."""
MAX_TINT = 10
DARKER = 8
"""A membrane is this many levels darker than what lies round it."""

DENSE = 190
"""Tissue with less green than this is no fat."""

INK_FRINGE_UM = 28
MEMBRANE_UM = 56
SPECK_UM2 = 500
FAT_CELL_UM = 100
HOLE_UM2 = 50_000

LINE_UM2 = 3_000
LINE_UM = 250
"""A grey line is tissue only where it is part of a net this wide, as the membranes of very pale fat are."""
GREY = 0.1
"""A mark is grey if its channels differ by less than this share of the light that it takes. Stains differ by 0.3."""


@dataclass(frozen=True, eq=False)
class Tissue:
    overview: Pixels
    mask: Flags
    ink: Flags
    """Pen marks, which are not in `mask`."""
    size: tuple[int, int]
    """The slide's width and height, which the arrays span."""

    @cached_property
    def glass_colour(self) -> NDArray[np.float64]:
        """White, if the slide shows no other glass. A thin fringe round tissue is none."""
        sample = self.overview[::2, ::2]
        glass = ~(self.mask | self.ink)[::2, ::2] & (sample[..., 1] > 180) & (sample[..., 1] < 255)
        pixels = sample[erode(glass, 3)]
        return np.median(pixels, axis=0) if len(pixels) else np.full(3, 255.0)

    def fills(self, boxes: Indices, least: float) -> Flags:
        """Which `[x, y, width, height]` hold this share of tissue. Fat's outline is vague, so it needs only half."""
        dense = self.mask & (self.overview[..., 1] < DENSE)
        # JPEG spreads a pale fringe, up to three pixels wide, round solid tissue.
        pale = self.mask & ~dilate(erode(dense, 3), 7)
        tissue_share, dense_share, pale_share = (self._share(mask, boxes) for mask in (self.mask, dense, pale))
        return (tissue_share >= least) | ((dense_share <= tissue_share / 4) & (pale_share >= least / 2))

    def _share(self, mask: Flags, boxes: Indices) -> Floats:
        sums = np.zeros(np.add(mask.shape, 1), np.int32)
        sums[1:, 1:] = mask
        for axis in (0, 1):
            np.cumsum(sums, axis, out=sums)
        extent = np.array(mask.shape[::-1])
        scale = extent / self.size
        start = np.clip(np.rint(boxes[:, :2] * scale).astype(np.intp), 0, extent - 1)
        end = np.clip(np.rint((boxes[:, :2] + boxes[:, 2:]) * scale).astype(np.intp), start + 1, extent)
        (left, top), (right, bottom) = start.T, end.T
        inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return np.asarray(inside / ((right - left) * (bottom - top)), np.float32)


def find_tissue(slide: Slide) -> Tissue:
    width, height = slide.size
    downsample = max(1.0, OVERVIEW_MPP / slide.mean_mpp, math.sqrt(width * height / MAX_OVERVIEW_PIXELS))
    size = max(1, round(width / downsample)), max(1, round(height / downsample))
    overview, mpp = slide.read((0, 0, width, height), size, _average), downsample * slide.mean_mpp
    ink = ink_mask(overview, mpp, partial(_close_up, slide, downsample))
    mask = tissue_mask(overview, mpp, ink)
    if slide.mismatched_levels and not mask.any():
        raise unclear_layout("The slide's reduced levels show something that its full-size image lacks")
    # Misread glass passes for ink. Only a dark surround, with tissue in it, can truly cover so much.
    mostly_ink = ink.any() and ink.sum() > 0.6 * np.count_nonzero(~is_fill(overview))
    if mostly_ink and (not mask.any() or overview[ink].mean(0).max() > 150):
        raise wrong_colours("most of it is dark or strongly coloured, where glass would be pale")
    return Tissue(overview, mask, ink, slide.size)


def _close_up(slide: Slide, downsample: float, row: int, col: int) -> Pixels:
    """16 x 16 pixels of 1 mpp, or of the slide's scale if that is coarser, round a pixel of the overview."""
    side = min(round(16 * max(1, 1 / slide.mean_mpp)), *slide.size)
    x, y = np.clip((np.array([col, row]) + 0.5) * downsample - side / 2, 0, np.subtract(slide.size, side)).tolist()
    return slide.read((int(x), int(y), side, side), (16, 16), _average)


def _average(pixels: Pixels, height: int, width: int) -> Pixels:
    """Any smoother filter would spread stain onto the glass beside it."""
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX))


def tissue_mask(overview: Pixels, mpp: float, ink: Flags) -> Flags:
    """Which pixels of a low-power view are tissue."""
    green = np.ascontiguousarray(overview[..., 1])
    darkness = _closing(green, _odd(MEMBRANE_UM / mpp)) - green
    pinkness: NDArray[np.int16] = np.add(overview[..., 0], overview[..., 2], dtype=np.int16) // 2 - green
    # Scanners fill what they skip with white or black.
    scanned = (green > 0) & (green < 255)
    pink = scanned & (pinkness >= _tint(green, pinkness) + PINKER)
    stained = (darkness >= DARKER) | pink
    ink = dilate(ink, _odd(2 * INK_FRINGE_UM / mpp))
    stained &= ~ink
    stained &= ~_small_parts(stained, SPECK_UM2 / mpp**2, diagonal=True)
    mask = _filled(stained, mpp)
    marks = stained & ~dilate(pink & (pinkness > darkness // 5), 3)
    if (lines := _grey_lines(overview, marks, darkness, mask, mpp)).any():
        stained &= ~dilate(lines, 3)
        mask = _filled(stained, mpp)
    return mask & ~ink


def _filled(stained: Flags, mpp: float) -> Flags:
    # A margin of glass keeps tissue from growing out to the edge, and glass at the edge from being a hole.
    gap = _odd(FAT_CELL_UM / mpp)
    margin = max(gap, math.ceil(math.sqrt(HOLE_UM2) / mpp / 2))
    closed = _closing(np.pad(stained, margin), gap)
    filled: Flags = closed | _small_parts(~closed, HOLE_UM2 / mpp**2, diagonal=False)
    return filled[margin:-margin, margin:-margin]


def _grey_lines(overview: Pixels, marks: Flags, darkness: Pixels, mask: Flags, mpp: float) -> Flags:
    """The connected `marks` that bend light but hold no stain: long, grey, and mostly outside any wide tissue."""
    parts = ndimage.label(marks, np.ones((3, 3)))[0][marks]
    side = _odd(LINE_UM / mpp)
    wide = dilate(erode(mask, side), side + 2 * _odd(FAT_CELL_UM / mpp / 2))
    sample = overview[::4, ::4][~mask[::4, ::4]]
    glass = sample[(sample[:, 1] > 180) & (sample[:, 1] < 255)]
    light = overview[marks] * (255 / np.median(glass, axis=0) if len(glass) else 1)
    size, taken, inside, red, green, blue = (
        np.bincount(parts, values, 1) for values in (None, darkness[marks], wide[marks], *light.T)
    )
    colour = np.maximum(abs((red + blue) / 2 - green), abs(red - blue) / 2)
    lines = np.zeros_like(marks)
    lines[marks] = ((size * mpp**2 >= LINE_UM2) & (colour < GREY * taken) & (inside < size / 2))[parts]
    return lines


def _closing(image: NDArray[Sample], side: int) -> NDArray[Sample]:
    """Fill in what is darker than its surroundings, and narrower than `side`."""
    return erode(dilate(image, side), side)


def _tint(green: Pixels, pinkness: NDArray[np.int16]) -> float:
    """How pink the glass is."""
    green, pinkness = green[::4, ::4], pinkness[::4, ::4]
    glass = pinkness[(green > 180) & (green < 255) & (pinkness <= MAX_TINT)]
    return max(-MAX_TINT, float(np.median(glass))) if glass.size else 0.0


def _small_parts(mask: Flags, pixels: float, *, diagonal: bool) -> Flags:
    parts, count = ndimage.label(mask, np.ones((3, 3)) if diagonal else None)
    small = np.zeros(count + 1, np.intp)
    np.add.at(small, parts, 1)
    small = small < pixels
    small[0] = False
    found: Flags = small[parts]
    return found


def _odd(size: float) -> int:
    return max(3, int(size) | 1)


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


def dilate(image: NDArray[Sample], side: int) -> NDArray[Sample]:
    """The highest value in the square round each pixel. `side` is odd. This is over ten times as fast as SciPy's."""
    return _extreme(np.maximum, image, side)


def erode(image: NDArray[Sample], side: int) -> NDArray[Sample]:
    return _extreme(np.minimum, image, side)


def _extreme(choose: np.ufunc, image: NDArray[Sample], side: int) -> NDArray[Sample]:
    image, covered = np.pad(image, side // 2, "edge"), 1
    while covered < side:
        step = min(covered, side - covered)
        image = choose(image[step:], image[:-step])
        image = choose(image[:, step:], image[:, :-step])
        covered += step
    return image
