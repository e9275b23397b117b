"""An open slide, and the pyramid that each reader gives. Coordinates are QuPath's: level 0, from the scanned area."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from histovote.arrays import Pixels
from histovote.imaging.picture import Scale
from histovote.imaging.resample import resize
from histovote.imaging.windows import SAME_SCALE, field_side
from histovote.runtime.threads import parallel_map
from histovote.slides.errors import reading

CACHE_BYTES = 128 * 2**20
"""Holds the file's own tiles from one row of ours to the next, so that each is decoded once."""

Box = tuple[int, int, int, int]
"""x, y, width and height."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float
    read: Callable[[Box], Pixels]
    """Reads a box that lies inside the level, in the level's own pixels. Any thread may call it."""
    reduced: tuple["Level", ...] = ()
    """The same data decoded at a smaller size, which JPEG allows. Their downsamples count from this level."""


@dataclass(frozen=True)
class Pyramid:
    levels: list[Level]
    """Finest first, with the downsamples that the file implies."""
    mpp: Scale
    bounds: Box | None = None
    """The scanned part of level 0, where that is not all of it."""
    separate: bool = False
    """Whether its colours are three grey channels."""


def pixel_level(pixels: Pixels, downsample: float) -> Level:
    """A level that is held in memory."""
    height, width = pixels.shape[:2]
    return Level(width, height, downsample, lambda box: pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]])


_RUN = 16
_BLOCK = (4096, 512)
"""The most that is read at once, in a level's pixels. Wide and low suits files that are stored in strips."""


class Slide:
    """Any thread may read from it."""

    def __init__(self, stored: list[Level], bounds: Box, mpp: tuple[float, float], mismatched: int) -> None:
        self.origin, self.size = bounds[:2], bounds[2:]
        """Where the scanned area starts in the file's level 0, and its width and height."""
        self.mpp = mpp
        """Across and down. They differ a little on some scanners."""
        self.mismatched_levels = mismatched
        """How many of the file's levels are not used, since they show something that level 0 doesn't."""
        self.levels: list[Level] = []
        for level, coarser in zip(stored, [*(each.downsample for each in stored[1:]), math.inf], strict=True):
            reduced = [replace(each, downsample=each.downsample * level.downsample) for each in level.reduced]
            self.levels += [level, *(each for each in reduced if each.downsample < 0.9 * coarser)]

    @property
    def mean_mpp(self) -> float:
        return math.sqrt(self.mpp[0] * self.mpp[1])

    def field(self, tile_size: int, tile_mpp: float, downsample: float = 1) -> tuple[int, int]:
        """The width and height that one tile covers, in the pixels of a level with this downsample."""
        width, height = (field_side(tile_size, tile_mpp, mpp * downsample) for mpp in self.mpp)
        return width, height

    def level_for(self, mpp: float) -> Level:
        """The coarsest level that has the detail of this scale."""
        most = max(1, mpp / max(self.mpp) * (1 + SAME_SCALE))
        return next(level for level in reversed(self.levels) if level.downsample <= most)

    def tiles(self, corners: Iterable[Sequence[int]], tile_size: int, tile_mpp: float) -> Pixels:
        """`[n,T,T,3]`: the tiles with these corners, at a model's scale. Neighbours in a row are read at once."""
        level = self.level_for(tile_mpp)
        full, wanted = self.field(tile_size, tile_mpp), self.field(tile_size, tile_mpp, level.downsample)
        runs: list[list[Box]] = []
        for x, y in corners:
            left, width = _within(self.origin[0] + x, full[0], level.downsample, wanted[0])
            top, height = _within(self.origin[1] + y, full[1], level.downsample, wanted[1])
            box = _inside(level, left, top, width, height)
            last = runs[-1][-1] if runs and len(runs[-1]) < _RUN else None
            if last and box[1::2] == last[1::2] and 0 < box[0] - last[0] < 1.5 * width:
                runs[-1].append(box)
            else:
                runs.append([box])
        tiles, count = np.empty((sum(map(len, runs)), tile_size, tile_size, 3), np.uint8), 0
        for run in runs:
            start, top, _, height = run[0]
            row = _read(level, start, top, max(left + width for left, _, width, _ in run) - start, height)
            for left, _, width, _ in run:
                pixels = _mirror_to(row[:, left - start : left - start + width], *wanted)
                tiles[count], count = resize(pixels, tile_size, tile_size), count + 1
        return tiles

    def read(self, box: Box, size: tuple[int, int], resample: Callable[[Pixels, int, int], Pixels] = resize) -> Pixels:
        """Any box of the slide, resampled to `size`, a width and a height. Memory grows with `size` alone."""
        x, y, width, height = box
        cols, rows = size
        steps = width / cols, height / rows
        # A side of one pixel may have been rounded up from much less, and then says nothing of the scale.
        downsample = min((step for step, count in zip(steps, size, strict=True) if count > 1), default=max(steps))
        level = self.level_for(downsample * max(self.mpp))
        lefts = np.rint((self.origin[0] + np.linspace(x, x + width, cols + 1)) / level.downsample).astype(int).tolist()
        tops = np.rint((self.origin[1] + np.linspace(y, y + height, rows + 1)) / level.downsample).astype(int).tolist()
        wide, tall = (max(1, int(side * level.downsample / step)) for side, step in zip(_BLOCK, steps, strict=True))
        pixels = np.empty((rows, cols, 3), np.uint8)

        def fill(corner: tuple[int, int]) -> None:
            row, col = corner
            part = pixels[row : row + tall, col : col + wide]
            right, bottom = lefts[col + part.shape[1]], tops[row + len(part)]
            block = _read(level, lefts[col], tops[row], right - lefts[col], bottom - tops[row])
            part[:] = resample(block, len(part), part.shape[1])

        parallel_map(fill, [(row, col) for row in range(0, rows, tall) for col in range(0, cols, wide)])
        return pixels


def _read(level: Level, x: int, y: int, width: int, height: int) -> Pixels:
    with reading():
        return level.read(_inside(level, x, y, width, height))


def _inside(level: Level, x: int, y: int, width: int, height: int) -> Box:
    """Rounding can leave a box a pixel over a level's edge."""
    width, height = min(max(width, 1), level.width), min(max(height, 1), level.height)
    return max(0, min(x, level.width - width)), max(0, min(y, level.height - height)), width, height


def _mirror_to(pixels: Pixels, width: int, height: int) -> Pixels:
    """A level near the model's scale is not resampled, and may leave a tile a pixel or two short."""
    if spare := height - len(pixels):
        pixels = np.concatenate([pixels[: spare // 2][::-1], pixels, pixels[::-1][: spare - spare // 2]])
    if spare := width - pixels.shape[1]:
        pixels = np.hstack([pixels[:, : spare // 2][:, ::-1], pixels, pixels[:, ::-1][:, : spare - spare // 2]])
    return pixels


def _within(start: int, length: int, downsample: float, most: int) -> tuple[int, int]:
    """The start and length of a level's pixels inside a span of level 0. One more can change an answer."""
    first, end = math.ceil(start / downsample - 0.25), math.floor((start + length) / downsample + 0.25)
    count = min(end - first, most)
    return first + (end - first - count) // 2, count
