"""Stratified splits and folds that keep each group, and each set of copies, on one side.

The shuffle uses SHA-256 and the sums are plain Python, so a seed gives the same parts on every platform and with
every version of NumPy.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Indices
from histovote.data.grouping import disputed, group_members, group_numbers, merge_groups
from histovote.data.labelled import LabelledTiles
from histovote.errors import InputError, UsageError

_FOLD_ATTEMPTS = 50


@dataclass(frozen=True, slots=True)
class Unit:
    key: str
    """Names the unit, and so fixes its place in the shuffle."""
    tiles: list[int]
    counts: Counter[int]
    """Its tiles by class."""


def stratify(units: Sequence[Unit], shares: Sequence[float], salt: str, *, first_has_all: bool) -> list[list[Unit]]:
    """Give each unit to the part that is furthest behind in its classes (the Sainte-Laguë rule).

    Large units go first, so that small ones can even things out. A part whose share is zero gets nothing.
    """
    totals: Counter[int] = Counter()
    for unit in units:
        totals.update(unit.counts)
    parts: list[list[Unit]] = [[] for _ in shares]
    held: list[Counter[int]] = [Counter() for _ in shares]
    wanted_parts = [part for part, share in enumerate(shares) if share > 0]

    def place(unit: Unit) -> tuple[int, bytes]:
        return -len(unit.tiles).bit_length(), hashlib.sha256(f"{salt}:{unit.key}".encode(errors="replace")).digest()

    def cost(unit: Unit, part: int) -> tuple[float, int]:
        growth = math.fsum(n * (2 * held[part][label] + n) / totals[label] for label, n in unit.counts.items())
        return growth / shares[part], held[part].total()

    for unit in sorted(units, key=place):
        needed = first_has_all and not all(held[0][label] for label in unit.counts)
        part = 0 if needed else min((cost(unit, part), part) for part in wanted_parts)[1]
        parts[part].append(unit)
        held[part].update(unit.counts)

    for part in wanted_parts:
        for label in sorted(totals):
            if not held[part][label]:
                _fill_gap(parts, held, part, label)
    return parts


def _fill_gap(parts: list[list[Unit]], held: list[Counter[int]], target: int, label: int) -> None:
    """Move the smallest unit with this class that its own part can spare without losing a class."""
    spare = [
        (len(unit.tiles), source, place)
        for source, units in enumerate(parts)
        if held[source][label] > 1
        for place, unit in enumerate(units)
        if label in unit.counts and all(held[source][each] > n for each, n in unit.counts.items())
    ]
    if spare:
        _, source, place = min(spare)
        unit = parts[source].pop(place)
        parts[target].append(unit)
        held[source].subtract(unit.counts)
        held[target].update(unit.counts)


def fold_numbers(labels: Indices, groups: Indices, most: int, salt: str) -> Indices:
    """Each tile's fold, of up to `most` that are not empty. The tiles of a group stay together."""
    units = [Unit(str(tiles[0]), tiles, Counter(labels[tiles].tolist())) for tiles in group_members(groups)]
    folds = np.empty(len(labels), np.intp)
    for fold, part in enumerate(filter(None, stratify(units, [1.0] * most, salt, first_has_all=False))):
        folds[[tile for unit in part for tile in unit.tiles]] = fold
    return folds


@dataclass(frozen=True, eq=False)
class Split:
    train: Indices
    validation: Indices
    test: Indices
    notes: tuple[str, ...] = ()
    """What the user and the report should say about it. They name no tile and no group."""


class Splitter:
    """Divides labelled tiles. `copies` numbers each tile's set of copies, or is None with the leak guard off."""

    def __init__(self, data: LabelledTiles, copies: Indices | None, seed: int, by_group: bool = True) -> None:
        self._data, self._seed, self._notes = data, seed, _copy_notes(data.labels, copies)
        group_of = np.arange(len(data)) if copies is None else copies
        if data.groups and by_group:
            group_of = merge_groups(group_of, group_numbers(data.groups))
        elif data.groups:
            self._notes.append("The split is by tile: the tiles of one slide or patient may be on both sides of it.")
        self._units = [self._unit(tiles) for tiles in group_members(group_of)]

    def split(self, validation: float, test: float) -> Split:
        """Hold out these shares of the tiles. Training always has every class; a ready-made part is taken as it is."""
        if not (min(validation, test) >= 0 and validation + test < 1):
            cause = f"Held-out shares must be 0 or more and add up to less than 1, not {validation} and {test}."
            raise UsageError("bad_split", cause)
        ready, notes = self._ready_made(self._data.parts) if self._data.parts else ({"train": self._units}, [])
        validation = 0 if "validation" in ready else validation
        test = 0 if "test" in ready else test
        shares = (1 - validation - test, validation, test)
        drawn = stratify(ready["train"], shares, str(self._seed), first_has_all=True)
        return self._finish((drawn[0], ready.get("validation", drawn[1]), ready.get("test", drawn[2])), shares, notes)

    def folds(self, count: int, validation: float) -> list[Split]:
        """Splits whose test parts cover every tile once. Each takes `validation` of its other tiles for validation."""
        if count < 2:
            raise UsageError("bad_split", f"Cross-validation needs 2 folds or more, not {count}.")
        if len(self._units) < count:
            cause = f"{count} folds need {count} separate tiles, slides or patients; there are {len(self._units)}."
            raise InputError("cannot_split", cause)
        impossible = 1 in Counter(label for unit in self._units for label in unit.counts).values()
        for attempt in range(1 if impossible else _FOLD_ATTEMPTS):
            parts = stratify(self._units, [1.0] * count, f"{self._seed}:folds:{attempt}", first_has_all=False)
            rests = [[unit for other in parts if other is not part for unit in other] for part in parts]
            if not (confined := ", ".join(filter(None, map(self._lacking, rests)))):
                break
        else:
            raise InputError(
                "cannot_split",
                f"No {count} folds keep every class in training: all tiles of {confined} fall in one fold. "
                "Each class needs two slides or patients, or two different tiles where those are not given.",
            )
        notes = ["Cross-validation ignores the ready-made train and test parts."] if self._data.parts else []
        splits = []
        for fold, rest in enumerate(rests):
            drawn = stratify(rest, (1 - validation, validation), f"{self._seed}:{fold}", first_has_all=True)
            splits.append(self._finish((*drawn, parts[fold]), (1, validation, 1), notes, f"Fold {fold + 1}: "))
        return splits

    def _unit(self, tiles: list[int]) -> Unit:
        key = min(self._data.paths[tile].stem for tile in tiles)
        return Unit(key, tiles, Counter(self._data.labels[tiles].tolist()))

    def _ready_made(self, parts: Sequence[str]) -> tuple[dict[str, list[Unit]], list[str]]:
        """Sort units into the data's own parts. The test part is never changed: what leaks into it is left out."""
        ready: dict[str, list[Unit]] = defaultdict(list)
        for unit in self._units:
            part = min((parts[tile] for tile in unit.tiles), key=("test", "validation", "train").index)
            ready[part].append(self._unit([tile for tile in unit.tiles if parts[tile] == part]))
        notes = [f"The data's own parts are used: {', '.join(sorted(set(parts)))}."]
        if dropped := len(parts) - sum(len(unit.tiles) for units in ready.values() for unit in units):
            notes.append(
                f"{dropped:,} training or validation tiles were left out, since each is a copy of a held-out tile or "
                "shares a slide or patient with one."
            )
        if lacking := self._lacking(ready["train"]):
            cause = f"The ready-made train part has no tiles of {lacking}."
            raise InputError("cannot_split", " ".join([cause, *notes[1:]]))
        return ready, notes

    def _finish(self, parts: Sequence[list[Unit]], shares: Sequence[float], notes: list[str], fold: str = "") -> Split:
        notes = [*self._notes, *notes]
        for name, units, share in zip(("training", "validation", "test"), parts, shares, strict=True):
            if share and not units:
                raise InputError(
                    "cannot_split",
                    f"{fold}Too few separate tiles, slides or patients ({sum(map(len, parts))}) to keep every class in "
                    f"training and still have a {name} part. Each class needs three slides or patients, or three "
                    "different tiles where those are not given.",
                )
            if units and (lacking := self._lacking(units)):
                notes.append(f"{fold}The {name} part has no tiles of {lacking}.")
        train, validation, test = (np.array(sorted(t for unit in part for t in unit.tiles), np.intp) for part in parts)
        return Split(train, validation, test, tuple(notes))

    def _lacking(self, units: Sequence[Unit]) -> str:
        held = {label for unit in units for label in unit.counts}
        return ", ".join(self._data.classes[label] for label in np.unique(self._data.labels) if label not in held)


def _copy_notes(labels: Indices, copies: Indices | None) -> list[str]:
    if copies is None:
        return ["The leak guard was off: copies of a tile may be on both sides of the split."]
    if not (sizes := [len(tiles) for tiles in group_members(copies) if len(tiles) > 1]):
        return ["The leak guard found no copies among the tiles."]
    notes = [
        f"The leak guard found {sum(sizes):,} tiles in {len(sizes):,} set{'s' * (len(sizes) > 1)} of copies, "
        "and kept each set on one side of the split."
    ]
    if conflicts := disputed(copies, labels):
        notes.append(f"Sets of copies whose tiles have different labels: {len(conflicts):,}.")
    return notes
