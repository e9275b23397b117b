"""What the members say of some tiles, before any fusion rule is chosen."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.model.fusion import Fused, fuse
from histovote.names import FusionRule
from histovote.runtime.tables import take


@dataclass(frozen=True, eq=False)
class Scores:
    """A table with one row a tile."""

    members: Floats
    """`[N,M,C]` probabilities. A member that the cascade spared has a row of zeros."""
    rejections: NDArray[np.uint8]
    """Why each tile is rejected, as an index into `REASONS`. 0: it isn't."""
    blank: Flags
    """Which tiles show nothing but glass."""
    cascaded: Flags
    """Which tiles went through the cascade."""
    abstained: Flags | None = None
    """`[N,M]`. None for a model with no member that abstains."""
    wrong_scale: Flags | None = None
    """Which tiles look more or less magnified than the model's. None for a model with no such check."""
    novelty: Floats | None = None
    """How unlike the calibration tiles each is: see `ood/novelty.py`. None for a model with no such check."""
    dab: Flags | None = None
    """Which tiles look like immunohistochemistry. None for a model that does not expect H&E."""

    @classmethod
    def of(cls, members: Floats) -> Self:
        """The scores of `[N,M,C]` probabilities alone, with nothing rejected."""
        none = np.zeros(len(members), np.bool_)
        return cls(members.astype(np.float32), none.astype(np.uint8), blank=none, cascaded=none.copy())

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: slice | Indices | Flags) -> Self:
        return take(self, rows)

    def fused(self, rule: FusionRule) -> Fused:
        return fuse(self.members, rule, self.abstained)

    @property
    def tissue(self) -> Flags:
        """Which tiles are neither glass nor rejected."""
        tissue: Flags = ~self.blank & (self.rejections == 0)
        return tissue

    @property
    def alone(self) -> Flags:
        """Which tiles the cascade's first member answered alone."""
        alone: Flags = self.cascaded & ~self.members[:, -1].any(1)
        return alone
