"""A slide's answers tile by tile, and the areas that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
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
    """Of the tiles with this label, confident or uncertain."""
    confident_mm2: float
    share: float
    """Of the classified area."""


class UncertainArea(Record):
    """The uncertain tiles that have the same plausible classes."""

    classes: list[str]
    area_mm2: float


class Areas(Record):
    tiles: int
    area_mm2: float
    """Of the scanned tiles: the classified and the rejected."""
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


def sum_areas(classes: Sequence[str], answers: TileAnswers, tile_mm2: NDArray[np.float64], ink_mm2: float) -> Areas:
    labels, uncertain = answers.labels, answers.uncertain

    def area(chosen: Flags) -> float:
        return round(float(tile_mm2[chosen].sum()), 6)

    def of_class(chosen: Flags) -> ClassArea:
        return ClassArea(
            tiles=int(chosen.sum()),
            area_mm2=area(chosen),
            confident_mm2=area(chosen & ~uncertain),
            share=share(area(chosen), classified),
        )

    classified, rejected = area(labels >= 0), area(labels < 0)
    sets, set_of = np.unique(answers.plausible[uncertain], axis=0, return_inverse=True)
    return Areas(
        tiles=len(labels),
        area_mm2=round(classified + rejected, 6),
        classified_mm2=classified,
        rejected_mm2=rejected,
        ink_mm2=round(ink_mm2, 6),
        uncertain_share=share(area(uncertain), classified),
        rejected_share=share(rejected, classified + rejected),
        classes={name: of_class(labels == number) for number, name in enumerate(classes)},
        uncertain=[
            UncertainArea(classes=list(compress(classes, members)), area_mm2=round(mm2, 6))
            for members, mm2 in zip(sets, np.bincount(set_of, tile_mm2[uncertain]).tolist(), strict=True)
        ],
    )


def share(part: float, whole: float) -> float:
    return round(part / whole, 6) if whole else 0.0
