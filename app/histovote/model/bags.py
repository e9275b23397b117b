"""A bag: the features of all the tiles of a slide or a patient, read a block at a time so that memory stays flat."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Floats

BLOCK = 2048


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

    def blocks(self) -> Iterator[Floats]:
        for size, read in self.slides:
            yield from (read(slice(start, start + BLOCK)) for start in range(0, size, BLOCK))

    def sample(self, most: int) -> Floats:
        """About `most` rows, evenly spread, or all of them."""
        step = -(-len(self) // most)
        return np.concatenate([read(slice(None, None, step)) for _, read in self.slides])
