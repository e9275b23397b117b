"""Checking a pyramid's pixels: that its levels agree with each other, and that its colours were read rightly.

Files seldom state a level's scale, and its size can mislead: some writers fill each level out to whole tiles. A level
can also be blank, or show something else. Tissue is found on a coarse level and read from a fine one, so the two
must agree.
"""

from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histovote.arrays import Floats, Pixels
from histovote.imaging import errors
from histovote.imaging.formats.tiff import DARK_FIELD
from histovote.imaging.to_rgb import from_ycbcr, is_fill, is_ycbcr
from histovote.slides.errors import wrong_colours
from histovote.slides.readers.slide import Level

_WINDOW = 48
"""The side of a compared window, in the coarser level's pixels."""
_CELLS = 12
"""Windows are averaged to this many cells a side, so that a shift of a pixel and the writer's filter don't matter."""
_WINDOWS = 8
_MIN_CONTRAST = 1.5
"""The least standard deviation of a window's cells, in grey levels. Clean glass has less."""
_MAX_MISMATCH = 0.6
"""The root mean square difference between two windows, as a share of their contrast. Unrelated ones have about 1.4."""

Corners = NDArray[np.intp]


def check_levels(levels: list[Level]) -> list[Level]:
    """The levels, from the finest up, that show the same image, each with the downsample at which it does."""
    if len(levels) == 1:
        return levels
    corners, ratios = detailed_windows(levels[-1]), []
    for coarse, fine in zip(levels[:0:-1], levels[-2::-1], strict=True):
        if (ratio := matching_ratio(fine, coarse, corners)) is None:
            return check_levels(levels[:-1])
        ratios.append(ratio)
        corners = detailed_within(fine, corners, ratio)
    downsamples = np.cumprod([1.0, *reversed(ratios)]).tolist()
    return [replace(level, downsample=downsample) for level, downsample in zip(levels, downsamples, strict=True)]


def check_colours(levels: list[Level], separate: bool) -> list[Level]:
    """The levels in RGB, whatever their label says. `separate` channels may turn out to be fluorescence."""
    sample = _scanned_sample(levels[-1])
    if is_ycbcr(sample):
        return [_from_ycbcr(level) for level in levels]
    # Glass in RGB, decoded as YCbCr, is clipped to magenta. That can't be undone.
    if np.mean((sample[..., 0] > 250) & (sample[..., 1] < 170) & (sample[..., 2] > 250)) > 0.2:
        raise wrong_colours("its glass is magenta, as when RGB pixels are labelled YCbCr")
    if separate and 0 < np.median(sample.max(2)) < DARK_FIELD:
        raise errors.multi_channel("3 separate channels on a dark field")
    return levels


def _scanned_sample(level: Level) -> Pixels:
    """A few windows from all over the level, side by side, passing over what the scanner skipped."""
    wide, tall = min(_WINDOW, level.width), min(_WINDOW, level.height)
    corners = np.random.default_rng(0).integers((level.width - wide + 1, level.height - tall + 1), size=(256, 2))
    windows = (level.read((x, y, wide, tall)) for x, y in corners.tolist())
    scanned = list(islice((window for window in windows if not is_fill(window).all()), 2 * _WINDOWS))
    return np.hstack(scanned or [np.zeros((1, 1, 3), np.uint8)])


def _from_ycbcr(level: Level) -> Level:
    return replace(level, read=lambda box: from_ycbcr(level.read(box)), reduced=tuple(map(_from_ycbcr, level.reduced)))


def detailed_windows(level: Level) -> Corners:
    """The corners of a few windows with much contrast, spread over the level. None, if it is blank."""
    side = min(max(max(level.width, level.height) // 8 // _WINDOW, 1), 5) * _WINDOW
    blocks = [(x, y) for y in range(0, level.height, side) for x in range(0, level.width, side)]
    found: list[tuple[float, tuple[int, int]]] = []
    for count, number in enumerate(np.random.default_rng(0).permutation(len(blocks))):
        if count >= 64 and found:
            break
        x, y = blocks[number]
        contrast, corner = _best_window(level, x, y, side)
        if contrast >= _MIN_CONTRAST:
            found.append((contrast, corner))
    return np.array([corner for _, corner in sorted(found, reverse=True)[:_WINDOWS]], np.intp).reshape(-1, 2)


def detailed_within(fine: Level, corners: Corners, ratio: float) -> Corners:
    """For each window of a coarser level, the window of `fine` inside it that has most contrast."""
    starts = (corners * ratio).astype(int).tolist()
    return np.array([_best_window(fine, x, y, round(ratio * _WINDOW))[1] for x, y in starts], np.intp)


def _best_window(level: Level, x: int, y: int, side: int) -> tuple[float, tuple[int, int]]:
    """The contrast and the corner of a square's most detailed window."""
    wide, tall = min(side, level.width), min(side, level.height)
    x, y = min(x, level.width - wide), min(y, level.height - tall)
    across, down = max(wide // _WINDOW, 1), max(tall // _WINDOW, 1)
    box = (x, y, min(across * _WINDOW, wide), min(down * _WINDOW, tall))
    cells = _cells(level, box, (across * _CELLS, down * _CELLS))
    contrasts = cells.reshape(down, _CELLS, across, _CELLS).std((1, 3))
    row, col = divmod(int(contrasts.argmax()), across)
    return float(contrasts.max()), (x + col * _WINDOW, y + row * _WINDOW)


def matching_ratio(fine: Level, coarse: Level, corners: Corners, limit: float = _MAX_MISMATCH) -> float | None:
    """How many of `fine`'s pixels make one of `coarse`'s, judged by these windows of it. None if nothing fits."""
    if not len(corners):
        return None
    stated = coarse.downsample / fine.downsample
    # Filling out makes a level larger than its scale implies, and cutting to whole tiles makes it a little smaller.
    padded = [ratio for ratio in (2, 3, 4, 8, 16, 32, 64) if 0.7 * stated < ratio < 4.5 * stated]
    others = [ratio for ratio in padded if abs(coarse.width - fine.width / ratio) <= 2048 and ratio != stated]
    best, least = None, limit
    for ratio in (stated, *others):
        mismatches = sorted(_mismatch(fine, coarse, x, y, ratio) for x, y in corners.tolist())
        # A quarter may differ, since a scanner can leave tiles out of one level and not of another.
        if (mismatch := mismatches[len(mismatches) * 3 // 4 - (len(mismatches) % 4 == 0)]) < least:
            best, least = ratio, mismatch
        if best == round(stated):
            break
    return best


def _mismatch(fine: Level, coarse: Level, x: int, y: int, ratio: float) -> float:
    wide = min(_WINDOW, coarse.width - x, int(fine.width / ratio) - x)
    tall = min(_WINDOW, coarse.height - y, int(fine.height / ratio) - y)
    if min(wide, tall) < 1:
        return np.inf
    size = max(1, wide * _CELLS // _WINDOW), max(1, tall * _CELLS // _WINDOW)
    box = int(x * ratio), int(y * ratio), int(wide * ratio), int(tall * ratio)
    one, other = _cells(coarse, (x, y, wide, tall), size), _cells(fine, box, size)
    return float((one - other).std() / max(one.std(), other.std(), 2 * _MIN_CONTRAST))


def _cells(level: Level, box: tuple[int, int, int, int], size: tuple[int, int]) -> Floats:
    green = Image.fromarray(np.ascontiguousarray(level.read(box)[..., 1]))
    return np.asarray(green.resize(size, Image.Resampling.BOX), np.float32)
