"""The leak guard: finds tiles that are copies of each other."""

import hashlib

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from histovote.arrays import Indices, Pixels
from histovote.evaluation.store import Rows, in_batches


def find_copies(tiles: Rows) -> Indices:
    """A number for each tile, shared by its exact, rotated and flipped copies."""
    keys = [_exact_key(tile) for batch in in_batches(tiles) for tile in batch]
    return np.unique(keys, return_inverse=True)[1]


def join(first: Indices, second: Indices) -> Indices:
    """The finest numbering that keeps together what either numbering does."""
    offset = int(first.max()) + 1
    size = offset + int(second.max()) + 1
    links = coo_array((np.ones(len(first), bool), (first, second + offset)), shape=(size, size))
    return np.asarray(connected_components(links, directed=False)[1][first], dtype=np.intp)


def _exact_key(tile: Pixels) -> str:
    turns = (np.rot90(side, turn) for side in (tile[..., 1], tile[..., 1].T) for turn in range(4))
    return hashlib.sha256(min(turn.tobytes() for turn in turns)).hexdigest()
