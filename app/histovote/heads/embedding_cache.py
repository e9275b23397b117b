"""Embeddings that were computed before, by the hash of the pixels that the encoder saw."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError
from histovote.files import writing
from histovote.runtime.threads import parallel_map

CACHE_FOLDER = ".embeddings"

MAX_BYTES = 4 << 30
"""For each encoder. Past it, the oldest embeddings are dropped."""


class EmbeddingCache:
    """One SQLite file, which several runs may share. `identity` names all else that decides an embedding."""

    def __init__(self, registry_root: Path, encoder: str, identity: str) -> None:
        folder = registry_root / CACHE_FOLDER
        with writing(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = folder / f"{encoder}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.sqlite"
        with self._database() as database:
            database.execute("CREATE TABLE IF NOT EXISTS embeddings (tile BLOB UNIQUE, vector BLOB)")

    def get(self, tiles: Pixels, compute: Callable[[Pixels], Floats]) -> Floats:
        """These tiles' embeddings. Those that are not stored yet are computed and stored."""
        keys = parallel_map(lambda tile: hashlib.sha256(np.ascontiguousarray(tile).data).digest(), tiles)
        with self._database() as database:
            query = f"SELECT tile, vector FROM embeddings WHERE tile IN ({','.join('?' * len(keys))})"
            found: dict[bytes, bytes] = dict(database.execute(query, keys))
        if missing := {key: place for place, key in enumerate(keys) if key not in found}:
            vectors = compute(tiles[list(missing.values())]).astype("<f4")
            new = dict(zip(missing, (vector.tobytes() for vector in vectors), strict=True))
            with self._database() as database:
                database.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", new.items())
                oldest = "DELETE FROM embeddings WHERE rowid <= (SELECT max(rowid) FROM embeddings) - ?"
                database.execute(oldest, [MAX_BYTES // vectors[0].nbytes])
            found |= new
        return np.stack([np.frombuffer(found[key], "<f4") for key in keys])

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise ModelError(
                "bad_cache", f"Can't use the embedding cache {self._path}: {error}. It is safe to delete."
            ) from error
