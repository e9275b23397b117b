"""Novelty: how far a row of features lies from those that a model was calibrated on.

It is the logarithm of what the calibration rows' first principal components leave unexplained (the residual of Wang
et al., "ViM", CVPR 2022). The scale is set on held-out groups: 0 is their median, and 1 in 20 of them is over 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from histovote.arrays import Floats
from histovote.model.archives import open_archive

Features = Mapping[int, Floats]
"""`[N,F]` for each member that has features, by its place in the card."""


@dataclass(frozen=True, eq=False)
class Subspace:
    """Where one member's features of the calibration rows lie."""

    mean: Floats
    deviation: Floats
    components: Floats
    """`[K,F]`, orthonormal, of the standardised features."""
    marks: Floats
    """The log residuals whose novelty is 0 and 1."""

    def log_residuals(self, features: Floats) -> Floats:
        scaled = (features - self.mean) / self.deviation
        # Row by row: one large product would wake BLAS's threads, which then spin on the members' cores.
        inside = np.vecdot(scaled[:, None], self.components)
        logs: Floats = np.log(np.maximum(np.vecdot(scaled, scaled) - np.vecdot(inside, inside), 1e-6))
        return logs


@dataclass(frozen=True, eq=False)
class Reference:
    """A set of known rows, as a subspace for each member."""

    members: dict[int, Subspace]

    def novelty(self, features: Features) -> Floats:
        """`[N]`: the mean over those members that are given."""
        spaces = [(self.members[member], values) for member, values in features.items()]
        each = [(space.log_residuals(values) - space.marks[0]) / np.ptp(space.marks) for space, values in spaces]
        mean: Floats = np.mean(each, axis=0, dtype=np.float32)
        return mean

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            f"{member}.{name}": values for member, space in self.members.items() for name, values in vars(space).items()
        }
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        with open_archive(path) as archive:
            members, names = {int(key.split(".")[0]) for key in archive}, Subspace.__annotations__
            return cls({member: Subspace(*(archive[f"{member}.{name}"] for name in names)) for member in members})
