"""The workspace's records, in one SQLite file that every process of the service opens.

It has a rollback journal, since a write-ahead log doesn't work on a network share, where Dask's workers read it.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from histovote.records import Record
from histovote.service.errors import HttpError

FILE = "workspace.sqlite"

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA user_version = 1;
CREATE TABLE revision AS SELECT 1 AS number;
CREATE TABLE slides (id TEXT PRIMARY KEY, shown TEXT, record);
CREATE TABLE results (id TEXT PRIMARY KEY, slide TEXT REFERENCES slides ON DELETE CASCADE, state, lane, round, record);
CREATE TABLE labels (id TEXT PRIMARY KEY, slide TEXT REFERENCES slides ON DELETE CASCADE, label, record);
CREATE TABLE pixels (id TEXT PRIMARY KEY REFERENCES labels ON DELETE CASCADE, png);
CREATE TABLE rounds (id TEXT PRIMARY KEY, state, record);
CREATE TABLE settings (id TEXT PRIMARY KEY, record);
CREATE INDEX results_of_slide ON results (slide);
CREATE INDEX results_in_state ON results (state, lane);
CREATE INDEX labels_of_slide ON labels (slide);
"""
_WAIT_SECONDS = 60
_this_thread = threading.local()


class Row(Record):
    """A record that is stored as JSON. The fields that `columns` names are also columns, to be searched by."""

    table: ClassVar[str] = "settings"
    columns: ClassVar[tuple[str, ...]] = ()
    id: str


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Database:
    path: Path

    def create(self) -> None:
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(_SCHEMA)

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        """Nothing changes during the block."""
        return self._transaction("BEGIN")

    def changing(self) -> AbstractContextManager[sqlite3.Connection]:
        """Nobody else changes anything during the block, and all of its changes are made or none. It can be nested."""
        return self._transaction("BEGIN IMMEDIATE")

    def run(self, sql: str, *values: object) -> list[Any]:
        with self.reading() if sql.startswith("SELECT") else self.changing() as connection:
            return connection.execute(sql, values).fetchall()

    def revision(self) -> int:
        """It grows with every change."""
        return int(self.run("SELECT number FROM revision")[0][0])

    def touch(self) -> None:
        """Have the revision grow for a change that lies outside these records."""
        self.run("UPDATE revision SET number = number")

    def count(self, kind: type[Row], where: str = "1", *values: object) -> int:
        return int(self.run(f"SELECT count(*) FROM {kind.table} WHERE {where}", *values)[0][0])

    def select(
        self, kind: type[R], where: str = "1", *values: object, order: str = "ASC", limit: int = -1, offset: int = 0
    ) -> list[R]:
        """In the order in which they were first saved."""
        sql = f"SELECT record FROM {kind.table} WHERE {where} ORDER BY rowid {order} LIMIT ? OFFSET ?"
        return [kind.model_validate_json(text) for (text,) in self.run(sql, *values, limit, offset)]

    def get(self, kind: type[R], id: str) -> R | None:
        return next(iter(self.select(kind, "id = ?", id)), None)

    def save(self, row: R, **changes: object) -> R:
        row = row.model_copy(update=changes)
        values = {name: getattr(row, name) for name in ("id", *row.columns)} | {"record": row.model_dump_json()}
        insert = f"INSERT INTO {row.table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        update = ", ".join(f"{name} = excluded.{name}" for name in (*row.columns, "record"))
        self.run(f"{insert} ON CONFLICT (id) DO UPDATE SET {update}", *values.values())
        return row

    def delete(self, *rows: Row) -> None:
        for row in rows:
            self.run(f"DELETE FROM {row.table} WHERE id = ?", row.id)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        if connection := getattr(_this_thread, "connection", None):
            yield connection
            return
        try:
            with closing(sqlite3.connect(self.path, _WAIT_SECONDS, isolation_level=None)) as connection:
                connection.executescript(f"PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; {begin}")
                _this_thread.connection = connection
                yield connection
                if connection.total_changes:  # Even an empty commit would wait for every reader.
                    connection.execute("UPDATE revision SET number = number + 1")
                    connection.commit()
        except sqlite3.OperationalError as error:
            raise HttpError(507, "write_failed", f"Can't use the workspace: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise HttpError(409, "damaged_workspace", f"{FILE} is damaged ({error}). Restore a copy.") from error
        finally:
            _this_thread.connection = None
