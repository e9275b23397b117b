"""Areas, foci and hotspots, read off a fine map."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from histovote.arrays import Flags, Indices
from histovote.slides.fine_map import FineMap
from histovote.slides.outputs.summary import Areas, ClassArea, Hotspot, Ratio, UncertainArea, share

FIELD_TISSUE, FIELD_DENOMINATOR = 0.25, 0.1
"""The least shares of a hotspot's field that are classified, and that are of the ratio's denominator."""
FULL = 0.8
"""It also holds this share of the fullest field's tissue. Otherwise fields that hang over an edge would always win."""


def measure(fine: FineMap, mpp: Sequence[float], classes: Sequence[str], tiles: Indices, ink_mm2: float) -> Areas:
    """`tiles` are the labels of those that lie in the map."""
    cell_mm, width = fine.cell * mpp / 1000, len(classes) + 2
    counts = np.zeros((len(fine.plausible), width), np.intp)
    for top in range(0, len(fine.labels), 256):
        labels, doubts = fine.labels[top : top + 256], fine.doubts[top : top + 256]
        codes = doubts[labels > 0].astype(np.intp) * width + labels[labels > 0]
        counts += np.bincount(codes, minlength=counts.size).reshape(counts.shape)
    windows = ndimage.find_objects(fine.labels, len(classes)) if fine.labels.size else [None] * len(classes)

    def area(cells: Any) -> float:
        return round(float(np.sum(cells) * cell_mm.prod()), 6)

    def of_class(code: int) -> ClassArea:
        foci, largest = _foci(fine.labels[windows[code - 1] or np.s_[:0, :0]] == code)
        return ClassArea(
            tiles=int((tiles == code - 1).sum()),
            area_mm2=area(counts[:, code]),
            confident_mm2=area(counts[0, code]),
            share=share(area(counts[:, code]), classified),
            foci=foci,
            largest_focus_mm2=area(largest),
            largest_focus_diameter_mm=longest_diameter(shapely.linestrings(_corners(largest) * cell_mm)) if foci else 0,
        )

    classified, rejected, uncertain = area(counts[:, 1:-1]), area(counts[:, -1]), defaultdict[tuple[str, ...], int](int)
    for row, number in np.argwhere(counts[1:, 1:-1]):
        plausible = fine.plausible[row + 1] | (np.arange(len(classes)) == number)
        uncertain[tuple(compress(classes, plausible))] += counts[row + 1, number + 1]
    return Areas(
        tiles=len(tiles),
        area_mm2=round(classified + rejected, 6),
        classified_mm2=classified,
        rejected_mm2=rejected,
        ink_mm2=round(ink_mm2, 6),
        uncertain_share=share(area(counts[1:, 1:-1]), classified),
        rejected_share=share(rejected, classified + rejected),
        classes={name: of_class(code) for code, name in enumerate(classes, 1)},
        uncertain=[UncertainArea(classes=list(names), area_mm2=area(cells)) for names, cells in uncertain.items()],
    )


def _foci(cells: Flags) -> tuple[int, Flags]:
    """How many connected pieces there are, and the largest one."""
    if not cells.size:
        return 0, cells
    pieces, count = ndimage.label(cells)
    return count, pieces == np.bincount(pieces[cells]).argmax()


def _corners(piece: Flags) -> Indices:
    """Those of the first and the last cell of each row."""
    y = np.flatnonzero(piece.any(1))
    sides = piece.argmax(1)[y], piece.shape[1] - piece[:, ::-1].argmax(1)[y]
    return np.concatenate([np.column_stack([x, y + down]) for x in sides for down in (0, 1)])


def longest_diameter(shape: shapely.Geometry) -> float:
    hull = shapely.get_coordinates(shape.convex_hull) @ np.array([1, 1j])
    return round(float(abs(hull[:, None] - hull).max()), 6)


def find_hotspot(
    fine: FineMap, mpp: Sequence[float], classes: Sequence[str], ratio: Ratio, um: float
) -> Hotspot | None:
    """The round field, `um` across, where a ratio is highest. Of equal ones, it has the largest denominator."""
    from scipy import fft  # It is slow to import, and few runs ask for a hotspot.

    radius = um / 2 / (fine.cell * mpp)
    # Cells are summed in squares, of which a field is some 60 across, to bound the time and the memory.
    step = max(1, int(radius.min() / 30), int((fine.labels.size / 1e6) ** 0.5))
    if not fine.labels.size or FIELD_TISSUE * np.pi * radius.prod() > fine.labels.size:
        return None
    y, x = np.ogrid[tuple(slice(-reach, reach + 1) for reach in (radius[::-1] // step).astype(int))]
    field = np.hypot(x / radius[0], y / radius[1]) * step <= 1

    def in_field(names: Sequence[str]) -> NDArray[np.float64]:
        cells = np.array([False, *(name in names for name in classes), False])[fine.labels]
        for axis in (0, 1):
            cells = np.add.reduceat(cells, np.arange(0, cells.shape[axis], step), axis, np.float32)
        shape = [fft.next_fast_len(side) for side in np.add(cells.shape, field.shape)]
        sums = fft.irfft2(fft.rfft2(cells.astype(float), shape) * fft.rfft2(field, shape), shape)
        return np.asarray(
            sums[-y.min() :, -x.min() :][: cells.shape[0], : cells.shape[1]].round() / step**2 / field.sum()
        )

    above, below, tissue = in_field(ratio.numerator), in_field(ratio.denominator), in_field(classes)
    if not (usable := (tissue >= max(FIELD_TISSUE, FULL * tissue.max())) & (below >= FIELD_DENOMINATOR)).any():
        return None
    values = np.where(usable, above / np.maximum(below, FIELD_DENOMINATOR), -1)
    best = np.where(values == values.max(), below, 0)
    # Where many fields are as good, the one in the midst of them is taken.
    depth = ndimage.distance_transform_cdt(np.pad(best == best.max(), 1))[1:-1, 1:-1]
    centre = ((np.flip(np.unravel_index(depth.argmax(), depth.shape)) + 0.5) * step + fine.corner) * fine.cell
    return Hotspot(value=round(values.max(), 6), x=round(centre[0]), y=round(centre[1]))
