"""A table on disk that one process fills in order while others read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.files import replacing

Rows = NDArray[Any]
"""A structured array."""


@dataclass(frozen=True)
class RowFile:
    """An empty `.npy` array, which gives the columns, and then the rows. Half a row is ignored."""

    path: Path

    def __len__(self) -> int:
        try:
            with self.path.open("rb") as file:
                width = np.lib.format.read_array(file).dtype.itemsize
                header = file.tell()
                return (file.seek(0, 2) - header) // width
        except FileNotFoundError:
            return 0

    def read(self, start: int = 0, count: int | None = None) -> Rows:
        """Up to `count` rows, from a file that has some."""
        with self.path.open("rb") as file:
            kind = np.lib.format.read_array(file).dtype
            file.seek(start * kind.itemsize, 1)
            data = file.read(-1 if count is None else count * kind.itemsize)
        return np.frombuffer(data, kind, len(data) // kind.itemsize)

    def write(self, start: int, rows: Rows) -> None:
        if not self.path.exists():
            with replacing(self.path) as draft, draft.open("wb") as header:
                np.lib.format.write_array(header, rows[:0])
        with self.path.open("r+b") as file:
            np.lib.format.read_array(file)
            file.seek(start * rows.itemsize, 1)
            file.write(rows.tobytes())


def as_rows(columns: dict[str, NDArray[Any]]) -> Rows:
    kind = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    rows = np.empty(len(next(iter(columns.values()))), kind)
    for name, column in columns.items():
        rows[name] = column
    return rows
