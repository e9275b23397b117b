"""Where the training tiles of classified annotations lie."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import shapely

from histovote.arrays import Indices
from histovote.slides.annotations import Annotation
from histovote.slides.tissue import MIN_TISSUE, Tissue
from histovote.slides.training_tiles.training_set import Tile, class_folder

_NESTED = 0.95
"""An annotation with this share of its area in a larger one lies inside it."""


def choose_tiles(
    annotations: Sequence[Annotation], tissue: Tissue, field: tuple[int, int], min_cover: float
) -> dict[str, list[Tile]]:
    """Each class's tiles, of the size `field`. A reclassified tile of that size is cut just as it lies."""
    places: dict[str, set[tuple[int, int, bool]]] = defaultdict(set)
    outlines: dict[bool, list[Annotation]] = {False: [], True: []}
    for each in annotations:
        left, top, right, bottom = map(round, each.area.bounds)
        on_slide = min(left, top, tissue.size[0] - right, tissue.size[1] - bottom) >= 0
        if each.reclassified and each.tissue_class and on_slide and (right - left, bottom - top) == field:
            places[each.tissue_class].add((left, top, True))
        elif each.ignored or each.tissue_class:
            outlines[each.reclassified and not each.ignored].append(each)
    for reclassified, drawn in outlines.items():
        for label, boxes in _fill_classes(drawn, tissue, field, min_cover).items():
            places[label].update((x, y, reclassified) for x, y, _, _ in boxes.tolist())
    claims = Counter(place for found in places.values() for place in found)
    return {
        label: [
            Tile(x, y, *field, class_folder(label), None, reclassified)
            for x, y, reclassified in sorted(found)
            if claims[x, y, reclassified] == 1
        ]
        for label, found in places.items()
    }


def class_areas(drawn: Sequence[Annotation]) -> dict[str, shapely.Geometry]:
    """What each class's annotations cover, less what they lose to others."""
    tree = shapely.STRtree([each.area for each in drawn])
    areas = defaultdict(list)
    for each in drawn:
        if each.label and each.tissue_class and not each.ignored:
            others = [
                drawn[near].area for near in tree.query(each.area, "intersects") if _loses_overlap(each, drawn[near])
            ]
            areas[each.label].append(each.area.difference(shapely.union_all(others)))
    return {label: shapely.union_all(pieces) for label, pieces in areas.items()}


def _fill_classes(
    drawn: Sequence[Annotation], tissue: Tissue, field: tuple[int, int], min_cover: float
) -> dict[str, Indices]:
    found = {}
    for label, area in class_areas(drawn).items():
        parts = shapely.get_parts(area.intersection(shapely.box(0, 0, *tissue.size)))
        filled = [_fill(part, field, tissue.size, min_cover) for part in parts if part.area]
        boxes = np.concatenate([np.empty((0, 4), np.intp), *filled])
        stained = tissue.fills(boxes, MIN_TISSUE)
        # A loose outline takes in glass. But a class that is nearly all glass, such as "empty", is meant to be.
        found[label] = boxes[stained] if stained.sum() > 0.1 * len(boxes) else boxes
    return found


def _loses_overlap(one: Annotation, other: Annotation) -> bool:
    """Whether `one` gives up what it shares with `other`. The inner of two wins, and a plain overlap is neither's."""
    if one.label == other.label:
        return False
    if other.ignored or one.area.area >= _NESTED * other.area.area:
        return True
    shapely.prepare(other.area)
    return not (other.area.covers(one.area) or one.area.intersection(other.area).area >= _NESTED * one.area.area)


def _fill(part: shapely.Geometry, field: tuple[int, int], size: tuple[int, int], min_cover: float) -> Indices:
    """Tiles on a grid that is centred on the shape, so that a shape of just one tile's size gives one."""
    starts = []
    for low, high, side, length in zip(part.bounds[:2], part.bounds[2:], field, size, strict=True):
        count = min(int((high - low) / side + 1 - min_cover + 1e-9), length // side)
        first = min(max(round((low + high - count * side) / 2), 0), length - count * side)
        starts.append(first + side * np.arange(count))
    corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2)
    squares = shapely.box(*corners.T, *(corners + field).T)
    shapely.prepare(part)
    kept = shapely.covers(part, squares)
    edge = ~kept & shapely.intersects(part, squares)
    # An outline can have many thousands of points, and one row of tiles meets few of them.
    for top in np.unique(corners[edge, 1]):
        row = edge & (corners[:, 1] == top)
        strip = part.intersection(shapely.box(0, top, size[0], top + field[1]))
        kept[row] = shapely.area(shapely.intersection(squares[row], strip)) >= min_cover * field[0] * field[1]
    return np.hstack([corners[kept], np.tile(field, (kept.sum(), 1))])
