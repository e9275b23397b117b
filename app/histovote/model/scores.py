"""What the members say of some tiles, before any fusion rule is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices


@dataclass(frozen=True, eq=False)
class Scores:
    """One row a tile. Slice it with `[]`, and join slices with `Scores.join`."""

    members: Floats
    """`[N,M,C]` probabilities. A member that the cascade spared has a row of zeros."""
    rejections: NDArray[np.uint8]
    """Why each tile is rejected, as an index into `REASONS`. 0: it isn't."""
    blank: Flags
    """Which tiles show nothing but glass."""
    cascaded: Flags
    """Which tiles went through the cascade."""

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: slice | Indices | Flags) -> Self:
        return type(self)(self.members[rows], self.rejections[rows], self.blank[rows], self.cascaded[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def alone(self) -> Flags:
        """Which tiles the cascade's first member answered alone."""
        alone: Flags = self.cascaded & ~self.members[:, -1].any(1)
        return alone
