"""A slide's answers tile by tile, and the records of its areas."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.model.scores import Scores
from histovote.model.verdicts import Judgement
from histovote.records import Record
from histovote.runtime.tables import take


@dataclass(frozen=True, eq=False)
class TileAnswers:
    """One row a tile. `answers[rows]` gives some of them."""

    probabilities: Floats
    labels: Indices
    """-1 for a rejected tile."""
    uncertain: Flags
    plausible: Flags
    """`[N,C]`: the classes that an uncertain tile may be of."""
    wrong_scale: Flags
    """Which tiles look more or less magnified than the model's."""
    reasons: NDArray[np.str_]
    """The code of why a tile is rejected or doubted. It is empty for most."""

    @classmethod
    def empty(cls, tiles: int, classes: int) -> Self:
        shape, no = (tiles, classes), np.zeros(tiles, bool)
        labels, reasons = np.full(tiles, -1), np.full(tiles, "")
        return cls(np.zeros(shape, np.float32), labels, no, np.ones(shape, bool), no.copy(), reasons)

    @classmethod
    def of(cls, scores: Scores, judged: Judgement) -> Self:
        return cls(
            judged.probabilities,
            np.where(judged.verdicts == "rejected", -1, judged.labels),
            judged.verdicts == "uncertain",
            np.ones(judged.probabilities.shape, bool) if judged.plausible is None else judged.plausible,
            np.zeros_like(scores.blank) if scores.wrong_scale is None else scores.wrong_scale & ~scores.blank,
            judged.reasons,
        )

    def __getitem__(self, rows: slice | Indices | Flags) -> Self:
        return take(self, rows)


class ClassArea(Record):
    tiles: int
    area_mm2: float
    """In the fine map, as every area is."""
    confident_mm2: float
    """The part of it that lies in confident tiles."""
    share: float
    """Of the classified area."""
    foci: int | None = None
    largest_focus_mm2: float | None = None
    largest_focus_diameter_mm: float | None = None


class Hotspot(Record):
    value: float
    x: int
    y: int
    """The field's centre, in QuPath's coordinates."""


class UncertainArea(Record):
    """The uncertain areas that have the same plausible classes."""

    classes: list[str]
    area_mm2: float


class Areas(Record):
    tiles: int
    area_mm2: float
    """What was scanned: the classified and the rejected."""
    classified_mm2: float = 0
    rejected_mm2: float = 0
    ink_mm2: float = 0
    """Pen marks, which are not scanned."""
    uncertain_share: float
    """Of the classified area."""
    rejected_share: float
    """Of the scanned area."""
    classes: dict[str, ClassArea]
    uncertain: list[UncertainArea] | None = None
    zones: dict[str, "Areas"] = {}  # noqa: RUF012 - pydantic copies a default
    hotspots: dict[str, Hotspot] = {}  # noqa: RUF012
    """By each ratio's name."""


def share(part: float, whole: float) -> float:
    return round(part / whole, 6) if whole else 0.0
