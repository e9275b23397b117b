"""A bag: the features of all the tiles of a slide or a patient, read a block at a time so that memory stays flat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from histovote.arrays import Floats
from histovote.runtime.threads import parallel_map

BLOCK = 2048

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Bag:
    slides: Sequence[tuple[int, Callable[[slice], Floats]]]
    """Each slide's number of tiles, and a function that reads some of its rows."""

    @classmethod
    def of(cls, features: Floats) -> "Bag":
        return cls([(len(features), features.__getitem__)])

    @classmethod
    def join(cls, bags: Sequence["Bag"]) -> "Bag":
        return cls([slide for bag in bags for slide in bag.slides])

    def __len__(self) -> int:
        return sum(size for size, _ in self.slides)

    def map(self, function: Callable[[Floats], _T]) -> list[_T]:
        """Apply a function to each block of rows, on all cores."""
        blocks = [(read, slice(start, start + BLOCK)) for size, read in self.slides for start in range(0, size, BLOCK)]
        return parallel_map(lambda block: function(block[0](block[1])), blocks)

    def sample(self, most: int) -> Floats:
        """About `most` rows, evenly spread, or all of them."""
        step = -(-len(self) // most)
        return np.concatenate([read(slice(None, None, step)) for _, read in self.slides])
