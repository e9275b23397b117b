"""The one CSV reader, for tables as people type them and as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histovote.errors import InputError, UsageError
from histovote.spreadsheet import from_cell

Headings = Mapping[str, Sequence[str]]
"""For each role, patterns for its column's heading, best first. A heading is matched in lower case, without its
spaces and punctuation. Two columns that match one pattern are ambiguous."""
Line = tuple[int, list[str]]

GROUP_HEADINGS = (
    *(
        "group",
        "groupid",
        "patient",
        "patientid",
        "(patient|subject|participant|donor)(id|no|nr|num|number|code|name)?",
    ),
    *("case", "caseid", "case(no|nr|num|number|code|name)"),
)
"""For a column of patients."""
MISSING = frozenset({"NA", "N/A", "#N/A", "NAN", "NULL", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "?"})
"""What spreadsheets and people write, in any case, for no value."""

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Table:
    file: Path
    header: list[str]
    """Empty where the file has none."""
    columns: dict[str, int]
    """The place of each role that was found."""
    lines: list[Line]
    """Each line's number and its cells, which are trimmed, and as many as the header's."""

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each line's number, and its cells by role."""
        for number, cells in self.lines:
            yield number, {role: cells[place] for role, place in self.columns.items()}

    def error(self, number: int, problem: str) -> InputError:
        return InputError("bad_csv", f"{self.file}, line {number}: {problem}")


def read_table(
    file: Path, headings: Headings, required: Collection[str], chosen: Mapping[str, str] | None = None
) -> Table:
    """Read a CSV whose header has the `required` roles. Titles, empty lines and repeats of the header are skipped.

    `chosen` holds the user's `--column ROLE=HEADER` choices; an empty one leaves the role out. It is None for a
    command that has no such option.
    """
    patterns = dict(headings)
    for role, heading in (chosen or {}).items():
        if role not in headings:
            raise UsageError("bad_column", f"--column has no role {role!r}. The roles are {', '.join(headings)}.")
        patterns[role] = [re.escape(_plain(heading))] if heading else []
    named = [role for role, heading in (chosen or {}).items() if heading]
    found = [
        (delimiter, number, cells, _find_columns(cells, patterns, named))
        for delimiter, (number, cells) in top_lines(file)
    ]
    wanted = dict.fromkeys([*required, *named])
    nothing: tuple[str, int, list[str], dict[str, list[int]]] = ("", 0, [], {})
    # The delimiter and the header are those that give the most roles.
    delimiter, start, header, places = max(
        found, key=lambda each: (len(wanted.keys() & each[3]), len(each[3]), len(each[2]), -each[1]), default=nothing
    )

    def advice(role: str) -> str:
        return f"Head one {role!r}." if chosen is None else f"Say which with --column {role}=HEADER."

    if missing := [role for role in wanted if role not in places]:
        what = repr(chosen[missing[0]]) if chosen and missing[0] in named else f"for the {missing[0]}"
        has = f"Its columns are {', '.join(map(repr, header))}. {advice(missing[0])}" if header else "It is empty."
        raise InputError("no_header", f"{file} has no header with a column {what}. {has}")
    for role, matches in places.items():
        if len(matches) > 1:
            names = " or ".join(repr(header[place]) for place in matches)
            raise InputError("ambiguous_column", f"In {file}, the {role} could be {names}. {advice(role)}")
    return read_lines(file, delimiter, {role: matches[0] for role, matches in places.items()}, header, start)


def top_lines(file: Path) -> list[tuple[str, Line]]:
    """The lines that could be the header, as each delimiter would split them."""
    top = "\n".join(_read_text(file).split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    return [(delimiter, line) for delimiter in _DELIMITERS for line in _split(top, delimiter, file)]


def read_lines(
    file: Path, delimiter: str, columns: dict[str, int], header: Sequence[str] = (), start: int = 0
) -> Table:
    """The table below line `start`, whose columns are known."""
    table = Table(file, list(header), columns, [])
    width = len(header or columns)
    for number, cells in _split(_read_text(file), delimiter, file):
        if number <= start or cells == table.header:
            continue
        if any(cells[width:]):
            problem = f"it has more cells than the first line. Put quotes round a name with {delimiter!r} in it."
            raise table.error(number, problem)
        cells = cells[:width] + [""] * (width - len(cells))
        if any("\n" in cells[place] for place in columns.values()):
            raise table.error(number, "a cell runs over several lines. Look for a quote that is not closed.")
        table.lines.append((number, cells))
    return table


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("bad_csv", f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise InputError("bad_csv", f"Can't read {file}: {error.strerror}.") from error


def _split(text: str, delimiter: str, file: Path) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(trimmed := [from_cell(cell.strip()) for cell in cells]):
                yield reader.line_num, trimmed
    except csv.Error as error:
        raise InputError("bad_csv", f"Can't read {file}, line {reader.line_num}: {error}.") from error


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
