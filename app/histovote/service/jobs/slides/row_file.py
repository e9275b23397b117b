"""A table on disk that one process fills in order while others read it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from histovote.files import replacing
from histovote.service.jobs.workspace import DamagedJobError

Rows = NDArray[Any]
"""A structured array."""

_DAMAGE = (FileNotFoundError, ValueError, TypeError, ZeroDivisionError)


@dataclass(frozen=True)
class RowFile:
    """A line of JSON that gives the columns, and then the rows. Half a row, as a kill may leave, is ignored.

    It is no `.npy` file, since NumPy parses that header with `ast`, which is unsafe across threads in Python 3.11.
    """

    path: Path

    def __len__(self) -> int:
        try:
            with self.path.open("rb") as file:
                width = _read_columns(file).itemsize
                header = file.tell()
                return (file.seek(0, 2) - header) // width
        except _DAMAGE:  # A damaged file is written again.
            return 0

    def read(self, start: int = 0, count: int | None = None) -> Rows:
        """Up to `count` rows, from a file that has been written."""
        try:
            with self.path.open("rb") as file:
                kind = _read_columns(file)
                file.seek(start * kind.itemsize, 1)
                data = file.read(kind.itemsize * (max(len(self) - start, 0) if count is None else count))
            return np.frombuffer(data, kind, len(data) // kind.itemsize)
        except _DAMAGE:
            raise DamagedJobError(self.path) from None

    def read_whole(self, length: int) -> Rows:
        """Every row of a table whose length is known."""
        if len(rows := self.read()) != length:
            raise DamagedJobError(self.path)
        return rows

    def replace(self, rows: Rows) -> None:
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.write(json.dumps(rows.dtype.descr).encode() + b"\n")
            file.write(rows.view(np.uint8).data)

    def write(self, start: int, rows: Rows) -> None:
        if not len(self):
            self.replace(rows[:0])
        with self.path.open("r+b") as file:
            file.readline()
            file.seek(start * rows.itemsize, 1)
            file.write(rows.view(np.uint8).data)


def _read_columns(file: BinaryIO) -> np.dtype[np.void]:
    return np.dtype([(name, kind, *map(tuple, shape)) for name, kind, *shape in json.loads(file.readline())])


def as_rows(columns: dict[str, NDArray[Any]]) -> Rows:
    kind = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    rows = np.empty(len(next(iter(columns.values()))), kind)
    for name, column in columns.items():
        rows[name] = column
    return rows
