"""One pass over every bag, which keeps all that fitting needs and looks at no label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from histovote.arrays import Flags, Floats
from histovote.model.slide_model import Bag
from histovote.progress import Progress

DIRECTIONS = 1024
REACH = 8.0
"""Projections are clipped this many deviations out, so that one freak tile can't decide for a slide."""
SHARPNESS = 3.0
"""Of the soft maximum."""

_SAMPLE_BYTES = 100 << 20
_KEPT_BYTES = 600 << 20
_KEPT_TILES = 64, 400
_LANDMARKS = 32
_SHRINKAGE = 2.0


@dataclass(frozen=True, eq=False)
class Space:
    """How tiles' features are scaled and projected."""

    mean: Floats
    deviation: Floats
    directions: Floats
    """`[D,DIRECTIONS]`, random, in orthonormal sets."""
    whitening: Floats
    """`[D,D]`. Without it, what varies most between ordinary tiles hides a rare kind."""

    def standardised(self, features: Floats) -> Floats:
        return np.asarray((features - self.mean) / self.deviation)


@dataclass(frozen=True, eq=False)
class Pooled:
    """A row for each case."""

    space: Space
    means: Floats
    """`[N,DIRECTIONS]`: of the tiles' projections."""
    maxima: Floats
    """`[N,2*DIRECTIONS]`: their soft maxima, along each direction and against it."""
    tiles: list[Floats]
    """Whitened: all of a small bag's tiles, and a choice of a large one's."""


def pool(bags: Sequence[Bag], known: Flags, width: int, progress: Progress) -> Pooled:
    """The space is fitted to the `known` cases."""
    most = int(np.clip(_KEPT_BYTES // (4 * width * len(bags)), *_KEPT_TILES))
    bags = [Bag.of(bag.sample(most)) if len(bag) <= most else bag for bag in bags]
    space = _fit_space([bags[case] for case in np.flatnonzero(known)], width)
    advance = progress.step("Pooling tiles", len(bags), "patients")
    means, maxima, tiles = [], [], []
    while bags:  # Small ones are held in memory, until they are replaced by their whitened tiles.
        bag = bags.pop(0)
        sums, rows = zip(*bag.map(partial(_pool_block, space, most / len(bag))), strict=True)
        means.append((total := np.sum(sums, 0) / len(bag))[0])
        maxima.append(np.log(total[1:].ravel()))
        tiles.append(np.concatenate(rows))
        advance(1)
    return Pooled(space, np.array(means, np.float32), np.array(maxima, np.float32), tiles)


def _fit_space(bags: Sequence[Bag], width: int) -> Space:
    rows = np.concatenate([bag.sample(max(2, _SAMPLE_BYTES // (4 * width * len(bags)))) for bag in bags])
    mean, deviation = rows.mean(0, np.float64).astype(np.float32), rows.std(0, np.float64).astype(np.float32)
    # A value that hardly varies in these tiles may vary in others, and must not then outweigh the rest.
    deviation = np.maximum(deviation, 0.1 * deviation.mean() or 1)
    rows = (rows - mean) / deviation
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    whitening = axes * np.sqrt((1 + _SHRINKAGE) / (variances.clip(0) + _SHRINKAGE))
    shape = -(-DIRECTIONS // width), width, min(width, DIRECTIONS)
    directions = np.hstack(list(np.linalg.qr(np.random.default_rng(0).standard_normal(shape, np.float32))[0]))[
        :, :DIRECTIONS
    ]
    return Space(mean, deviation, np.ascontiguousarray(directions), whitening)


def _pool_block(space: Space, kept_share: float, block: Floats) -> tuple[Any, Floats]:
    block = space.standardised(block)
    along = np.clip(block @ space.directions, -REACH, REACH)
    raised = np.exp(SHARPNESS * along)
    rows = _choose(block, math.ceil(kept_share * len(block)))
    return np.array([along.sum(0), raised.sum(0), (1 / raised).sum(0)]), rows @ space.whitening


def _choose(block: Floats, most: int) -> Floats:
    """Some tiles for attention to learn from. Half are those least like the rest, since a focus is among them."""
    if len(block) <= most:
        return block
    random = np.random.default_rng(0)
    lengths, landmarks = np.vecdot(block, block), random.integers(len(block), size=_LANDMARKS)
    distances = lengths[:, None] - 2 * block @ block[landmarks].T + lengths[landmarks]
    # The second nearest landmark, since a rare tile may itself be one.
    rare, rest = np.split(np.argsort(-np.partition(distances, 1)[:, 1]), [most // 2])
    usual = random.choice(rest, most - len(rare), replace=False)
    return np.asarray(block[np.concatenate([rare, usual])])
