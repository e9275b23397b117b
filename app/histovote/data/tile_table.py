"""A table of tiles: which columns it has, and which image of its folder each line names."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from histovote.data.class_names import class_name, normalise_name
from histovote.data.tables import PATIENT_HEADINGS, Headings, TableSource, is_missing, read_table
from histovote.errors import HistovoteError, InputError
from histovote.imaging.files import find_images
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


class ListedTile(NamedTuple):
    """One tile, before its label is normalised."""

    path: Path
    label: str
    group: str | None = None
    mpp: float | None = None
    part: Part | None = None
    verbatim: bool = False
    """The label is a class's name as it stands: `1 tumor` keeps its number, and `nan` is a name."""
    line: int = 0
    """Of a table. A data frame's first row is line 1."""


Listing = tuple[list[ListedTile], list[str]]
"""Tiles, and notes for the user on how they were read."""


def labels_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table of tiles with the column `label`, written so that its labels are read back as the same classes."""
    labels = {str(row[header.index("label")]) for row in rows}
    if any(is_missing(label) or class_name(label) != normalise_name(label) for label in labels):
        return csv_text([[*header, "verbatim"], *([*row, "yes"] for row in rows)])
    return csv_text([header, *rows])


class ImageFolder:
    """The images below `root`. One of the `globs` excludes a path if it matches its end, or one of its folders."""

    def __init__(self, root: Path | None, globs: Sequence[str]) -> None:
        """With no `root`, paths start from the working directory, which is not searched."""
        self.root, self.is_searched = root or Path(), root is not None
        start = f"{self.root.as_posix()}/"
        tidied = [glob.replace("\\", "/").removeprefix("./").removeprefix(start).strip("/") for glob in globs]
        forms = [fnmatch.translate(form) for glob in tidied for form in (glob, f"*/{glob}", f"*/{glob}/*")]
        self._excluded = re.compile("|".join(forms)) if forms else None

    def excludes(self, path: Path) -> bool:
        return bool(self._excluded and self._excluded.match(f"/{relative_name(path, self.root)}"))

    def folders(self, image: Path) -> tuple[str, ...]:
        return image.parts[len(self.root.parts) : -1]

    @cached_property
    def found(self) -> list[Path]:
        return find_images(self.root) if self.is_searched else []

    @cached_property
    def images(self) -> list[Path]:
        """Those that are not excluded."""
        return [image for image in self.found if not self.excludes(image)]

    def named_by(self, row: ListedTile) -> list[Path]:
        """The images whose paths end as the row's does, in any case, with or without the suffix.

        Of several, those in a folder named for the row's group or class, and then those that are not excluded.
        """
        name = normalise_name(relative_name(row.path, self.root))
        found = self._index.get(("", name), set())
        for folder in filter(None, (row.group, row.label)):
            found = found & self._index.get((class_name(folder), name), set()) or found
        return sorted(path for path in found if not self.excludes(path)) or sorted(found)[:1]

    @cached_property
    def _index(self) -> dict[tuple[str, str], set[Path]]:
        """By each ending of a path, and by each folder's class name with the file's name."""
        index = defaultdict(set)
        for image in self.found:
            folders = self.folders(image)
            # A spreadsheet turns 007 into 7.
            for name in {image.name, image.stem, image.stem.lstrip("0") if image.stem.isdecimal() else image.stem}:
                for start in range(len(folders) + 1):
                    index["", normalise_name("/".join([*folders[start:], name]))].add(image)
                for folder in folders:
                    index[class_name(folder), normalise_name(name)].add(image)
        return index


def relative_name(path: Path, root: Path) -> str:
    """A path from `root`, with forward slashes. One that lies elsewhere stays whole."""
    depth = len(root.parts)
    return "/".join(path.parts[depth:]) if path.parts[:depth] == root.parts and depth else path.as_posix()


def read_tile_table(source: TableSource, folder: ImageFolder, chosen: Mapping[str, str]) -> Listing:
    """A name that is no path from the folder is looked for among its images."""
    table = read_table(source, HEADINGS, ("path", "label"), chosen, bare=("path", "label", "group"))
    rows, problems = {}, defaultdict(list)
    for number, cells in table.records():
        try:
            rows[number] = _read_row(cells, folder.root)
        except ValueError as error:
            problems[str(error)].append(number)
    for problem, numbers in problems.items():
        more = f" {len(numbers):,} lines have this fault, up to line {numbers[-1]}." if len(numbers) > 1 else ""
        raise table.error(numbers[0], problem + more)
    if not rows:
        raise InputError("no_tiles", f"{table.name} lists no tiles.")

    if not folder.is_searched and not any(row.path.exists() for row in rows.values()):
        cause = f"None of the data frame's paths is a file, such as {next(iter(rows.values())).path}."
        raise InputError("not_found", f"{cause} They start from the working directory, {Path.cwd()}.")

    tiles: dict[Path, ListedTile] = {}
    for number, row in rows.items():
        if not row.path.is_file() and (found := folder.named_by(row)):
            if len(found) > 1:
                problem = f"the name fits both {found[0]} and {found[1]}. Give its folder and suffix,"
                raise InputError("ambiguous_name", table.error(number, problem).message, "exclude", "or use {}.")
            row = row._replace(path=found[0])
        if tiles.setdefault(row.path, row._replace(line=number))._replace(line=0) != row:
            raise table.error(number, f"an earlier line says something else of {row.path}.")
    headings = {role: table.header[place] for role, place in table.columns.items()}
    notes = [
        f"The column {headings[role]!r} gives the {what}."
        for role, what in (("label", "classes"), ("group", "slides or patients"))
        if headings.get(role, role).lower() != role
    ]
    if len(tiles) < len(rows):
        notes.append(f"Lines that repeat another, and are left out: {len(rows) - len(tiles):,}.")
    return [row for row in tiles.values() if not folder.excludes(row.path)], notes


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
