"""Assigns units (tiles that must stay together) to parts, in proportion for every class.

Chance comes from SHA-256 and the sums are plain Python, so a seed gives the same parts on every platform and with
every version of NumPy.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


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
    takers = [part for part, share in enumerate(shares) if share > 0]

    def place(unit: Unit) -> tuple[int, bytes]:
        return -len(unit.tiles).bit_length(), hashlib.sha256(f"{salt}:{unit.key}".encode(errors="replace")).digest()

    def cost(unit: Unit, part: int) -> tuple[float, int]:
        growth = math.fsum(n * (2 * held[part][label] + n) / totals[label] for label, n in unit.counts.items())
        return growth / shares[part], held[part].total()

    for unit in sorted(units, key=place):
        needed = first_has_all and not all(held[0][label] for label in unit.counts)
        part = 0 if needed else min((cost(unit, part), part) for part in takers)[1]
        parts[part].append(unit)
        held[part].update(unit.counts)

    for part in takers:
        for label in sorted(totals):
            if not held[part][label]:
                _fill_gap(parts, held, part, label)
    return parts


def _fill_gap(parts: list[list[Unit]], held: list[Counter[int]], taker: int, label: int) -> None:
    """Move the smallest unit with this class that its own part can spare without losing a class."""
    spare = [
        (len(unit.tiles), giver, place)
        for giver, units in enumerate(parts)
        if held[giver][label] > 1
        for place, unit in enumerate(units)
        if label in unit.counts and all(held[giver][each] > n for each, n in unit.counts.items())
    ]
    if spare:
        _, giver, place = min(spare)
        unit = parts[giver].pop(place)
        parts[taker].append(unit)
        held[giver].subtract(unit.counts)
        held[taker].update(unit.counts)
