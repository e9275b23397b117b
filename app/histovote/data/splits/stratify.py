"""Assigns units (tiles that must stay together) to parts, in proportion for every class.

The shuffle uses SHA-256 and the sums are plain Python, so a seed gives the same parts on every platform and with
every version of NumPy.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Indices
from histovote.data.grouping import group_members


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
