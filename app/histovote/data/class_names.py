"""Class names: from the spellings of folders and CSV cells to the names that a model uses."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

# A letter must follow, so that `3`, `3+4`, `3-4` and `0.5` stay whole.
_PREFIXED = re.compile(r"(\d+)[\s_.-]+([^\W\d_].*)", re.DOTALL)


@lru_cache(maxsize=4096)
def class_name(spelling: str) -> str:
    """`01_TUMOR` is `tumor`."""
    return _parse(spelling)[1]


def normalise_name(spelling: str) -> str:
    """Lower case, single spaces and one Unicode form: macOS spells accents in file names its own way."""
    return " ".join(unicodedata.normalize("NFC", spelling).lower().split())


def name_classes(
    spellings: Iterable[tuple[str, str | None]], verbatim: Collection[str] = ()
) -> tuple[tuple[str, ...], dict[str, str], list[str]]:
    """From (spelling, ready-made part) pairs: the classes in order, each spelling's class, and notes for the user.

    `Tumor` and `tumor` are one class. `1_grade` beside `2_grade` are two, and keep their numbers, as do
    the `verbatim` spellings.
    """
    pairs = set(spellings)
    numbers: dict[tuple[str, str | None], set[int]] = defaultdict(set)
    for spelling, part in pairs:
        number, name = _parse(spelling)
        if number is not None:
            numbers[name, part].add(number)
    clashing = {name for (name, _), found in numbers.items() if len(found) > 1}

    spelt: dict[str, list[str]] = defaultdict(list)
    for spelling in sorted({spelling for spelling, _ in pairs}):
        name = class_name(spelling)
        spelt[normalise_name(spelling) if name in clashing or spelling in verbatim else name].append(spelling)

    notes = [
        f"Several classes are called {name!r} but for their numbers, so they keep them." for name in sorted(clashing)
    ]
    notes += [
        f"{' and '.join(map(repr, ways))} are read as one class, {name!r}."
        for name, ways in spelt.items()
        if len(ways) > 1
    ]
    classes = tuple(sorted(spelt, key=lambda name: _rank(name, spelt[name])))
    return classes, {spelling: name for name, ways in spelt.items() for spelling in ways}, notes


def _parse(spelling: str) -> tuple[int | None, str]:
    text = normalise_name(spelling)
    found = _PREFIXED.fullmatch(text)
    return (int(found[1]), found[2]) if found else (None, text)


def _rank(name: str, spellings: list[str]) -> tuple[float, str]:
    numbers = [number for number, _ in map(_parse, spellings) if number is not None]
    if name.isdecimal():
        numbers.append(int(name))
    return min(numbers, default=float("inf")), name
