"""The predictions of a model, its rules and its members for labelled tiles: all that a report is computed from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.tile_store import Keys
from histovote.errors import InputError
from histovote.model.card import Card
from histovote.runtime.tables import join

MODEL = "model"
"""The predictor that is served. The others are `rule:NAME`, `member:NAME`, `baseline:NAME` and `COLOUR`."""
COLOUR = "colour"


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row for each time that a tile was tested."""

    classes: tuple[str, ...]
    predictors: tuple[str, ...]
    fusion: str
    """The rule that `MODEL` used."""
    truth: Indices
    probabilities: Floats
    """`[N,P,C]`: calibrated for the model and the rules, raw for the members."""
    labels: Indices
    """`[N,P]`: the likeliest class, whatever the verdict."""
    verdicts: NDArray[np.str_]
    plausible: Flags
    """`[N,C]`. A row is empty where the model has no conformal sets."""
    ids: Keys
    """A hash of each image's pixels, the same for every model."""
    copies: Keys
    """Shared by the copies of one image."""
    seen: Flags
    """Which tiles trained or tuned the model."""
    folds: Indices
    repeats: Indices
    trained: Indices
    """How many tiles the row's model trained on. 0 when it was evaluated after the event."""
    paths: tuple[str, ...]
    groups: tuple[str, ...] | None = None
    index: tuple[Hashable, ...] | None = None
    """As in `LabelledTiles`."""
    grouped: bool = False
    """Whether the tested groups are known to have been kept out of training."""
    unreadable: dict[Path, InputError] = field(default_factory=dict)
    """Why each tile that has no row could not be used."""
    coverage: float | None = None
    """The share of tiles whose plausible classes are meant to hold the true one."""
    grades: tuple[str, ...] = ()
    """Where the classes have an order: all of them, from the lowest grade to the highest."""
    card: Card | None = None
    """The model's, for its organ, the meaning of its classes and its warnings."""

    def __len__(self) -> int:
        return len(self.truth)

    def of(self, predictor: str) -> tuple[Floats, Indices]:
        """One predictor's probabilities and labels."""
        column = self.predictors.index(predictor)
        return self.probabilities[:, column], self.labels[:, column]

    def right(self) -> Flags:
        """Where the model's likeliest class is the true one."""
        return np.asarray(self.of(MODEL)[1] == self.truth)

    def columns(self) -> dict[str, Any]:
        """Those of `predictions.csv`. `label` is the likeliest class, whatever the verdict."""
        names, (probabilities, labels) = np.array(self.classes, object), self.of(MODEL)
        return {
            "path": self.paths,
            "group": self.groups or [None] * len(self),
            "repeat": self.repeats + 1,
            "fold": self.folds + 1,
            "seen": self.seen.astype(int),
            "truth": names[self.truth],
            "label": names[labels],
            "verdict": self.verdicts,
            "plausible": ["|".join(names[row]) for row in self.plausible],
            **{f"prob_{name}": column for name, column in zip(names, probabilities.T, strict=True)},
            **{name: names[self.of(name)[1]] for name in self.predictors if name != MODEL},
        }

    def with_predictor(self, name: str, probabilities: Floats) -> "Predictions":
        return replace(
            self,
            predictors=(*self.predictors, name),
            probabilities=np.hstack([self.probabilities, probabilities[:, None]]),
            labels=np.column_stack([self.labels, probabilities.argmax(axis=1)]),
        )

    def ranks(self) -> Indices | None:
        """Each class's place among the grades."""
        return np.array([self.grades.index(name) for name in self.classes]) if self.grades else None

    def originals(self) -> Indices:
        """Numbers the rows so that a tile's copies and its repeated tests share one number."""
        return merge_groups(group_numbers(self.ids), group_numbers(self.copies))

    def units(self) -> Indices:
        """Numbers the rows that are not independent alike: as `originals`, and each group's too."""
        return merge_groups(self.originals(), group_numbers(self.groups)) if self.groups else self.originals()

    @classmethod
    def pool(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """Join folds and repeats. A member that some of them lack is left out."""
        first = parts[0]
        predictors = tuple(name for name in first.predictors if all(name in part.predictors for part in parts))

        def arrays(part: Predictions) -> dict[str, Any]:
            kept = [part.predictors.index(name) for name in predictors]
            part = replace(part, probabilities=part.probabilities[:, kept], labels=part.labels[:, kept])
            return {name: values for name, values in vars(part).items() if isinstance(values, np.ndarray)}

        return replace(
            first,
            predictors=predictors,
            fusion=" or ".join(sorted({part.fusion for part in parts})),
            paths=tuple(path for part in parts for path in part.paths),
            groups=tuple(group for part in parts for group in part.groups or ()) or None,
            index=tuple(label for part in parts for label in part.index or ()) or None,
            grouped=all(part.grouped for part in parts),
            **join([arrays(part) for part in parts]),
        )
