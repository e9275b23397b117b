"""The fine map: the class at each point of the tissue, on a grid of cells several times finer than the tiles.

A tile's answer says how much of each class it holds, and the members' class maps say where. These are joined, blurred
and trimmed to the tissue a block at a time, so only the result, of two small numbers a cell, spans the slide.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from histovote.arrays import Flags, Floats, Indices
from histovote.model.card import Card, Member
from histovote.model.fusion import floored_log, softmax
from histovote.runtime.threads import parallel_map
from histovote.slides.outputs.summary import TileAnswers
from histovote.slides.polygons import rasterise
from histovote.slides.stored_scan import StoredScan
from histovote.slides.tissue import DENSE, dilate, erode

CELLS, MAX_CELLS = 8, 32_000_000
"""Along a tile's side, unless the slide would then have more than this in all."""
DETAIL, BLUR = 0.75, 0.16
"""The class maps' weight against their tile's answer, and the blur's deviation in tiles. See `benchmarks/maps.py`."""
SPECK = 0.25
"""In tiles: a smaller piece or hole goes to what lies round it, and a confident tile keeps this much at least."""
WHITE = 18
"""What is within this many levels of the glass's colour holds no tissue."""

_BLOCK, _MARGIN = 32, 2
"""In tiles."""
_FAT = re.compile(r"\b(fat|adi\b|adip)", re.IGNORECASE)

Codes = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True, eq=False)
class FineMap:
    labels: Codes
    """0 where there is no answer, then the classes from 1, and last rejected."""
    doubts: Codes
    """For a cell of an uncertain tile, its row of `plausible`. Otherwise 0."""
    plausible: Flags
    cell: NDArray[np.float64]
    """A cell's width and height in pixels."""
    corner: Indices
    """The first cell's column and row on the slide."""

    def within(self, area: shapely.Geometry | None) -> Self:
        """The cells whose centres lie in an area."""
        if area is None:
            return self
        in_cells = shapely.transform(area, lambda points: points / self.cell - self.corner)
        bounds = np.nan_to_num(shapely.bounds(in_cells)).reshape(2, 2) + np.array([[0], [1]])
        start, stop = bounds.clip(0, self.labels.shape[::-1]).astype(np.intp)
        window = np.s_[start[1] : stop[1], start[0] : stop[0]]
        kept = rasterise(shapely.transform(in_cells, lambda points: points - start), self.labels[window].shape)
        return replace(
            self, labels=self.labels[window] * kept, doubts=self.doubts[window] * kept, corner=self.corner + start
        )


def tile_detail(card: Card, maps: Iterable[Floats], members: Floats) -> NDArray[np.float16] | None:
    """`[N,CELLS,CELLS,C]`: how each cell's logits differ from its tile's, by the members that have class maps.

    `members` are their `[N,M,C]` probabilities.
    """

    def of_member(member: Member, own: Floats, answers: Floats) -> Floats:
        own, cells = np.asarray(own, np.float32), own.shape[1] * own.shape[2]
        # A tile's logits are the mean of a head's cells. Of a whole network's, they may be the sum.
        logits = np.einsum("nyxc->nc", own) / cells
        is_sum = logits.std(1).mean() * math.sqrt(cells) < floored_log(answers).std(1).mean()
        return _centred(own, CELLS) * (cells if is_sum and not member.encoder else 1)

    each_member = zip(card.members, maps, members.swapaxes(0, 1), strict=True)
    found = parallel_map(lambda each: of_member(*each), [each for each in each_member if each[1].shape[1:3] != (1, 1)])
    temperature = card.trust.rules["product"].temperature if card.trust else 1
    return np.clip(sum(found) / temperature, -1000, 1000).astype(np.float16) if found else None


def make_fine_map(
    stored: StoredScan, rows: Indices, answers: TileAnswers, classes: Sequence[str], detail: str | None
) -> FineMap:
    """From these tiles of a scan, and its column of `tile_detail`. With none, the map has the outlines of the tiles."""

    tiles = _Tiles(stored, rows, classes, answers)
    sets, set_of = np.unique(answers.plausible[answers.uncertain], axis=0, return_inverse=True)
    doubt = np.zeros(len(tiles.boxes) + 1, np.min_scalar_type(len(sets)))
    doubt[:-1][answers.uncertain] = set_of + 1
    first, last = tiles.bounds(np.arange(len(tiles.boxes)))
    labels = np.zeros((last - first)[::-1], np.min_scalar_type(len(classes) + 1))
    doubts: Codes = np.zeros_like(labels, doubt.dtype)
    columns, lines = tiles.slots.T

    def paint_band(top: int) -> None:
        near = np.arange(*np.searchsorted(lines, [top - _MARGIN, top + _BLOCK + _MARGIN]))
        if len(near):
            band = stored.take([detail], rows[near])[0] if detail else None
            parallel_map(partial(paint_block, near, band, top), range(0, columns.max() + 2, _BLOCK))

    def paint_block(in_band: Indices, band: NDArray[np.float16] | None, top: int, left: int) -> None:
        own = (columns[in_band] >= left - _MARGIN) & (columns[in_band] < left + _BLOCK + _MARGIN)
        if not own.any():
            return
        start, stop = tiles.bounds(in_band[own])
        own_detail = None if band is None else DETAIL * _centred(band[own].astype(np.float32), tiles.cells)
        found, owners = tiles.paint(in_band[own], own_detail, start, stop)
        low, high = (np.clip((np.array([left, top]) + end) * tiles.cells, start, stop) for end in (0, _BLOCK))
        part, place = (tuple(map(slice, (low - at)[::-1], (high - at)[::-1])) for at in (start, first))
        labels[place], doubts[place] = found[part], doubt[owners[part]] * (found[part] > 0)

    parallel_map(paint_band, range(0, lines.max(initial=-2) + 2, _BLOCK))
    return FineMap(labels, doubts, np.pad(sets, ((1, 0), (0, 0))), tiles.cell, first)


class _Tiles:
    """A scan's tiles on their grid. Row -1 of a table of tiles stands for no tile."""

    def __init__(self, stored: StoredScan, rows: Indices, classes: Sequence[str], answers: TileAnswers) -> None:
        layout = stored.layout
        assert layout
        self.boxes, self.tissue, self.answers = stored.boxes[rows], stored.tissue, answers
        self.rejected = len(classes) + 1
        self.side, size = np.array(layout.geometry.tile), np.array(layout.geometry.size)
        self.cells = int(np.clip(math.sqrt(MAX_CELLS / np.prod(size / self.side)), 1, CELLS))
        self.cell = self.side / self.cells
        self.extent = np.rint(size / self.cell).astype(np.intp)
        self.slots = -(-self.boxes[:, :2] // self.side)
        """Each tile's column and row. One that ends at the slide's edge has the slot that it reaches into."""
        self.codes = np.append(np.where(answers.labels < 0, self.rejected, answers.labels + 1), 0)
        self.confident = np.append(~answers.uncertain & (answers.labels >= 0), False)
        self.is_fat = np.array([False, *(bool(_FAT.search(name.replace("_", " "))) for name in classes), False])
        self.whitest = np.minimum(layout.glass_colour, 245) - WHITE / layout.contrast_gain

    def bounds(self, rows: Indices) -> tuple[Indices, Indices]:
        """The first cell of these tiles and of a slot round them, and the one past the last."""
        slots = self.slots[rows] if len(rows) else np.full((1, 2), -2)
        return (slots.min(0) - 1).clip(0) * self.cells, np.minimum((slots.max(0) + 2) * self.cells, self.extent)

    def paint(self, rows: Indices, detail: Floats | None, start: Indices, stop: Indices) -> tuple[Codes, Indices]:
        """The labels of the cells from `start` to `stop`, and the tile that each belongs to."""
        cells, slots = self.cells, tuple((self.slots[rows] - start // self.cells).T[::-1])
        grid = np.full(-(-(stop - start) // cells)[::-1], -1)
        grid[slots] = rows
        y, x = np.ogrid[start[1] : stop[1], start[0] : stop[0]]
        slot = (y - start[1]) // cells, (x - start[0]) // cells
        own = grid[slot]
        # Tissue that was too little for a tile of its own takes the answer beside it, up to half a tile away.
        distance, nearest = ndimage.distance_transform_edt(own < 0, return_indices=True)
        owners = own[tuple(nearest)]
        white, solid, tissue = self._look(y, x, own < 0)
        outermost = ~erode(grid >= 0, 3)
        pale, fat = self._pale_tiles(grid, outermost, own, white, solid)

        if detail is None:
            chances = (self.codes[owners, None] == np.arange(1, self.rejected)).astype(np.float32)
        else:
            answers = np.zeros((*grid.shape, self.rejected - 1), np.float32)
            answers[slots] = self.answers.probabilities[rows] * (self.answers.labels[rows, None] >= 0)
            # Class maps overstate rare classes, so each is held down unless some tile nearby is likely to be of it.
            logits = floored_log(answers) + floored_log(ndimage.maximum_filter(answers, (3, 3, 1)))
            place = (
                ((at + 0.5) - self.boxes[owners, axis] / self.cell[axis]).astype(np.intp).clip(0, cells - 1)
                for axis, at in ((1, y), (0, x))
            )
            chances = softmax(logits[slots][:, None, None] + detail)[np.searchsorted(rows, owners), *place]
            chances[self.codes[owners] == self.rejected] = 0
            chances = ndimage.gaussian_filter(chances, BLUR * cells, mode="nearest", truncate=3, axes=(0, 1))
        # Models take lumens and edges for fat. Away from real fat, what they hold goes to the next likeliest class.
        allowed = chances if detail is None else np.where(self.is_fat[1:-1] & ~fat[slot][..., None], 0, chances)
        labels = np.where(allowed.any(2), allowed.argmax(2) + 1, 0)
        # The tissue's mask misses some fat, so it trims only that of the outermost tiles.
        masked = (outermost & fat | (grid < 0))[slot]
        labels[np.where(pale[*slot, labels], ~tissue & masked, white | ~tissue)] = 0
        labels[(distance > cells / 2) | (self.codes[owners] == self.rejected)] = 0
        labels = _without_specks(labels, SPECK * cells**2)
        labels[self.codes[own] == self.rejected] = self.rejected
        self._keep_confident(labels, own, chances, white)
        return labels, owners

    def _look(self, y: Indices, x: Indices, untiled: Flags) -> tuple[Flags, Flags, Flags]:
        """Which cells are white, which are solid tissue, and which are in the tissue's mask."""
        scale = self.cell * self.tissue.mask.shape[::-1] / self.tissue.size
        at = tuple(
            np.minimum((each + 0.5) * scale[1 - axis], self.tissue.mask.shape[axis] - 1).astype(np.intp)
            for axis, each in enumerate((y, x))
        )
        pixels = self.tissue.overview[at]
        white = (pixels >= self.whitest).all(2)
        white &= ndimage.gaussian_filter(white.astype(np.float32), 1, mode="nearest") > 0.5
        # At the tissue's edge, a pixel of the overview that is less than half as dark as the next is mostly glass.
        green = pixels[..., 1]
        white |= untiled & dilate(white, 5) & (green > (self.whitest[1] + WHITE + erode(green, 5)) / 2)
        return white, dilate(erode(green < DENSE, 3), 3), self.tissue.mask[at]

    def _pale_tiles(
        self, grid: Indices, outermost: Flags, own: Indices, white: Flags, solid: Flags
    ) -> tuple[Flags, Flags]:
        """For each slot, the labels whose white is part of them there, as fat's is; and whether fat may lie there.

        A lumen or an edge is white beside solid tissue, while fat and mucin are pale throughout. Several such tiles
        speak for their neighbours too. One alone speaks only for itself, if it is confident and is not at an edge.
        """
        count, codes = len(self.codes), self.codes[grid]
        area, whites, solids = (
            np.bincount(own[each & (own >= 0)], minlength=count)[grid] for each in (True, white, solid)
        )
        unmixed = (np.minimum(whites, solids) < 0.1 * area) & ((whites > area / 2) | self.is_fat[codes]) & (grid >= 0)
        kinds = (codes[..., None] == np.arange(self.rejected + 1)) & unmixed[..., None]
        company = ndimage.correlate(kinds.astype(np.uint8), np.ones((3, 3, 1)), mode="constant")
        confident = self.confident[grid][..., None]
        pale = ndimage.maximum_filter(kinds & (company + confident > 3), (3, 3, 1))
        pale |= kinds & confident & ~(outermost[..., None] & self.is_fat)
        return pale, (pale & self.is_fat).any(2)

    def _keep_confident(self, labels: Codes, own: Indices, chances: Floats, white: Flags) -> None:
        """A confident tile that has lost its class gets it back in the cells that are likeliest to be of it."""
        least, wanted = math.ceil(SPECK * self.cells**2), self.confident[own]
        area, kept = (
            np.bincount(own[each], minlength=len(self.codes)) for each in (wanted, wanted & (labels == self.codes[own]))
        )
        for tile in np.flatnonzero(kept < np.minimum(area, least) / 2):
            y, x = (each.ravel() for each in np.indices((self.cells, self.cells)))
            off_centre = np.hypot(y - y.mean(), x - x.mean()) / self.cells
            top, left = divmod(int((own == tile).argmax()), own.shape[1])
            y, x = np.minimum(y + top, own.shape[0] - 1), np.minimum(x + left, own.shape[1] - 1)
            best = np.argsort(off_centre + white[y, x] / 4 - chances[y, x, self.codes[tile] - 1])[:least]
            labels[y[best], x[best]] = self.codes[tile]


def _centred(maps: Floats, cells: int) -> Floats:
    """Maps less their means, interpolated to be `cells` wide."""

    def weights(count: int) -> Floats:
        centres = (np.arange(cells) + 0.5) * count / cells - 0.5
        return np.array([np.interp(centres, np.arange(count), row) for row in np.eye(count)], np.float32).T

    count, height, width, classes = maps.shape
    centring = np.kron(weights(height), weights(width)) - np.float32(1 / (height * width))
    return (centring @ maps.reshape(count, -1, classes)).reshape(count, cells, cells, classes)


def _without_specks(labels: Codes, least: float) -> Codes:
    specks = np.zeros(labels.shape, bool)
    for code in np.flatnonzero(np.bincount(labels.ravel())):
        pieces = ndimage.label(labels == code)[0]
        specks |= (np.bincount(pieces.ravel()) < least)[pieces] & (pieces > 0)
    return np.asarray(labels[*ndimage.distance_transform_edt(specks, return_distances=False, return_indices=True)])
