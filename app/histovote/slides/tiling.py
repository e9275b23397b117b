"""Which tiles of a slide to classify."""

from dataclasses import dataclass

import numpy as np
import shapely

from histovote.arrays import Indices
from histovote.slides.annotations import check_on_slide
from histovote.slides.tissue import Tissue


@dataclass(frozen=True, eq=False)
class Grid:
    boxes: Indices
    """`[n,4]`: x, y, width and height, row by row."""
    field: tuple[int, int]

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def own_boxes(self) -> Indices:
        """The boxes without the overlap of the last row and column, so that no area counts twice."""
        overlap = -self.boxes[:, :2] % self.field
        return np.hstack([self.boxes[:, :2] + overlap, self.boxes[:, 2:] - overlap])


def lay_grid(tissue: Tissue, field: tuple[int, int], min_tissue: float, region: shapely.Geometry | None) -> Grid:
    """The tiles that hold enough tissue and, given a region, have their centre in it."""
    lefts, tops = np.meshgrid(*(_starts(length, side) for length, side in zip(tissue.size, field, strict=True)))
    boxes = np.empty((lefts.size, 4), np.intp)
    boxes[:, 0], boxes[:, 1], boxes[:, 2:] = lefts.ravel(), tops.ravel(), field
    boxes = boxes[tissue.fills(boxes, min_tissue)]
    if region is not None:
        check_on_slide(region, tissue.size)
        shapely.prepare(region)
        boxes = boxes[shapely.intersects_xy(region, boxes[:, :2] + boxes[:, 2:] / 2)]
    return Grid(boxes, field)


def _starts(length: int, side: int) -> Indices:
    """Tiles abut. Where half a tile or more is left over, one more ends at the edge, since padding would mislead."""
    starts = np.arange(0, length - side + 1, side)
    return np.append(starts, length - side) if len(starts) and length % side >= side / 2 else starts
