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
from histovote.data.duplicates import find_copies
from histovote.data.grouping import group_members, group_numbers, merge_groups
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import AnyArray
from histovote.errors import InputError, UsageError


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


_FOLD_ATTEMPTS = 50


@dataclass(frozen=True, eq=False)
class Split:
    train: Indices
    validation: Indices
    test: Indices
    notes: tuple[str, ...] = ()
    """What the user and the report should say about it. They name no tile and no group."""


def split_tiles(
    data: LabelledTiles,
    tiles: AnyArray,
    *,
    validation: float,
    test: float,
    seed: int,
    by_group: bool = True,
    leak_guard: bool = True,
    copies: Indices | None = None,
) -> Split:
    """Hold out these shares of the tiles. Training always has every class; a ready-made part is taken as it is.

    `copies` is what `find_copies(tiles)` gives, for a caller that has it already.
    """
    _check_shares(validation, test)
    units, notes = _find_units(data, tiles, by_group, leak_guard, copies)
    ready: dict[str, list[Unit]] = {"train": units}
    if data.parts:
        ready = _follow_parts(data, data.parts, units, notes)
        validation = 0 if "validation" in ready else validation
        test = 0 if "test" in ready else test
    shares = (1 - validation - test, validation, test)
    drawn = stratify(ready.get("train", []), shares, str(seed), first_has_all=True)
    held_out = ready.get("validation", drawn[1]), ready.get("test", drawn[2])
    return _finish(data, (drawn[0], *held_out), shares, notes)


def fold_tiles(
    data: LabelledTiles,
    tiles: AnyArray,
    *,
    folds: int,
    validation: float,
    seed: int,
    by_group: bool = True,
    leak_guard: bool = True,
    copies: Indices | None = None,
) -> list[Split]:
    """Splits whose test parts cover every tile once. Each takes `validation` of its other tiles for validation."""
    _check_shares(validation)
    if folds < 2:
        raise UsageError("bad_split", f"Cross-validation needs 2 folds or more, not {folds}.")
    units, notes = _find_units(data, tiles, by_group, leak_guard, copies)
    if len(units) < folds:
        raise InputError(
            "cannot_split", f"{folds} folds need {folds} separate tiles, slides or patients; there are {len(units)}."
        )
    if data.parts:
        notes.append("Cross-validation ignores the ready-made train and test parts.")
    impossible = 1 in Counter(label for unit in units for label in unit.counts).values()
    for attempt in range(1 if impossible else _FOLD_ATTEMPTS):
        parts = stratify(units, [1.0] * folds, f"{seed}:folds:{attempt}", first_has_all=False)
        spread = Counter(label for part in parts for label in _labels(part))
        confined = [data.classes[label] for label in sorted(spread) if spread[label] < 2]
        if not confined:
            break
    else:
        raise InputError(
            "cannot_split",
            f"No {folds} folds keep every class in training: all tiles of {', '.join(confined)} fall in one fold. "
            "Each class needs two slides or patients, or two different tiles where those are not given.",
        )
    splits = []
    for fold, tested in enumerate(parts):
        rest = [unit for other, part in enumerate(parts) if other != fold for unit in part]
        trained, validated = stratify(rest, (1 - validation, validation), f"{seed}:{fold}", first_has_all=True)
        splits.append(_finish(data, (trained, validated, tested), (1, validation, 1), notes, f"Fold {fold + 1}: "))
    return splits


def _check_shares(*shares: float) -> None:
    if not (min(shares) >= 0 and sum(shares) < 1):
        given = " and ".join(map(str, shares))
        raise UsageError("bad_split", f"Held-out shares must be 0 or more and add up to less than 1, not {given}.")


def _find_units(
    data: LabelledTiles, tiles: AnyArray, by_group: bool, leak_guard: bool, copies: Indices | None
) -> tuple[list[Unit], list[str]]:
    """The smallest sets of tiles that share no group and no copy with each other."""
    group_of, notes = np.arange(len(data)), []
    if leak_guard:
        group_of = find_copies(tiles) if copies is None else copies
        sizes = np.bincount(group_of)
        copied = sizes[sizes > 1]
        notes.append(
            f"The leak guard found {copied.sum():,} tiles in {len(copied):,} set{'s' * (len(copied) > 1)} of copies, "
            "and kept each set on one side of the split."
            if len(copied)
            else "The leak guard found no copies among the tiles."
        )
        if conflicts := sum(
            len(set(data.labels[each].tolist())) > 1 for each in group_members(group_of) if len(each) > 1
        ):
            notes.append(f"Sets of copies whose tiles have different labels: {conflicts:,}.")
    else:
        notes.append("The leak guard was off: copies of a tile may be on both sides of the split.")
    if data.groups and by_group:
        group_of = merge_groups(group_of, group_numbers(data.groups))
    elif data.groups:
        notes.append("The split is by tile: the tiles of one slide or patient may be on both sides of it.")
    return [_unit(data, indices) for indices in group_members(group_of)], notes


def _unit(data: LabelledTiles, indices: list[int]) -> Unit:
    key = min(data.paths[index].stem for index in indices)
    return Unit(key, indices, Counter(data.labels[indices].tolist()))


def _follow_parts(
    data: LabelledTiles, parts: Sequence[str], units: list[Unit], notes: list[str]
) -> dict[str, list[Unit]]:
    """Sort units into ready-made parts. The test part is never changed: what leaks into it is left out."""
    ready: dict[str, list[Unit]] = defaultdict(list)
    dropped = 0
    for unit in units:
        found = {parts[index] for index in unit.tiles}
        part = next(part for part in ("test", "validation", "train") if part in found)
        kept = [index for index in unit.tiles if parts[index] == part]
        ready[part].append(_unit(data, kept))
        dropped += len(unit.tiles) - len(kept)
    notes.append(f"The data's own parts are used: {', '.join(sorted(set(parts)))}.")
    if dropped:
        notes.append(
            f"{dropped:,} training or validation tiles were left out, since each is a copy of a held-out tile or "
            "shares a slide or patient with one."
        )
    if lacking := _lacking(data, ready.get("train", [])):
        cause = f" {notes[-1]}" if dropped else ""
        raise InputError("cannot_split", f"The ready-made train part has no tiles of {lacking}.{cause}")
    return dict(ready)


def _finish(
    data: LabelledTiles, parts: Sequence[list[Unit]], shares: Sequence[float], notes: list[str], fold: str = ""
) -> Split:
    gaps = []
    for name, units, share in zip(("training", "validation", "test"), parts, shares, strict=True):
        if share and not units:
            raise InputError(
                "cannot_split",
                f"{fold}Too few separate tiles, slides or patients ({sum(map(len, parts))}) to keep every class in "
                f"training and still have a {name} part. Each class needs three slides or patients, or three "
                "different tiles where those are not given.",
            )
        if units and (lacking := _lacking(data, units)):
            gaps.append(f"{fold}The {name} part has no tiles of {lacking}.")
    train, validation, test = (
        np.array(sorted(index for unit in units for index in unit.tiles), dtype=np.intp) for units in parts
    )
    return Split(train, validation, test, (*notes, *gaps))


def _labels(units: Sequence[Unit]) -> set[int]:
    return {label for unit in units for label in unit.counts}


def _lacking(data: LabelledTiles, units: Sequence[Unit]) -> str:
    return ", ".join(data.classes[label] for label in sorted(set(data.labels.tolist()) - _labels(units)))
