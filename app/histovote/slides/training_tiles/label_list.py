"""A training set's `labels.csv`. Lines and columns that the user added or changed are written back as they were."""

import re
from collections.abc import Iterable
from pathlib import Path

from histovote.data.tables import Table, read_table
from histovote.data.tile_table import HEADINGS
from histovote.errors import HistovoteError, InputError
from histovote.spreadsheet import write_csv

LABELS = "labels.csv"
COLUMNS = ("path", "label", "group", "mpp")

Line = dict[str | int, str]
"""Cells by role for the `COLUMNS`, and by position for any others."""


class LabelList:
    def __init__(self, out: Path) -> None:
        table = Table(LABELS, list(COLUMNS), {role: place for place, role in enumerate(COLUMNS)}, [])
        if (out / LABELS).exists():
            try:
                table = read_table(out / LABELS, {role: HEADINGS[role] for role in COLUMNS}, COLUMNS)
            except InputError as error:
                raise HistovoteError("not_a_set", f"Can't add to this set. {error.message}") from error
        roles = {place: role for role, place in table.columns.items()}
        self._header = table.header
        self._keys: list[str | int] = [roles.get(place, place) for place in range(len(table.header))]
        self._lines: list[Line] = [dict(zip(self._keys, cells, strict=True)) for _, cells in table.lines]

    def take(self, names: re.Pattern[str]) -> dict[str, Line]:
        """Remove the lines of the files with such a name in a class folder, and return them by that name."""
        taken, rest = {}, []
        for line in self._lines:
            path = line["path"].replace("\\", "/").removeprefix("./")
            folder, _, name = path.rpartition("/")
            if names.fullmatch(name) and re.fullmatch(r"[^./:][^:]*", folder):
                taken[name] = line | {"path": path}
            else:
                rest.append(line)
        self._lines = rest
        return taken

    def write(self, path: Path, added: Iterable[Line]) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = ([line.get(key, "") for key in self._keys] for line in (*self._lines, *added))
            write_csv(file, [self._header, *rows], "\n")
