"""Which tiles of a slide hold tissue, and reading them, with a faded slide's contrast restored."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from histovote.arrays import Flags, Indices, Pixels, evenly
from histovote.slides.annotations import check_on_slide
from histovote.slides.readers.slide import Slide
from histovote.slides.tissue import MIN_TISSUE, Tissue, find_tissue

USUAL_CONTRAST = 170
"""How many levels less green than glass the darkest parts of a well-stained section have on the overview."""
MIN_GAIN, MAX_GAIN = 1.15, 6.0
MIN_REJECTED = 0.05
SAMPLE = 96


@dataclass(frozen=True, eq=False)
class Tiling:
    slide: Slide
    tissue: Tissue
    boxes: Indices
    """`[N,4]`: each tile's x, y, width and height, row by row."""
    tile_size: int
    tile_mpp: float
    contrast_gain: float = 1.0
    """How many times further from the glass's colour each pixel is moved. It is over 1 only for a faded slide."""

    def __len__(self) -> int:
        return len(self.boxes)

    def read(self, rows: slice | Indices) -> Pixels:
        """`[n,T,T,3]`: the tiles of these rows of `boxes`. Any thread may call it."""
        tiles = self.slide.tiles(self.boxes[rows, :2].tolist(), self.tile_size, self.tile_mpp)
        return with_contrast(tiles, self.tissue.glass_colour, self.contrast_gain)


def with_contrast(tiles: Pixels, glass_colour: NDArray[np.float64], gain: float) -> Pixels:
    if gain == 1:
        return tiles
    glass = glass_colour[:, None]
    table = np.minimum(glass - (glass - np.arange(256)) * gain, np.maximum(glass, np.arange(256)))
    image = Image.fromarray(tiles.reshape(-1, tiles.shape[2], 3)).point(table.clip(0).round().ravel().tolist())
    return np.asarray(image).reshape(tiles.shape)


def restore_contrast(tiling: Tiling, rejects: Callable[[Pixels], Flags]) -> Tiling:
    """The tiling with a contrast gain, if its slide is pale H&E and the gain halves what the model rejects.

    One pale tile can't show whether it is H&E, so a model may reject it, but the slide as a whole can.
    The condition keeps fat as it is, and the slides of a model that was trained on pale ones.
    """
    if not len(tiling) or (gain := contrast_gain(tiling.tissue)) < MIN_GAIN:
        return tiling
    restored, rows = replace(tiling, contrast_gain=gain), evenly(len(tiling), SAMPLE)
    rejected = rejects(tiling.read(rows)).mean()
    return restored if rejected >= MIN_REJECTED and rejects(restored.read(rows)).mean() <= rejected / 2 else tiling


def contrast_gain(tissue: Tissue) -> float:
    """The gain that would give the tissue the usual contrast, or 1 if its colour is not that of H&E."""
    step = max(1, int((tissue.mask.sum() / 100_000) ** 0.5))
    pixels = tissue.overview[::step, ::step][tissue.mask[::step, ::step]]
    if not len(pixels):
        return 1.0
    absorbed = tissue.glass_colour - pixels
    red, green, blue = absorbed.mean(0)
    if green <= 1.1 * max(red, blue, 1):  # Both stains absorb green most.
        return 1.0
    return round(float(np.clip(USUAL_CONTRAST / np.percentile(absorbed[:, 1], 98), 1, MAX_GAIN)), 2)


def tile_slide(
    slide: Slide, tile_size: int, tile_mpp: float, min_tissue: float = MIN_TISSUE, area: shapely.Geometry | None = None
) -> Tiling:
    """Find the tiles that hold enough tissue and, given an area, have their centre in it."""
    if area is not None:
        check_on_slide(area, slide.size)
    tissue = find_tissue(slide)
    boxes = grid(slide.size, slide.field(tile_size, tile_mpp))
    boxes = boxes[tissue.fills(boxes, min_tissue)]
    return Tiling(slide, tissue, boxes[inside(area, centres(boxes))], tile_size, tile_mpp)


def grid(size: tuple[int, int], field: tuple[int, int]) -> Indices:
    """Boxes that cover a slide, row by row."""
    lefts, tops = np.meshgrid(*(_starts(length, side) for length, side in zip(size, field, strict=True)))
    boxes = np.empty((lefts.size, 4), np.intp)
    boxes[:, 0], boxes[:, 1], boxes[:, 2:] = lefts.ravel(), tops.ravel(), field
    return boxes


def _starts(length: int, side: int) -> Indices:
    """Tiles abut. Where half a tile or more is left over, one more ends at the edge, since padding would mislead."""
    starts = np.arange(0, length - side + 1, side)
    return np.append(starts, length - side) if len(starts) and length % side >= side / 2 else starts


def centres(boxes: Indices) -> NDArray[np.float64]:
    return np.asarray(boxes[:, :2] + boxes[:, 2:] / 2, np.float64)


def inside(area: shapely.Geometry | None, points: NDArray[np.float64]) -> Flags:
    """Which `[x, y]` lie in an area. With no area, all do."""
    if area is None:
        return np.ones(len(points), bool)
    left, top, right, bottom = area.bounds
    x, y = points.T
    found: Flags = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    shapely.prepare(area)
    found[found] = shapely.intersects_xy(area, points[found])
    return found
