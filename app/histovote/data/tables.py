"""A CSV of tiles, as people type it and as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from histovote.errors import HistovoteError, InputError
from histovote.imaging.files import IMAGE_SUFFIXES
from histovote.imaging.resample import check_mpp

Part = Literal["train", "validation", "test"]

PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Each column, and the headings that it answers to, best first.
_HEADINGS = {
    "path": ("path", "filepath", "file", "filename", "imagepath", "image", "tile"),
    "label": ("label", "class", "classname", "category"),
    "group": ("group", "groupid", "patient", "patientid", "case", "caseid", "slide", "slideid"),
    "mpp": ("mpp",),
    "split": ("split",),
}
# Read as names, these would make a class of unlabelled tiles, or one group of unrelated ones.
_MISSING = frozenset({"NA", "N/A", "#N/A", "NAN", "NULL", "#REF!", "#VALUE!", "?"})
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


@dataclass(frozen=True, slots=True)
class Row:
    """One tile, before its label is tidied."""

    path: Path
    label: str
    group: str | None = None
    mpp: float | None = None
    part: Part | None = None


def read_csv(file: Path) -> tuple[list[Row], list[str]]:
    """The tiles of a CSV of `path,label[,group][,mpp][,split]`, and notes for the user."""
    try:
        columns, lines, notes = _read_table(file.read_text(encoding="utf-8-sig"), file)
        rows = [_read_row(cells, columns, file, number) for number, cells in lines]
    except UnicodeDecodeError as error:
        raise InputError("bad_csv", f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    except (csv.Error, OSError) as error:
        raise InputError("bad_csv", f"Can't read {file}: {error}") from error
    if not rows:
        raise InputError("no_tiles", f"{file} lists no tiles.")
    first: dict[Path, Row] = {}
    for row, (number, _) in zip(rows, lines, strict=True):
        if first.setdefault(row.path, row) != row:
            raise InputError("bad_csv", f"{file}, line {number}: an earlier line says something else of {row.path}.")
    if len(first) < len(rows):
        notes.append(f"Lines that repeat another, and are left out: {len(rows) - len(first):,}.")
    return list(first.values()), notes


def _read_table(text: str, file: Path) -> tuple[dict[str, int], list[tuple[int, list[str]]], list[str]]:
    """Where each column is, and the numbered lines of data. The delimiter is the one that gives a header."""
    top = "\n".join(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    for delimiter in _DELIMITERS:
        for header, cells in _lines(top, delimiter):
            columns = _find_columns(cells)
            if "path" in columns and "label" in columns:
                lines = [(number, row) for number, row in _lines(text, delimiter) if number > header and row != cells]
                if long := next((number for number, row in lines if any(row[len(cells) :])), None):
                    problem = f"it has more cells than the header. Put quotes round a name with {delimiter!r} in it."
                    raise InputError("bad_csv", f"{file}, line {long}: {problem}")
                heading = cells[columns["group"]] if "group" in columns else "group"
                notes = [f"The column {heading!r} gives the groups."] if heading.lower() != "group" else []
                return columns, lines, notes
    for delimiter in _DELIMITERS:
        _, cells = next(_lines(top, delimiter), (0, []))
        if len(cells) in (2, 3) and Path(cells[0]).suffix.lower() in IMAGE_SUFFIXES:
            return dict(zip(_HEADINGS, range(len(cells)), strict=False)), list(_lines(text, delimiter)), []
    raise InputError("no_header", f"{file} has no header with the columns path and label (then group, mpp, split).")


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            yield reader.line_num, stripped


def _find_columns(cells: Sequence[str]) -> dict[str, int]:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {column: [headings.index(way) for way in ways if way in headings] for column, ways in _HEADINGS.items()}
    return {column: places[0] for column, places in found.items() if places}


def _read_row(cells: list[str], columns: dict[str, int], file: Path, number: int) -> Row:
    def refuse(problem: str) -> InputError:
        return InputError("bad_csv", f"{file}, line {number}: {problem}")

    values = {column: cells[place] if place < len(cells) else "" for column, place in columns.items()}
    for column in ("path", "label"):
        if not values[column]:
            raise refuse(f"the {column} is empty. Fill it in, or delete the line.")
    for column in ("label", "group"):
        if values.get(column, "").upper() in _MISSING:
            raise refuse(
                f"the {column} is {values[column]!r}, which usually means none. Give it a name, or delete the line."
            )
    if any("\n" in value for value in values.values()):
        raise refuse("a cell runs over several lines. Look for a quote that is not closed.")
    split = values.get("split", "").lower()
    if split and split not in PARTS:
        raise refuse(f"the split {values['split']!r} is not train, validation or test.")
    mpp = None
    if values.get("mpp"):
        try:
            mpp = float(values["mpp"].replace(",", "."))
            check_mpp(mpp)
        except (ValueError, HistovoteError) as error:
            raise refuse(f"{values['mpp']!r} is no mpp. Give micrometres per pixel, such as 0.5.") from error
    path = file.parent / values["path"].replace("\\", "/")
    return Row(path, values["label"], values.get("group") or None, mpp, PARTS.get(split))
