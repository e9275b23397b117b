"""Telling tissue from glass.

A threshold on brightness loses fat, which is glass but for thin membranes. So this looks for any trace of stain,
drops the specks, and then fills the spaces that the traces enclose.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.slides.slide import Slide

OVERVIEW_MPP = 8.0
"""Fat's membranes still show at this scale."""
MAX_OVERVIEW_PIXELS = 24_000_000
"""Enough for a whole 25 x 60 mm slide."""

PINKER = 6
"""Both stains absorb green most. Tissue has this many levels less of it than red and blue, beyond the glass's tint."""
MAX_TINT = 10
DARKER = 8
"""A membrane is this many levels darker than what lies round it."""

MEMBRANE_UM = 56
SPECK_UM2 = 500
FAT_CELL_UM = 100
HOLE_UM2 = 50_000


@dataclass(frozen=True, eq=False)
class Tissue:
    overview: Pixels
    mask: Flags
    size: tuple[int, int]
    """The slide's width and height, which both arrays span."""

    def share(self, boxes: Indices) -> Floats:
        """How much of each `[x, y, width, height]` is tissue."""
        sums = np.zeros(np.add(self.mask.shape, 1), np.int32)
        sums[1:, 1:] = self.mask
        for axis in (0, 1):
            np.cumsum(sums, axis, out=sums)
        extent = np.array(self.mask.shape[::-1])
        scale = extent / self.size
        start = np.clip(np.rint(boxes[:, :2] * scale).astype(np.intp), 0, extent - 1)
        end = np.clip(np.rint((boxes[:, :2] + boxes[:, 2:]) * scale).astype(np.intp), start + 1, extent)
        (left, top), (right, bottom) = start.T, end.T
        inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return np.asarray(inside / ((right - left) * (bottom - top)), np.float32)


def find_tissue(slide: Slide) -> Tissue:
    width, height = slide.size
    downsample = max(1.0, OVERVIEW_MPP / slide.mean_mpp, math.sqrt(width * height / MAX_OVERVIEW_PIXELS))
    overview = slide.view((0, 0, width, height), downsample)
    return Tissue(overview, tissue_mask(overview, downsample * slide.mean_mpp), slide.size)


def tissue_mask(overview: Pixels, mpp: float) -> Flags:
    """Which pixels of a low-power view are tissue."""
    green = np.ascontiguousarray(overview[..., 1])
    darkness = ndimage.black_tophat(green, _odd(MEMBRANE_UM / mpp))
    pinkness = (overview[..., 0].astype(np.int16) + overview[..., 2]) // 2 - green
    stained = (darkness >= DARKER) | (pinkness >= _tint(green, pinkness) + PINKER)
    stained &= ~_small_parts(stained, SPECK_UM2 / mpp**2, diagonal=True)
    closed = _close(stained, _odd(FAT_CELL_UM / mpp))
    return closed | _small_parts(~closed, HOLE_UM2 / mpp**2, diagonal=False)


def _tint(green: Pixels, pinkness: np.ndarray) -> float:
    """How pink the glass is. Pure white is left out, since scanners fill what they skip with it."""
    green, pinkness = green[::4, ::4], pinkness[::4, ::4]
    glass = pinkness[(green > 180) & (green < 255) & (pinkness <= MAX_TINT)]
    return max(0.0, float(np.median(glass))) if glass.size else 0.0


def _close(mask: Flags, size: int) -> Flags:
    # Beyond the edge lies glass. Otherwise tissue near an edge would grow out to it.
    closed: Flags = ndimage.grey_closing(np.pad(mask, size), size)[size:-size, size:-size]
    return closed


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
