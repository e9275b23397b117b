"""Labelled tiles: where each is, its class, and what is known of its origin."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from histovote.arrays import Indices
from histovote.data.class_names import class_name, name_classes, normalise_name
from histovote.data.discovery import list_tiles
from histovote.data.tables import TableSource
from histovote.data.tile_table import ListedTile, Part, relative_name
from histovote.errors import InputError, UsageError
from histovote.imaging.resample import check_mpp

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class LabelledTiles:
    paths: tuple[Path, ...]
    labels: Indices
    classes: tuple[str, ...]
    groups: tuple[str, ...] | None = None
    parts: tuple[Part, ...] | None = None
    mpp: tuple[float | None, ...] | None = None
    index: tuple[Hashable, ...] | None = None
    """Each tile's label in the index of the data frame that listed it."""
    root: Path = Path()
    notes: tuple[str, ...] = ()
    """What the user should know about how the data was read. They may hold class names, never a tile's name."""
    grades: tuple[str, ...] = ()
    """Where the classes have an order: their names, from the lowest grade to the highest."""

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def ordinal(self) -> bool:
        return bool(self.grades)

    def in_order(self, grades: Sequence[str]) -> "LabelledTiles":
        """With the classes as grades in this order, lowest first. A grade may have no tiles."""
        names = tuple(
            normalise_name(name) if normalise_name(name) in self.classes else class_name(name) for name in grades
        )
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError("bad_grades", f"{twice[0]!r} is twice in", "grades", "{}.")
        _check_graded(self.classes, names, "data")
        classes = tuple(name for name in names if name in self.classes)
        places = np.array([classes.index(name) for name in self.classes], dtype=np.intp)
        return replace(self, labels=places[self.labels], classes=classes, grades=names)

    def subset(self, indices: Indices | Sequence[int]) -> "LabelledTiles":
        """These tiles, in this order. The classes stay as they are."""
        chosen = np.asarray(indices, dtype=np.intp)

        def pick(values: tuple[_T, ...] | None) -> tuple[_T, ...] | None:
            return None if values is None else tuple(values[index] for index in chosen)

        return replace(
            self,
            paths=tuple(self.paths[index] for index in chosen),
            labels=self.labels[chosen],
            groups=pick(self.groups),
            parts=pick(self.parts),
            mpp=pick(self.mpp),
            index=pick(self.index),
        )

    def part(self, name: str) -> "LabelledTiles":
        """The tiles of one ready-made part."""
        chosen = [index for index, part in enumerate(self.parts or ()) if part == name]
        if not chosen:
            raise UsageError("no_part", f"The data has no ready-made {name} part.")
        note = f"Only the data's {name} part is used: {len(chosen):,} of {len(self):,} tiles."
        return replace(self.subset(chosen), notes=(*self.notes, note))

    def at_scale(self, mpp: float) -> "LabelledTiles":
        """With every image taken to have this mpp."""
        note = f"Every image is taken to have {check_mpp(mpp):g} mpp."
        return replace(self, mpp=(mpp,) * len(self), notes=(*self.notes, note))

    def match(self, classes: Sequence[str], mapping: Mapping[str, str] | None = None) -> "LabelledTiles":
        """Relabel by name to a model's classes. `mapping` renames the data's classes first."""
        renamed = {
            self.classes[_find(ours, self.classes, "The data")]: classes[_find(theirs, classes, "The model")]
            for ours, theirs in (mapping or {}).items()
        }
        # An imported model may keep the numeric prefixes that the data's classes have lost.
        bare = [class_name(name) for name in classes]
        places = {name: place for place, name in enumerate(bare) if bare.count(name) == 1}
        places |= {normalise_name(name): place for place, name in enumerate(classes)}

        def place_of(name: str) -> int:
            return places.get(normalise_name(renamed.get(name, name)), -1)

        moves = np.array([place_of(name) for name in self.classes], dtype=np.intp)
        unknown = [self.classes[label] for label in np.unique(self.labels) if moves[label] < 0]
        if unknown:
            raise InputError(
                "unknown_class",
                f"The model has no class {', '.join(map(repr, unknown))}. Its classes are {', '.join(classes)}.",
                "mapping",
                f"Say which is which with {{}}, as in {re.sub('[{}]', '', unknown[0])}=CLASS, or rename the folder.",
            )
        grades = tuple(dict.fromkeys(classes[place] for place in map(place_of, self.grades) if place >= 0))
        if self.grades:
            _check_graded(classes, grades, "model")
        return replace(self, labels=moves[self.labels], classes=tuple(classes), grades=grades)

    def names(self) -> list[str]:
        """Each tile's path from the data's root, with forward slashes."""
        return [relative_name(path, self.root) for path in self.paths]


def read_labelled(
    source: TableSource,
    group_by: str | None = None,
    *,
    exclude: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    grades: Sequence[str] = (),
) -> LabelledTiles:
    """Read class folders or a table. A data frame's relative paths start from the working directory.

    `group_by` finds each tile's group in its path, and overrides a CSV's groups. `exclude` holds globs of paths to
    leave out, `columns` a CSV's heading for each role, and `grades` the classes in order, lowest first.
    """
    root, (rows, notes) = list_tiles(source, [exclude] if isinstance(exclude, str) else exclude, columns or {})
    if group_by is not None:
        groups = _find_groups([relative_name(row.path, root) for row in rows], group_by)
        if any(row.group for row in rows):
            notes.append("The pattern gives the slides or patients, in place of the table's.")
        rows = [row._replace(group=group) for row, group in zip(rows, groups, strict=True)]
    classes, names, naming = name_classes(
        ((row.label, row.part) for row in rows), {row.label for row in rows if row.verbatim}
    )
    places = {name: place for place, name in enumerate(classes)}
    # Read apart, `P1` and `p1` could fall on both sides of a split.
    spellings = {normalise_name(row.group): row.group for row in reversed(rows) if row.group}
    data = LabelledTiles(
        paths=tuple(row.path for row in rows),
        labels=np.array([places[names[row.label]] for row in rows], dtype=np.intp),
        classes=classes,
        groups=_all_or_none(
            [row.group and spellings[normalise_name(row.group)] for row in rows], rows, "slide or patient"
        ),
        parts=_all_or_none([row.part for row in rows], rows, "split"),
        mpp=tuple(row.mpp for row in rows) if any(row.mpp for row in rows) else None,
        index=None if isinstance(source, str | os.PathLike) else tuple(source.index[[row.line - 1 for row in rows]]),
        root=root,
        notes=(*notes, *naming),
    )
    return data.in_order(grades) if grades else data


def _check_graded(classes: Sequence[str], grades: Sequence[str], owner: str) -> None:
    if missing := [name for name in classes if name not in grades]:
        raise UsageError(
            "bad_grades",
            f"The order of the grades lacks {', '.join(map(repr, missing))}. The {owner} has {', '.join(classes)}.",
            "grades",
            "List them all with {}, from the lowest grade to the highest.",
        )


def _find_groups(names: list[str], group_by: str) -> list[str]:
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise UsageError(
            "bad_regex", f"{group_by} is not a regular expression: {error}.", "group_by", "Mend {}."
        ) from error
    groups = [(found[min(1, pattern.groups)] or "") if (found := pattern.search(name)) else "" for name in names]
    if missed := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise UsageError(
            "no_group",
            f"{group_by} finds no slide or patient in {len(missed):,} of {len(names):,} paths, such as {missed[0]}.",
            "group_by",
            "Give {} a pattern that fits them all. A table's column `patient` or `slide` needs none.",
        )
    return groups


def _all_or_none(values: list[_T | None], rows: list[ListedTile], column: str) -> tuple[_T, ...] | None:
    given = tuple(value for value in values if value is not None)
    if given and len(given) < len(values):
        raise InputError(
            "bad_csv",
            f"{len(values) - len(given):,} of {len(values):,} tiles have no {column}, such as "
            f"{rows[values.index(None)].path}. Give every tile one in the CSV, or none.",
        )
    return given or None


def _find(name: str, classes: Sequence[str], owner: str) -> int:
    known = [normalise_name(each) for each in classes]
    for spelling in (normalise_name(name), class_name(name)):
        if spelling in known:
            return known.index(spelling)
    raise UsageError("unknown_class", f"{owner} has no class {name!r}. Its classes are {', '.join(classes)}.")
