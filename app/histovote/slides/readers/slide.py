"""An open slide. Its coordinates are QuPath's: level-0 pixels, counted from the corner of the scanned area."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Pixels
from histovote.imaging.resample import resize
from histovote.imaging.windows import SAME_SCALE, field_side
from histovote.runtime.threads import spread
from histovote.slides.errors import reading
from histovote.slides.readers.sources import Box, Source

_BLOCK = (4096, 512)
"""The most that a view reads at once, in a level's pixels. Wide and low suits files that are stored in strips."""


@dataclass(frozen=True, eq=False)
class Slide:
    source: Source
    mpp: tuple[float, float]
    """Across and down. They differ a little on some scanners."""

    @property
    def origin(self) -> tuple[int, int]:
        """Where the scanned area starts in the file's level 0."""
        return self.source.bounds[:2]

    @property
    def size(self) -> tuple[int, int]:
        return self.source.bounds[2:]

    @property
    def mean_mpp(self) -> float:
        return math.sqrt(self.mpp[0] * self.mpp[1])

    def field(self, tile_size: int, tile_mpp: float, level: int = 0) -> tuple[int, int]:
        """The width and height of one tile, in a level's pixels."""
        downsample = self.source.levels[level].downsample
        width, height = (field_side(tile_size, tile_mpp, mpp * downsample) for mpp in self.mpp)
        return width, height

    def level_for(self, mpp: float) -> int:
        """The coarsest level that has the detail of this scale."""
        most = mpp / max(self.mpp) * (1 + SAME_SCALE)
        fine = [
            (level.downsample, number) for number, level in enumerate(self.source.levels) if level.downsample <= most
        ]
        return max(fine, default=(1, 0))[1]

    def tile(self, x: int, y: int, tile_size: int, tile_mpp: float) -> Pixels:
        """The tile with this corner, at the scale that a model wants."""
        level = self.level_for(tile_mpp)
        downsample = self.source.levels[level].downsample
        full, wanted = self.field(tile_size, tile_mpp), self.field(tile_size, tile_mpp, level)
        left, width = _within(self.origin[0] + x, full[0], downsample, wanted[0])
        top, height = _within(self.origin[1] + y, full[1], downsample, wanted[1])
        pixels = self._read(level, left, top, width, height)
        # A level near the model's scale is not resampled, and may leave a tile a pixel or two short.
        spare = (wanted[1] - pixels.shape[0], wanted[0] - pixels.shape[1], 0)
        if any(spare):
            pixels = np.pad(pixels, [(count // 2, count - count // 2) for count in spare], "symmetric")
        return resize(pixels, tile_size, tile_size)

    def view(self, box: Box, downsample: float, shrink: Callable[[Pixels, int, int], Pixels] = resize) -> Pixels:
        """A box of any size, reduced. It is read in blocks, so a slide with no pyramid needs no more memory."""
        x, y, width, height = box
        cols, rows = max(1, round(width / downsample)), max(1, round(height / downsample))
        level = self.level_for(downsample * max(self.mpp))
        scale = self.source.levels[level].downsample
        lefts = np.rint((self.origin[0] + np.linspace(x, x + width, cols + 1)) / scale).astype(int).tolist()
        tops = np.rint((self.origin[1] + np.linspace(y, y + height, rows + 1)) / scale).astype(int).tolist()
        wide, tall = (max(1, int(side * scale / downsample)) for side in _BLOCK)
        view = np.empty((rows, cols, 3), np.uint8)

        def fill(corner: tuple[int, int]) -> None:
            row, col = corner
            part = view[row : row + tall, col : col + wide]
            right, bottom = lefts[col + part.shape[1]], tops[row + len(part)]
            block = self._read(level, lefts[col], tops[row], right - lefts[col], bottom - tops[row])
            part[:] = shrink(block, len(part), part.shape[1])

        spread(fill, [(row, col) for row in range(0, rows, tall) for col in range(0, cols, wide)])
        return view

    def _read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        # Rounding can leave a box a pixel over a level's edge.
        extent = self.source.levels[level]
        width, height = min(max(width, 1), extent.width), min(max(height, 1), extent.height)
        box = (max(0, min(x, extent.width - width)), max(0, min(y, extent.height - height)), width, height)
        with reading():
            return self.source.read(level, box)


def _within(start: int, length: int, downsample: float, most: int) -> tuple[int, int]:
    """The start and length of a level's pixels inside a span of level 0. A sliver from outside can sway a model."""
    first, end = math.ceil(start / downsample - 0.25), math.floor((start + length) / downsample + 0.25)
    count = min(end - first, most)
    return first + (end - first - count) // 2, count
