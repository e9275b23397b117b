"""A stored scan: all that was read from one slide and computed for its tiles, in one SQLite file.

An array with a row for each tile is a column, and is kept in the blocks that it was written in. Each write is a
transaction, so other processes can read the file meanwhile, and a kill loses only the last batch. The journal is
SQLite's default one, since its write-ahead log doesn't work on a network share.
"""

import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Indices, Pixels
from histovote.errors import HistovoteError, InputError
from histovote.model.results import Identity
from histovote.names import Device
from histovote.records import Record
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.summary import Geometry, ScanSettings, TileAnswers
from histovote.slides.tissue import Tissue

Columns = dict[str, NDArray[Any]]

_FORMAT = 1
_TABLES = (
    "CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, json TEXT)",
    "CREATE TABLE IF NOT EXISTS blocks (name TEXT, stop INTEGER, start INTEGER, kind TEXT, crc INTEGER, data BLOB, "
    "PRIMARY KEY (name, stop, start))",
    f"PRAGMA user_version = {_FORMAT}",
)
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class Layout(Record):
    """What was found when the slide was opened."""

    slide: SlideFile
    settings: ScanSettings
    tile_size: int
    geometry: Geometry
    level_0: tuple[int, int] = (0, 0)
    """Its width and height, which may take in more than the scanned area."""
    tiles: int
    contrast_gain: float
    glass_colour: tuple[float, float, float]
    device: Device


class Finished(Record):
    """Is stored once a model has answered for every tile, and judged the slide as a whole."""

    classes: list[str]
    features: list[str] = []  # noqa: RUF012 - pydantic copies a default
    """The names of the columns that hold its networks' features."""
    warning: str | None = None


def answers_key(model: Identity, settings: ScanSettings) -> str:
    return f"{model.digest}/{'cascade' if settings.cascade else 'all'}/{settings.fusion}"


def detail_column(key: str) -> str:
    """Where a model's class maps are kept, joined into one: see `fine_map.tile_detail`. All fusion rules share it."""
    return f"{key.rpartition('/')[0]}/detail"


def named(prefix: str, table: object) -> Columns:
    """The arrays of a dataclass, as columns."""
    return {f"{prefix}/{name}": column for name, column in vars(table).items() if column is not None}


def delete_scan(path: Path) -> None:
    for each in (path, path.with_name(f"{path.name}-journal")):
        each.unlink(missing_ok=True)


class StoredScan:
    """With no path it is held in memory. Any thread may use it. A damaged file raises InputError `damaged_scan`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        self._layout: Layout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredScan, (self.path,)

    def close(self) -> None:
        """Let go of the file until it is next used."""
        with self._lock:
            if self._connection and self.path:
                self._connection.close()
                self._connection = self._layout = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def layout(self) -> Layout | None:
        """None until the slide's tiles have been found."""
        if self._layout is None and (text := self._record("layout")):
            self._layout = Layout.model_validate_json(text)
        return self._layout

    @property
    def boxes(self) -> Indices:
        """`[N,4]`: each tile's x, y, width and height, row by row."""
        return self.read(["boxes"])["boxes"]

    @property
    def tissue(self) -> Tissue:
        images = self.read(["overview", "tissue", "ink"])
        assert self.layout
        return Tissue(images["overview"], images["tissue"], images["ink"], self.layout.geometry.size)

    def rows(self, *names: str) -> int:
        """How many rows all these columns have so far."""
        found = [self._select("SELECT max(stop) FROM blocks WHERE name = ?", name) for name in names]
        return min((rows and rows[0][0]) or 0 for rows in found)

    def names(self, prefix: str = "") -> list[str]:
        return [name for (name,) in self._select("SELECT DISTINCT name FROM blocks") if name.startswith(prefix)]

    def read(self, names: Iterable[str], start: int = 0, stop: int | None = None) -> Columns:
        """The same rows of each column, as far as they go."""
        query = "SELECT start, kind, crc, data FROM blocks WHERE name = ? AND stop >= ? AND start <= ? ORDER BY stop"
        columns = {}
        with self._transaction():
            for name in names:
                blocks = self._select(query, name, start, 2**62 if stop is None else stop)
                if not blocks or any(zlib.crc32(data) != crc for *_, crc, data in blocks):
                    raise self._damaged(f"its column {name} is missing or altered")
                column, first = np.concatenate([_array(kind, data) for _, kind, _, data in blocks]), blocks[0][0]
                columns[name] = column[start - first : None if stop is None else stop - first]
        return columns

    def take(self, names: Iterable[str], rows: Indices) -> list[NDArray[Any]]:
        """These rows of each column. There is one at least, and they are in order."""
        first, last = rows[[0, -1]].tolist()
        return [column[rows - first] for column in self.read(names, first, last + 1).values()]

    def answered(self, key: str) -> int:
        return self.rows(f"{key}/labels")

    def answers(self, key: str, start: int = 0) -> TileAnswers | None:
        """A model's answers so far. Until it has `finished`, they don't allow for the slide as a whole."""
        names = [f"{key}/{field.name}" for field in fields(TileAnswers)]
        with self._transaction():
            done = self.answered(key)
            return TileAnswers(*self.read(names, min(start, done)).values()) if done or self.finished(key) else None

    def finished(self, key: str) -> Finished | None:
        return Finished.model_validate_json(text) if (text := self._record(key)) else None

    def begin(self, layout: Layout, boxes: Indices, tissue: Tissue, picture: Pixels | None = None) -> None:
        """Drop whatever the file holds. `picture` shows the tiles more sharply than the overview, for the map."""
        images = {"overview": tissue.overview, "tissue": tissue.mask, "ink": tissue.ink}
        with self._transaction(write=True) as database:
            for statement in _TABLES:
                database.execute(statement)
            self.forget("")
            self.set_layout(layout)
            for name, array in (images | {"boxes": boxes} | ({} if picture is None else {"picture": picture})).items():
                self.append(0, {name: array})

    def set_layout(self, layout: Layout) -> None:
        with self._transaction(write=True) as database:
            database.execute("REPLACE INTO records VALUES ('layout', ?)", [layout.model_dump_json()])
            self._layout = layout

    def append(self, start: int, columns: Mapping[str, NDArray[Any]]) -> None:
        """Add rows that begin at `start`. Rows that a column has are left as they are, and it is given no gap."""
        with self._transaction(write=True) as database:
            if not (text := self._record("layout")) or Layout.model_validate_json(text) != self.layout:
                raise InputError("scan_replaced", "Another run has started this slide's scan again.")
            for name, rows in columns.items():
                if start <= (held := self.rows(name)) < start + len(rows) or start == held == len(rows) == 0:
                    data = np.ascontiguousarray(rows[held - start :]).tobytes()
                    data = zlib.compress(data, 1) if rows.dtype == bool else data
                    kind = json.dumps([rows.dtype.str, rows.shape[1:]])
                    block = name, start + len(rows), held, kind, zlib.crc32(data), data
                    database.execute("REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?)", block)

    def finish(self, key: str, answers: TileAnswers, finished: Finished) -> None:
        with self._transaction(write=True, durable=True) as database:
            self.forget(f"{key}/")
            self.append(0, named(key, answers))
            database.execute("REPLACE INTO records VALUES (?, ?)", [key, finished.model_dump_json()])

    def forget(self, prefix: str) -> None:
        """Drop the columns whose names start so. A model's scores and answers start with its digest."""
        with self._transaction(write=True) as database:
            for table in ("blocks", "records"):
                database.execute(f"DELETE FROM {table} WHERE substr(name, 1, ?) = ?", [len(prefix), prefix])

    def _record(self, name: str) -> str | None:
        return next((text for (text,) in self._select("SELECT json FROM records WHERE name = ?", name)), None)

    def _select(self, query: str, *values: object) -> list[Any]:
        with self._transaction() as database:
            is_begun = database and database.execute("PRAGMA user_version").fetchone() == (_FORMAT,)
            return database.execute(query, values).fetchall() if is_begun else []

    @contextmanager
    def _transaction(self, *, write: bool = False, durable: bool = False) -> Iterator[Any]:
        """Gives None to a reader of a file that isn't there. Only a `durable` one waits for the disk."""
        with self._lock:
            try:
                if self._connection is None and (write or (self.path and self.path.exists())):
                    self._connection = sqlite3.connect(
                        self.path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False
                    )
                    if write:  # On a file that has tables, this would itself be a write.
                        self._connection.execute("PRAGMA auto_vacuum = FULL")
                if (database := self._connection) is None or database.in_transaction:
                    yield database
                    return
                database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
                with database:
                    database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield database
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_DAMAGE):
                    raise self._damaged(error) from error
                code, verb = ("write_failed", "write to") if write else ("read_failed", "read")
                raise HistovoteError(code, f"Can't {verb} {self.path}: {error}.") from error

    def _damaged(self, cause: object) -> InputError:
        return InputError("damaged_scan", f"The stored scan {self.path} is damaged: {cause}. Scan the slide again.")


def _array(kind: str, data: bytes) -> NDArray[Any]:
    dtype, shape = json.loads(kind)
    return np.frombuffer(zlib.decompress(data) if np.dtype(dtype) == bool else data, dtype).reshape(-1, *shape)
