"""The one reader of tables: CSV files, workbooks and data frames, as people make them. Every cell is text."""

import csv
import io
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from histovote.errors import InputError, UsageError
from histovote.imaging.files import IMAGE_SUFFIXES
from histovote.spreadsheet import from_cell

if TYPE_CHECKING:
    import pandas as pd

TableSource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"
Headings = Mapping[str, Sequence[str]]
"""For each role, patterns for its column's heading, best first. A heading is matched in lower case, without its
spaces and punctuation. Two columns that match one pattern are ambiguous."""
Line = tuple[int, list[str]]

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
PATIENT_HEADINGS = (
    *("patient", "patientid", "(patient|subject|participant|donor)(id|no|nr|num|number|code|name)?"),
    *("case", "caseid", "case(no|nr|num|number|code|name)"),
)

_MISSING = frozenset({"", "NA", "N/A", "#N/A", "NAN", "NULL", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "?"})
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    columns: dict[str, int]
    """The place of each role that was found."""
    lines: list[Line]
    """Each line's number and its cells, which are trimmed, and as many as the header's."""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each line's number, and its cells by role."""
        for number, cells in self.lines:
            yield number, {role: cells[place] for role, place in self.columns.items()}

    def error(self, number: int, problem: str) -> InputError:
        return InputError("bad_csv", f"{self.name}, line {number}: {problem}")


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds what spreadsheets and people write for no value."""
    return cell.upper() in _MISSING


def typed(cells: "pd.Series") -> "pd.Series":
    """A column of text as numbers or flags, if all of it is such. Codes such as 007, or of many digits, stay text."""
    import pandas as pd

    present = cells[~cells.map(is_missing)]
    if present.str.lower().isin(["true", "false"]).all():
        return (present.str.lower() == "true").astype("boolean").reindex(cells.index) if len(present) else cells
    if present.str.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[-+][0-9]+)?").all():
        return pd.to_numeric(present).reindex(cells.index)
    return cells


def table_name(source: TableSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the data frame"


def read_table(
    source: TableSource,
    headings: Headings,
    required: Collection[str],
    chosen: Mapping[str, str] | None = None,
    bare: Sequence[str] = (),
) -> Table:
    """Read a table whose header has the `required` roles. Titles, empty lines and repeats of the header are skipped.

    `chosen` holds the user's heading for some roles; an empty one leaves the role out. It is None where the user can't
    choose. A table that starts with an image's name has no header, and its columns are the `bare` roles.
    """
    name, patterns = table_name(source), dict(headings)
    for role, heading in (chosen or {}).items():
        if role not in headings:
            raise UsageError("bad_column", f"A column has no role {role!r}. The roles are {', '.join(headings)}.")
        patterns[role] = (re.escape(_plain(heading)),) if heading else ()
    named = [role for role, heading in (chosen or {}).items() if heading]
    wanted = dict.fromkeys([*required, *named])

    def fit(cells: list[str]) -> tuple[int, int, int]:
        roles = _find_columns(cells, patterns, named)
        return len(wanted.keys() & roles), len(roles), len(cells)

    def refusal(code: str, cause: str, role: str) -> InputError:
        if chosen is None:
            return InputError(code, f"{cause} Head one {role!r}.")
        if role in named:  # The cause has the heading that was asked for, and those that there are.
            return InputError(code, cause)
        return InputError(code, cause, "columns", f"Say which with {{}}, as {role}=HEADER.")

    # The sheet or delimiter, and the header, are those that give the most roles.
    sheets = [sheet for sheet in _read_sheets(source) if sheet.top]
    if not sheets:
        raise InputError("no_header", f"{name} has no header. It is empty.")
    tops = [(sheet, line) for sheet in sheets for line in sheet.top]
    sheet, (start, header) = max(tops, key=lambda each: fit(each[1][1]))
    places = _find_columns(header, patterns, named)
    if missing := [role for role in wanted if role not in places]:
        for each in sheets if not chosen else ():
            first = each.top[0][1]
            if len(required) <= len(first) <= len(bare) and Path(first[0]).suffix.lower() in IMAGE_SUFFIXES:
                roles = list(bare[: len(first)])
                return _fill(Table(name, roles, {role: place for place, role in enumerate(roles)}, []), each, 0)
        what = repr(chosen[missing[0]]) if chosen and missing[0] in named else f"for the {missing[0]}"
        cause = f"{name} has no header with a column {what}. Its columns are {', '.join(map(repr, header))}."
        raise refusal("no_header", cause, missing[0])
    for role, matches in places.items():
        if len(matches) > 1:
            names = " or ".join(repr(header[place]) for place in matches)
            raise refusal("ambiguous_column", f"In {name}, the {role} could be {names}.", role)
    if any(other.name != sheet.name and fit(cells)[0] == len(wanted) for other, (_, cells) in tops):
        _log.warning("Several sheets of %s hold such a table. Only %r is read.", name, sheet.name)
    return _fill(Table(name, header, {role: matches[0] for role, matches in places.items()}, []), sheet, start)


def top_cells(source: TableSource) -> set[str]:
    """The cells of the first lines, which tell what a table is about."""
    return {cell for sheet in _read_sheets(source) for _, cells in sheet.top for cell in cells}


class _Sheet:
    """One way to read a source: a sheet of a workbook, or a CSV with one delimiter. Only its top is read at first."""

    def __init__(self, rows: Iterable[Iterable[object]], name: str = "", first: int = 1) -> None:
        lines = ((number, list(map(_text, row))) for number, row in enumerate(rows, first))
        self.name = name
        self.rest = (line for line in lines if any(line[1]))
        self.top = list(islice(self.rest, _HEADER_WITHIN))


def _text(value: object) -> str:
    """Workbooks hold every number as a float, and so does a data frame's column that has a gap."""
    return from_cell(str(int(value) if isinstance(value, float) and value.is_integer() else value).strip())


def _read_sheets(source: TableSource) -> list[_Sheet]:
    if not isinstance(source, str | os.PathLike):
        return [_frame_sheet(source)]
    file = Path(source)
    try:
        if file.suffix.lower() in WORKBOOK_SUFFIXES:
            return list(_workbook_sheets(file))
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("bad_csv", f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    except (OSError, CalamineError) as error:
        raise InputError("bad_csv", f"Can't read {file}: {getattr(error, 'strerror', None) or error}.") from error
    return [_Sheet(_csv_rows(text, delimiter, file)) for delimiter in _DELIMITERS]


def _csv_rows(text: str, delimiter: str, file: Path) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from reader
    except csv.Error as error:
        raise InputError("bad_csv", f"Can't read {file}, line {reader.line_num}: {error}.") from error


def _workbook_sheets(file: Path) -> Iterator[_Sheet]:
    with CalamineWorkbook.from_path(file) as book:
        for name in [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            rows = sheet.to_python(skip_empty_area=False)
            # People merge a patient's cell over the rows of their slides.
            for (top, left), (bottom, _) in sheet.merged_cell_ranges if file.suffix.lower() != ".ods" else ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            yield _Sheet(rows, name)


def _frame_sheet(frame: "pd.DataFrame") -> _Sheet:
    if not hasattr(frame, "columns"):
        raise UsageError("bad_table", f"A table is a path or a pandas DataFrame, not {type(frame).__name__}.")
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])
    return _Sheet([frame.columns, *frame.astype(object).where(frame.notna(), "").to_numpy()], first=0)


def _fill(table: Table, sheet: _Sheet, start: int) -> Table:
    width = len(table.header)
    for number, cells in chain(sheet.top, sheet.rest):
        if number <= start or cells == table.header:
            continue
        if any(cells[width:]):
            raise table.error(number, "it has more cells than the header. Put quotes round a name with a comma in it.")
        cells = cells[:width] + [""] * (width - len(cells))
        if any("\n" in cells[place] for place in table.columns.values()):
            raise table.error(number, "a cell runs over several lines. Look for a quote that is not closed.")
        table.lines.append((number, cells))
    return table


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold()) or heading


def _find_columns(cells: Sequence[str], patterns: Headings, first: Collection[str]) -> dict[str, list[int]]:
    """The columns that match each role's best pattern. A column serves one role, and the `first` roles choose first."""
    free = {place: _plain(cell) for place, cell in enumerate(cells)}
    found = {}
    for role in sorted(patterns, key=lambda role: role not in first):
        for pattern in patterns[role]:
            if places := [place for place, heading in free.items() if re.fullmatch(pattern, heading)]:
                found[role] = places
                free = {place: heading for place, heading in free.items() if place not in places}
                break
    return found
