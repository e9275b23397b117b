"""One row per tile, as class folders or a CSV give it, before any name is tidied."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from histovote.errors import HistovoteError, InputError
from histovote.evaluation.classes import class_name
from histovote.imaging.decode import IMAGE_SUFFIXES
from histovote.imaging.files import find_images
from histovote.imaging.resample import check_mpp

Part = Literal["train", "validation", "test"]

_PARTS: dict[str, Part] = {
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
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    label: str
    group: str | None = None
    mpp: float | None = None
    part: Part | None = None


def list_folders(root: Path) -> tuple[list[Row], list[str]]:
    """The tiles under `root/CLASS/` or `root/PART/CLASS/`, at any depth, and notes for the user."""
    places = sorted(path.relative_to(root).parts for path in find_images(root))
    tops = {place[0] for place in places if len(place) > 1}
    parts = {top: _PARTS[class_name(top)] for top in tops if class_name(top) in _PARTS}
    nested = {place[0] for place in places if len(place) > 2}
    if parts and parts.keys() != tops and parts.keys() & nested:
        others = ", ".join(sorted(tops - parts.keys()))
        raise InputError(
            "bad_layout",
            f"{root} holds {', '.join(sorted(parts))} beside other folders ({others}), which could be classes or parts "
            "of a split. Move them out, or name one folder.",
        )
    depth = 1 if parts and parts.keys() == tops else 0
    rows = [
        Row(root.joinpath(*place), place[depth], part=parts[place[0]] if depth else None)
        for place in places
        if len(place) > depth + 1
    ]
    if not rows:
        found = f"its {len(places):,} images are in no class folder" if places else "it holds no images"
        raise InputError(
            "no_tiles", f"No labelled tiles in {root}: {found}. Give one subfolder per class, or a CSV of path,label."
        )
    loose = len(places) - len(rows)
    return rows, [f"{loose:,} images are in no class folder, and are left out."] if loose else []


def list_csv(file: Path) -> tuple[list[Row], list[str]]:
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
    return rows, notes


def _read_table(text: str, file: Path) -> tuple[dict[str, int], list[tuple[int, list[str]]], list[str]]:
    """Where each column is, and the numbered lines of data. The delimiter is the one that gives a header."""
    top = "\n".join(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    for delimiter in _DELIMITERS:
        for header, cells in _lines(top, delimiter):
            columns = _find_columns(cells)
            if "path" in columns and "label" in columns:
                lines = [(number, row) for number, row in _lines(text, delimiter) if number > header and row != cells]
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
    split = values.get("split", "").lower()
    if split and split not in _PARTS:
        raise refuse(f"the split {values['split']!r} is not train, validation or test.")
    mpp = None
    if values.get("mpp"):
        try:
            mpp = float(values["mpp"].replace(",", "."))
            check_mpp(mpp)
        except (ValueError, HistovoteError) as error:
            raise refuse(f"{values['mpp']!r} is no mpp. Give micrometres per pixel, such as 0.5.") from error
    path = file.parent / values["path"].replace("\\", "/")
    return Row(path, values["label"], values.get("group") or None, mpp, _PARTS.get(split))
