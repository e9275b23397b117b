"""Slicing and joining tables: arrays or lists with one row an item, and records, tuples or dicts of those."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np

from histovote.arrays import Flags, Indices

Table = TypeVar("Table")


def take(table: Table, rows: slice | Indices | Flags) -> Table:
    """The same rows of every column."""

    def of_one(columns: Sequence[Any]) -> Any:
        (column,) = columns
        if isinstance(column, list) and not isinstance(rows, slice):
            return [column[row] for row in np.arange(len(column))[rows].tolist()]
        return column[rows]

    taken: Table = _each_column(of_one, [table])
    return taken


def join(tables: Sequence[Table]) -> Table:
    """The rows of one table after another's."""

    def of_all(columns: Sequence[Any]) -> Any:
        return [row for rows in columns for row in rows] if isinstance(columns[0], list) else np.concatenate(columns)

    joined: Table = tables[0] if len(tables) == 1 else _each_column(of_all, tables)
    return joined


def _each_column(function: Any, tables: Sequence[Any]) -> Any:
    first = tables[0]
    if first is None:
        return None
    if isinstance(first, np.ndarray | list):
        return function(tables)
    if isinstance(first, dict):
        return {key: _each_column(function, [table[key] for table in tables]) for key in first}
    if is_dataclass(first):
        return first.__class__(**_each_column(function, [vars(table) for table in tables]))
    return tuple(_each_column(function, columns) for columns in zip(*tables, strict=True))
