"""A table of tiles: which columns it has, and which image each line names."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from histovote.data.class_names import class_name, normalise_name
from histovote.data.tables import PATIENT_HEADINGS, Headings, Table, TableSource, is_missing, read_table
from histovote.errors import HistovoteError, InputError
from histovote.imaging.resample import check_mpp
from histovote.spreadsheet import csv_text

Part = Literal["train", "validation", "test"]

PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
HEADINGS: Headings = {
    "path": (
        *("path", "filepath", "file", "filename", "imagepath", "image", "tile"),
        "(image|img|tile|patch|file)(file)?(name|path)?|name",
        "(image|img|tile|patch|file)?id",
    ),
    "label": (
        *("label", "class", "classname", "category"),
        r".*(label|class|grade|grading|diagnosis|subtype|gleason(score)?)\d?|target|(tissue|tumou?r)type",
    ),
    "group": (
        *("group", "groupid", *PATIENT_HEADINGS),
        *("slide", "slideid", "(slide|wsi)(id|no|nr|num|number|code|name)?"),
    ),
    "mpp": ("mpp", "mpp[uμ]m.*"),
    "split": ("split",),
    "verbatim": ("verbatim",),
}


@dataclass(frozen=True, slots=True)
class ListedTile:
    """One tile, before its label is normalised."""

    path: Path
    label: str
    group: str | None = None
    mpp: float | None = None
    part: Part | None = None
    verbatim: bool = False
    """The label is a class's name as it stands: `1 tumor` keeps its number, and `nan` is a name."""


def labels_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table of tiles with the column `label`, written so that its labels are read back as the same classes."""
    labels = {str(row[header.index("label")]) for row in rows}
    if any(is_missing(label) or class_name(label) != normalise_name(label) for label in labels):
        return csv_text([[*header, "verbatim"], *([*row, "yes"] for row in rows)])
    return csv_text([header, *rows])


def read_tile_table(
    source: TableSource,
    root: Path,
    chosen: Mapping[str, str],
    images: Callable[[], Sequence[Path]],
    is_excluded: Callable[[Path], bool],
) -> tuple[list[ListedTile], list[str]]:
    """A table's tiles, and notes for the user. A name that is no path from `root` is looked for among `images()`."""
    table = read_table(source, HEADINGS, ("path", "label"), chosen, bare=("path", "label", "group"))
    rows, problems = {}, defaultdict(list)
    for number, cells in table.records():
        try:
            rows[number] = _read_row(cells, root)
        except ValueError as error:
            problems[str(error)].append(number)
    for problem, numbers in problems.items():
        more = f" {len(numbers):,} lines have this fault, up to line {numbers[-1]}." if len(numbers) > 1 else ""
        raise table.error(numbers[0], problem + more)
    if not rows:
        raise InputError("no_tiles", f"{table.name} lists no tiles.")

    if lost := [number for number, row in rows.items() if not row.path.is_file()]:
        finder = _ImageFinder(root, images())
        for number in lost:
            found = finder.find(rows[number]) or [rows[number].path]
            first, *others = [path for path in found if not is_excluded(path)] or found[:1]
            if others:
                problem = f"the name fits both {first} and {others[0]}. Give its folder and suffix,"
                raise InputError("ambiguous_name", table.error(number, problem).message, "exclude", "or use {}.")
            rows[number] = replace(rows[number], path=first)

    tiles: dict[Path, ListedTile] = {}
    for number, row in rows.items():
        if tiles.setdefault(row.path, row) != row:
            raise table.error(number, f"an earlier line says something else of {row.path}.")
    notes = _column_notes(table)
    if len(tiles) < len(rows):
        notes.append(f"Lines that repeat another, and are left out: {len(rows) - len(tiles):,}.")
    return [row for row in tiles.values() if not is_excluded(row.path)], notes


def _column_notes(table: Table) -> list[str]:
    headings = {role: table.header[place] for role, place in table.columns.items()}
    return [
        f"The column {headings[role]!r} gives the {what}."
        for role, what in (("label", "classes"), ("group", "slides or patients"))
        if headings.get(role, role).lower() != role
    ]


def _read_row(cells: Mapping[str, str], folder: Path) -> ListedTile:
    for role in ("path", "label"):
        if not cells[role]:
            raise ValueError(f"the {role} is empty. Fill it in, or delete the line.")
    verbatim = cells.get("verbatim", "").lower() == "yes"
    for role in ("group",) if verbatim else ("label", "group"):
        if cells.get(role) and is_missing(cells[role]):
            raise ValueError(
                f"the {role} is {cells[role]!r}, which usually means none. Give it a name, or delete the line."
            )
    split = cells.get("split", "").lower()
    if split and split not in PARTS:
        raise ValueError(f"the split {cells['split']!r} is not train, validation or test.")
    try:
        mpp = check_mpp(float(cells["mpp"].replace(",", "."))) if cells.get("mpp") else None
    except (ValueError, HistovoteError) as error:
        raise ValueError(f"{cells['mpp']!r} is no mpp. Give micrometres per pixel, such as 0.5.") from error
    path = folder / cells["path"].replace("\\", "/")
    return ListedTile(path, cells["label"], cells.get("group") or None, mpp, PARTS.get(split), verbatim)


class _ImageFinder:
    """Finds images by the end of their paths, in any case, with or without the suffix."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self._root = root
        self._by_ending: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for image in images:
            folders = image.parts[len(root.parts) : -1]
            # A spreadsheet turns 007 into 7.
            for name in {image.name, image.stem, image.stem.lstrip("0") if image.stem.isdecimal() else image.stem}:
                for start in range(len(folders) + 1):
                    self._by_ending[normalise_name("/".join([*folders[start:], name]))].append(image)
                for folder in set(map(class_name, folders)):
                    self._by_folder[folder, normalise_name(name)].append(image)

    def find(self, row: ListedTile) -> list[Path]:
        """Of several images with one name, those in a folder named for the line's group or class."""
        if not row.path.is_relative_to(self._root):
            return []
        name = normalise_name(row.path.relative_to(self._root).as_posix())
        found = self._by_ending.get(name, [])
        for folder in filter(None, (row.group, row.label)):
            if len(found) > 1 and (inside := self._by_folder.get((class_name(folder), name))):
                found = sorted(set(inside).intersection(found)) or found
        return found
