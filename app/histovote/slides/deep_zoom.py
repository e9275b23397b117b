"""A slide as a Deep Zoom image, which most web viewers read. Level 0 is one pixel, and each level doubles it."""

import io
import math
from dataclasses import replace

import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.errors import NotFoundError
from histovote.slides.readers.slide import Slide, pixel_level

TILE_SIDE = 254
OVERLAP = 1
_QUALITY = 85
_STEP = 4


def descriptor(size: tuple[int, int]) -> str:
    """The `.dzi` file of a slide of this width and height."""
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<Image xmlns="http://schemas.microsoft.com/deepzoom/2008" '
        f'Format="jpeg" Overlap="{OVERLAP}" TileSize="{TILE_SIDE}">'
        f'<Size Width="{size[0]}" Height="{size[1]}"/></Image>\n'
    )


class DeepZoom:
    """Any thread may ask for tiles."""

    def __init__(self, slide: Slide, overview: Pixels) -> None:
        """Low powers come from the `overview` of the whole slide, since its file may have no pyramid."""
        self._slide = slide
        self._top_level = (max(slide.size) - 1).bit_length()
        levels = [pixel_level(overview, 1)]
        while min(overview.shape[:2]) >= TILE_SIDE * _STEP:
            overview = np.asarray(Image.fromarray(overview).reduce(_STEP))
            levels.append(pixel_level(overview, levels[-1].downsample * _STEP))
        # The largest takes much memory, and is spared where the file has a level near it.
        downsample = slide.size[0] / levels[0].width
        if len(levels) > 1 and slide.level_for(downsample * max(slide.mpp)).downsample * 2.5 >= downsample:
            levels = [replace(level, downsample=level.downsample / _STEP) for level in levels[1:]]
        self._overview = Slide(levels, (0, 0, levels[0].width, levels[0].height), (1, 1), 0)

    def jpeg(self, level: int, column: int, row: int) -> bytes:
        if not 0 <= level <= self._top_level:
            raise _no_tile()
        downsample, size = 2 ** (self._top_level - level), np.array(self._slide.size)
        extent = [math.ceil(side / downsample) for side in self._slide.size]
        if not all(0 <= place * TILE_SIDE < length for place, length in zip((column, row), extent, strict=True)):
            raise _no_tile()
        corner = np.array([column, row]) * TILE_SIDE
        start, end = np.maximum(corner - OVERLAP, 0), np.minimum(corner + TILE_SIDE + OVERLAP, extent)
        source = self._overview if extent[0] <= self._overview.size[0] < size[0] else self._slide
        edges = np.minimum(np.array([start, end]) * downsample, size) * source.size / size
        (left, top), (right, bottom) = np.rint(edges).astype(int).tolist()
        box = left, top, max(right - left, 1), max(bottom - top, 1)
        pixels = source.read(box, tuple((end - start).tolist()))
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
        return file.getvalue()


def _no_tile() -> NotFoundError:
    return NotFoundError("tile_not_found", "The slide has no tile at that level, column and row.")
