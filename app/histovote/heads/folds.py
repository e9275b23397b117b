"""The folds that calibrate and measure heads. Unlike those of `--folds`, they adapt to however few tiles there are."""

from dataclasses import dataclass

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.splits.stratify import fold_numbers


@dataclass(frozen=True, eq=False)
class Folds:
    of_tile: Indices
    """Each tile's fold."""
    count: int
    by_tile: Indices
    """The classes that lie in one group, and so had to be split by tile."""
    alike: Indices
    """For each tile, how many of its class come from its group or are copies of it, itself included."""

    def training_weights(self, labels: Indices) -> Floats:
        """`[N, count + 1]`: each tile's weight in each fold's fit, and in a last fit on all tiles.

        Tiles of one slide say much the same, so each counts by one over the square root of their number. A rare class
        is lifted by the square root of its rarity: half-way between accuracy and balanced accuracy.
        """
        used = self.of_tile[:, None] != np.arange(self.count + 1)
        weights = used / np.sqrt(self.alike[:, None])
        totals = np.stack([np.bincount(labels, column)[labels] for column in weights.T], axis=1)
        weights /= np.sqrt(np.maximum(totals, 1e-9))
        scaled: Floats = (weights * used.sum(0) / np.maximum(weights.sum(0), 1e-9)).astype(np.float32)
        return scaled


def row_batches(rows: Indices) -> list[Indices]:
    """Few enough rows at a time for their embeddings to be held in memory."""
    return np.split(rows, range(256, len(rows), 256))


def assign_folds(labels: Indices, copies: Indices, groups: Indices | None, most: int, seed: int) -> Folds:
    """Up to `most` folds. Copies stay together, and so do groups wherever that leaves their classes to train on."""
    copies = group_numbers(copies)
    group_of, by_tile = copies, np.arange(0)
    if groups is not None:
        group_of = merge_groups(copies, groups)
        by_tile = np.array([c for c in np.unique(labels) if len(np.unique(group_of[labels == c])) == 1], np.intp)
        own_group = groups.max() + 1 + np.arange(len(labels))
        group_of = merge_groups(copies, np.where(np.isin(labels, by_tile), own_group, groups))
    of_tile = fold_numbers(labels, group_of, most, f"{seed}:heads")
    cells = group_numbers(group_of * (labels.max() + 1) + labels)
    return Folds(of_tile, int(of_tile.max()) + 1, by_tile, np.bincount(cells)[cells])
