"""From GeoJSON coordinates to valid areas, with the limits that keep this quick, and between areas and grids."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices

MAX_POINTS = 2_000_000
MAX_CROSSINGS = 50_000
"""Of outlines with themselves and each other. Repairing and joining them takes kilobytes for each."""

_RUN = 8
"""Consecutive edges that share one bounding box in the search for crossings."""
_NO_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def polygons_of(geometry: Any) -> Iterator[Any]:
    """Each polygon of a GeoJSON geometry, as its list of rings."""
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from polygons_of(part)
    elif kind in ("Polygon", "MultiPolygon"):
        yield from filter(None, [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"])
    elif kind not in _NO_AREA:
        raise ValueError(f"its type is {str(kind)[:40]!r}")


def to_shape(polygons: Sequence[Any]) -> shapely.Geometry:
    """The polygons as they were drawn, which may cross themselves."""
    parts = [shapely.Polygon(_points(outline), [_points(hole) for hole in holes]) for outline, *holes in polygons]
    return parts[0] if len(parts) == 1 else shapely.multipolygons(parts)


def repair(shape: shapely.Geometry) -> shapely.Geometry:
    """A freehand outline often crosses itself."""
    return shape if shape.is_valid else shapely.make_valid(shape, method="structure", keep_collapsed=False)


def cross_too_often(shapes: Sequence[shapely.Geometry]) -> bool:
    """Whether outlines cross over `MAX_CROSSINGS` times, or hundreds of them lie on top of each other."""
    runs = _runs(shapes)
    boxes = shapely.linestrings(np.stack([runs.min(axis=1), runs.max(axis=1)], axis=1))
    tree = shapely.STRtree(boxes)
    found, pairs_left = [], min(400_000 + 40 * len(runs), 6_000_000)
    for start in range(0, len(boxes), 32):
        near = tree.query(boxes[start : start + 32])
        if (pairs_left := pairs_left - near.shape[1]) < 0:
            return True
        near[0] += start
        found.append(near[:, near[0] <= near[1]])
    pairs, crossings = np.hstack(found), 0
    for start in range(0, pairs.shape[1], 4096):
        first, second = pairs[:, start : start + 4096]
        crossed = _straddles(runs[first], runs[second]) & _straddles(runs[second], runs[first]).swapaxes(1, 2)
        # A run that is paired with itself shows each crossing twice.
        crossings += int(np.count_nonzero(crossed) - np.count_nonzero(crossed[first == second]) // 2)
        if crossings > MAX_CROSSINGS:
            return True
    return False


def rasterise(area: shapely.Geometry | NDArray[Any], shape: tuple[int, ...]) -> Flags:
    """Which cells of a grid of unit squares have their centre in an area. Each edge flips those to its right."""
    points, ring = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(area)), return_index=True)
    (x0, y0), (x1, y1) = points[:-1][ring[1:] == ring[:-1]].T, points[1:][ring[1:] == ring[:-1]].T
    first, last = np.ceil(np.sort([y0, y1], axis=0) - 0.5).clip(0, shape[0]).astype(np.intp)
    flips, spans = np.zeros((shape[0], shape[1] + 1), bool), last - first
    for some in np.array_split(np.arange(len(spans)), 1 + spans.sum() // 2**20):
        edge = np.repeat(some, spans[some])
        rows = np.repeat(last[some] - np.cumsum(spans[some]), spans[some]) + np.arange(len(edge))
        x = x0[edge] + (rows + 0.5 - y0[edge]) * (x1[edge] - x0[edge]) / (y1[edge] - y0[edge])
        np.logical_xor.at(flips, (rows, np.ceil(x - 0.5).clip(0, shape[1]).astype(np.intp)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def trace(labels: NDArray[Any]) -> tuple[NDArray[Any], Indices]:
    """Each connected piece of a grid as a polygon of cells, and its label. Holes of 0 are pieces too."""
    padded, lines = np.pad(labels, 1), []
    for cells, order in ((padded, [0, 1]), (padded.T, [1, 0])):
        # A line between two rows runs for as long as the same two labels face each other.
        facing = cells[1:] != cells[:-1]
        changes = cells[:, 1:] != cells[:, :-1]
        ends = changes[1:] | changes[:-1]
        (y, start), (_, stop) = np.nonzero(ends & facing[:, 1:]), np.nonzero(ends & facing[:, :-1])
        lines.append(np.array([[start, y], [stop, y]], float).transpose(2, 0, 1)[..., order])
    pieces = shapely.get_parts(shapely.polygonize(shapely.linestrings(np.concatenate(lines))))
    x, y = shapely.get_coordinates(shapely.point_on_surface(pieces)).astype(np.intp).T
    return pieces, labels[y, x].astype(np.intp)


def smooth(pieces: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """Round off the steps of what `trace` gave for `labels`, and simplify it. Neighbours still share their borders."""
    if not len(pieces):
        return pieces
    kind, points, offsets = shapely.to_ragged_array(shapely.segmentize(pieces, 1))
    x, y = np.rint(points).astype(np.intp).T
    round_it = np.pad(labels, 1)[y + np.array([[0], [0], [1], [1]]), x + np.array([[0], [1], [1], [0]])]
    is_junction = (round_it != np.roll(round_it, 1, axis=0)).sum(0) > 2
    first, last = offsets[0][:-1], offsets[0][1:] - 1
    before, after = np.arange(len(points)) - 1, np.arange(len(points)) + 1
    before[first], after[last] = last - 1, first + 1
    points = np.rint(points)
    for _ in range(2):
        points = np.where(is_junction[:, None], points, (points[before] + points[after]) / 4 + points / 2)
    return np.asarray(shapely.coverage_simplify(shapely.from_ragged_array(kind, points, offsets), 0.8))


def _points(ring: Any) -> Floats:
    try:
        points = np.array(ring, float)
    except (ValueError, TypeError, OverflowError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] < 2 or not (abs(points[:, :2]) < 2**31).all():
        raise ValueError("a coordinate is not a number of pixels")
    return points[:, :2]


def _runs(shapes: Sequence[shapely.Geometry]) -> Floats:
    """`[n,_RUN+1,2]`: every ring in runs of edges. A ring's last run is filled out with its last point."""
    rings = shapely.get_rings(shapely.get_parts(shapes))
    sizes = shapely.get_num_coordinates(rings)
    lasts = np.cumsum(sizes) - 1
    counts = -(-(sizes - 1) // _RUN)
    numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(lasts + 1 - sizes, counts) + _RUN * numbers
    places = np.minimum(starts[:, None] + np.arange(_RUN + 1), np.repeat(lasts, counts)[:, None])
    runs: Floats = shapely.get_coordinates(rings)[places]
    return runs


def _straddles(one: Floats, other: Floats) -> Any:
    """`[n,i,j]`: whether edge j of `other` has its ends on opposite sides of the line through edge i of `one`."""
    x, y = one[:, :, None, 0], one[:, :, None, 1]
    across, down = np.diff(x, axis=1), np.diff(y, axis=1)
    sides = across * (other[:, None, :, 1] - y[:, :-1]) - down * (other[:, None, :, 0] - x[:, :-1])
    return sides[..., :-1] * sides[..., 1:] < 0
