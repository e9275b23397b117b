"""Joining windows' maps, of any coarseness, on one even grid over the image."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from histovote.arrays import Floats
from histovote.imaging.windows import Windows

MIN_CELLS = 16
"""The grid's cells along a window's side, unless a member's own are more."""


def stitch(members: Sequence[Floats], windows: Windows) -> list[Floats]:
    """`[rows,cols]` for each member's `[N,h,w]`. Overlaps are blended, and a window's mirrored part is dropped."""
    cells = max([MIN_CELLS, *(max(maps.shape[1:]) for maps in members)])
    height, width = windows.pixels.shape[:2]
    tops, lefts = tuple(windows.tops.tolist()), tuple(windows.lefts.tolist())
    joined = []
    for maps in members:
        by_row = maps.reshape(windows.rows, windows.cols, *maps.shape[1:]).transpose(0, 2, 1, 3)
        by_col = _join(by_row, tops, windows.field[0], height, cells).transpose(1, 2, 0)
        joined.append(_join(by_col, lefts, windows.field[1], width, cells).T.clip(0, 1))
    return joined


def _join(maps: Floats, starts: tuple[int, ...], side: int, length: int, cells: int) -> Floats:
    """`[windows, their cells, ...]` becomes `[the grid's cells, ...]`, along one axis of the image."""
    count = max(1, round(cells * length / side))
    joined = np.zeros((count, *maps.shape[2:]), np.float32)
    for values, (span, weights) in zip(maps, _weights(starts, side, length, count, maps.shape[1]), strict=True):
        joined[span] += np.einsum("gc,c...->g...", weights, values)
    return joined


@lru_cache(maxsize=16)
def _weights(starts: tuple[int, ...], side: int, length: int, count: int, cells: int) -> list[tuple[slice, Floats]]:
    """For each window: the grid's cells that it reaches, and what each takes from each of its own."""
    # A margin that no window covers takes the nearest value.
    centres = ((np.arange(count) + 0.5) * length / count).clip(starts[0], starts[-1] + side)
    spans, weights, total = [], [], np.zeros(count)
    for start in starts:
        span = slice(centres.searchsorted(start), centres.searchsorted(start + side, "right"))
        along = (centres[span] - start) / side
        # A window sees least of what lies round its edge, so its weight falls towards it.
        weight = np.minimum(along, 1 - along) + 1e-3
        place = (along * cells - 0.5).clip(0, cells - 1)
        spans.append(span)
        weights.append(weight[:, None] * (1 - abs(place[:, None] - np.arange(cells))).clip(0))
        total[span] += weight
    return [(span, (each / total[span, None]).astype(np.float32)) for span, each in zip(spans, weights, strict=True)]
