"""Examples on disk, and the batches that an epoch draws from them."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Indices
from histovote.data.tile_store import AnyArray
from histovote_train.config.settings import MemberSettings


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: AnyArray
    labels: Indices
    """A class for each input, or one for each of its pixels."""
    groups: Indices | None = None

    def __len__(self) -> int:
        return len(self.labels)


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """Equal batches, so that a step is compiled once. They follow from the seed and the epoch alone."""

    def __init__(self, examples: Examples, settings: MemberSettings, seed: int | None) -> None:
        """Without a seed, every example comes in order, and a few, evenly spread, come twice to fill the last batch."""
        super().__init__()
        self.examples, self.seed = examples, seed
        self.size = min(settings.batch_size, len(examples))
        self.steps = math.ceil(len(examples) / self.size)
        if seed is None:  # Fewer repeats, which would bias the validation figures.
            self.size = math.ceil(len(examples) / self.steps)
        self.shares = _shares(examples, settings.balance)
        self.start_epoch(0)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[tuple[NDArray[Any], NDArray[np.int32]], NDArray[np.int32]]:
        chosen = self.order[step * self.size : (step + 1) * self.size]
        labels = self.examples.labels[chosen].astype(np.int32)
        return (self.examples.inputs[chosen], labels), labels

    def start_epoch(self, epoch: int) -> None:
        self.order = self._draw(epoch)

    def _draw(self, epoch: int) -> Indices:
        count = self.steps * self.size
        if self.seed is None:
            return np.arange(count) * len(self.examples) // count
        random = np.random.default_rng([self.seed, epoch])
        # Evenly spaced marks on shuffled shares: each example comes as near to its share as whole numbers allow.
        shuffled = random.permutation(len(self.examples))
        marks = (np.arange(count) + random.random()) / count
        places = np.searchsorted(np.cumsum(self.shares[shuffled])[:-1], marks, side="right")
        return random.permutation(shuffled[places])


def _shares(examples: Examples, balance: str) -> NDArray[np.float64]:
    """How often each example is drawn. Within a class, a group weighs as the root of its size."""
    shares = np.ones(len(examples))
    if balance == "groups" and examples.groups is not None:
        cells = examples.labels * (examples.groups.max() + 1) + examples.groups
        _, cell, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        shares /= np.sqrt(sizes[cell])
    if balance != "none":
        shares /= np.bincount(examples.labels, shares)[examples.labels]
    shares /= shares.sum()
    return shares
