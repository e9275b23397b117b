"""The tiles that probes are fitted on: real ones, altered copies of them, and synthetic outliers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from histovote.arrays import Flags, Indices, Pixels
from histovote.calibration.ood.altered_tissue import faded, rescaled, rescanned, restained
from histovote.calibration.ood.synthetic_outliers import OUTLIERS
from histovote.data.tile_store import AnyArray
from histovote.runtime.threads import parallel_map

SCALES = ((0.85, 1.2), (0.4, 0.6), (1.75, 2.4), (3.0, 4.5))
"""Ranges of mpp, as multiples of the model's. For a 20x model they are 20x, 40x, 10x and 5x."""

# What is made of each real tile: a rescaled copy, by its place in SCALES, or one of these.
_UNALTERED, _FADED, _OUTLIER, _RESTAINED = -1, -2, -3, -4
_ROUND = (_UNALTERED, _FADED, 0, 0, 1, 2, 3, _OUTLIER, _OUTLIER)
COPIES = (len(_ROUND) + 1) / len(_ROUND)
"""How many tiles are made for each that probes learn from, with the restained ones."""

_MIN_ROUNDS = 60
_USES = 3
_MOSAIC_TILES = 5
_BATCH = 64


@dataclass(frozen=True, eq=False)
class ProbeTiles:
    """A plan with one row a tile. The pixels are made when they are read, and are the same for the same seed."""

    tiles: AnyArray
    sources: Indices
    """The place in `tiles` of the real tile that each is made from."""
    labels: Indices
    """The class of each source."""
    kinds: Indices
    seed: int

    @property
    def scales(self) -> Indices:
        """Each tile's place in `SCALES`."""
        return np.maximum(self.kinds, 0)

    @property
    def other_lab(self) -> Flags:
        """Which tiles are at the model's scale, as another lab might show them."""
        other_lab: Flags = self.kinds == 0
        return other_lab

    @property
    def shows_scale(self) -> Flags:
        """Which tiles are tissue that is stained well enough to learn the scale from."""
        return np.isin(self.kinds, (_FADED, _OUTLIER), invert=True)

    @cached_property
    def outliers(self) -> Indices:
        """0 for tissue, else one more than the outlier's place in `OUTLIERS`."""
        is_outlier = self.kinds == _OUTLIER
        return np.where(is_outlier, is_outlier.cumsum() % len(OUTLIERS) + 1, 0)

    def restained(self) -> "ProbeTiles":
        """A further copy of each round's real tile, in another lab's colours and otherwise unchanged."""
        sources, labels = self.sources[:: len(_ROUND)], self.labels[:: len(_ROUND)]
        return replace(self, sources=sources, labels=labels, kinds=np.full(len(sources), _RESTAINED))

    def batches(self) -> Iterator[Pixels]:
        rows = range(len(self.sources))
        return (np.stack(parallel_map(self._make, rows[start : start + _BATCH])) for start in rows[::_BATCH])

    def _make(self, row: int) -> Pixels:
        tile: Pixels = self.tiles[self.sources[row : row + 1]][0]
        kind, rng = int(self.kinds[row]), np.random.default_rng([self.seed, row])
        if kind == _UNALTERED:
            return tile
        if kind in (_FADED, _RESTAINED):
            return rescanned((faded if kind == _FADED else restained)(tile, rng), rng)
        if kind == _OUTLIER:
            return rescanned(OUTLIERS[int(self.outliers[row]) - 1](tile, rng), rng)
        others = self.tiles[rng.choice(self.sources[self.labels == self.labels[row]], _MOSAIC_TILES)]
        tile = rescaled(tile, others, rng.uniform(*SCALES[kind]), rng)
        return rescanned(restained(tile, rng) if rng.random() < 0.8 else tile, rng)


def count_probe_tiles(usable: int, passes: int) -> int:
    """How many tiles are made from this many real ones. Each is used several times, where `passes` allows."""
    return len(_ROUND) * min(passes // len(_ROUND), max(_USES * usable, _MIN_ROUNDS))


def plan_probe_tiles(tiles: AnyArray, labels: Indices, usable: Indices, passes: int, seed: int) -> ProbeTiles:
    """At most `passes` tiles, made from those that are `usable`. Rare classes count as much as common ones."""
    rounds = count_probe_tiles(len(usable), passes) // len(_ROUND)
    weights = 1 / np.bincount(labels[usable])[labels[usable]]
    rng = np.random.default_rng(seed)
    chosen = rng.choice(usable, min(len(usable), rounds), replace=False, p=weights / weights.sum())
    sources = np.resize(chosen, rounds).repeat(len(_ROUND))
    return ProbeTiles(tiles, sources, labels[sources], np.tile(_ROUND, rounds), seed)
