"""The tiles that probes are fitted on: real ones, altered copies of them, and synthetic outliers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Flags, Indices, Pixels
from histovote.calibration.ood.altered_tissue import rescaled, rescanned, restained
from histovote.calibration.ood.synthetic_outliers import OUTLIERS
from histovote.data.tile_store import Rows
from histovote.runtime.threads import spread

SCALES = ((0.85, 1.2), (0.4, 0.6), (1.75, 2.4), (3.0, 4.5))
"""Ranges of mpp, as multiples of the model's. For a 20x model they are 20x, 40x, 10x and 5x."""

# What is made of each real tile, after the tile itself: its place in SCALES, or None for an outlier.
_COPIES = (0, 0, 1, 2, 3, None, None)
_MIN_ROUNDS = 60
_BATCH = 64


@dataclass(frozen=True, eq=False)
class ProbeTiles:
    """A plan with one row a tile. The pixels are made when they are read, and are the same for the same seed."""

    tiles: Rows
    sources: Indices
    """The place in `tiles` of the real tile that each is made from."""
    unaltered: Flags
    scales: Indices
    """The place in `SCALES`."""
    outliers: Indices
    """0 for tissue, else one more than the place in `OUTLIERS`."""
    seed: int

    def batches(self) -> Iterator[Pixels]:
        rows = range(len(self.sources))
        return (np.stack(spread(self._make, rows[start : start + _BATCH])) for start in rows[::_BATCH])

    def _make(self, row: int) -> Pixels:
        tile: Pixels = self.tiles[self.sources[row : row + 1]][0]
        if self.unaltered[row]:
            return tile
        rng = np.random.default_rng([self.seed, row])
        if self.outliers[row]:
            return rescanned(OUTLIERS[int(self.outliers[row]) - 1](tile, rng), rng)
        tile = rescaled(tile, rng.uniform(*SCALES[int(self.scales[row])]), rng)
        return rescanned(restained(tile, rng) if rng.random() < 0.8 else tile, rng)


def plan_probe_tiles(tiles: Rows, labels: Indices, usable: Indices, passes: int, seed: int) -> ProbeTiles:
    """About `passes` tiles at most, made from those that are `usable`. Rare classes count as much as common ones."""
    each = 1 + len(_COPIES)
    rounds = max(len(OUTLIERS) * 2, min(passes // each, max(len(usable), _MIN_ROUNDS)))
    weights = 1 / np.bincount(labels[usable])[labels[usable]]
    rng = np.random.default_rng(seed)
    chosen = rng.choice(usable, min(len(usable), rounds), replace=False, p=weights / weights.sum())
    is_outlier = np.tile([False, *(copy is None for copy in _COPIES)], rounds)
    return ProbeTiles(
        tiles,
        sources=np.resize(chosen, rounds).repeat(each),
        unaltered=np.arange(rounds * each) % each == 0,
        scales=np.tile([0, *(copy or 0 for copy in _COPIES)], rounds),
        outliers=np.where(is_outlier, is_outlier.cumsum() % len(OUTLIERS) + 1, 0),
        seed=seed,
    )
