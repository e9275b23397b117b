"""Text that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"'*([\t\r\n]|\s*[=+@-])")


def cell(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would take it for a formula, or `from_cell` for an escaped one."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(text: str) -> str:
    """The text that `cell` was given."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(file: TextIO, rows: Iterable[Iterable[object]], line_end: str = "\r\n") -> None:
    writer = csv.writer(file, lineterminator=line_end)
    writer.writerows([cell(value) if isinstance(value, str) else value for value in row] for row in rows)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    write_csv(text, rows)
    return text.getvalue()
