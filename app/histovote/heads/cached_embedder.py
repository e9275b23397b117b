"""An encoder as training uses it: at one precision and input size, behind the embedding cache."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError
from histovote.imaging.resample import resize
from histovote.imaging.stain import StainTarget, normalise
from histovote.model.integrity import self_test_tiles
from histovote.names import DeviceChoice, Precision
from histovote.registry.encoder import StoredEncoder
from histovote.runtime.engine import Engine, load_engine, on_device
from histovote.runtime.graph_file import GraphFile
from histovote.runtime.threads import parallel_map

MIN_INPUT_SIZE = 128

CACHE_FOLDER = ".embeddings"

MAX_BYTES = 4 << 30
"""For each encoder. Past it, the oldest embeddings are dropped."""

log = logging.getLogger(__name__)


class CachedEmbedder:
    """The encoder's files are put into the `draft` version's folder, and run from there."""

    def __init__(
        self,
        encoder: StoredEncoder,
        draft: Path,
        registry_root: Path,
        tile_size: int,
        stain: StainTarget | None,
        device: DeviceChoice,
        precision: Precision | None = None,
    ) -> None:
        self.encoder = encoder
        self.files = encoder.put_into(draft)
        # The bundled encoders take any size, and their int8 graphs are close enough to train on.
        own_size = min(max(tile_size, MIN_INPUT_SIZE), encoder.record.largest_input)
        quantised = encoder.bundled and "int8" in self.files
        self.input_size = own_size if encoder.bundled else encoder.record.input_size
        self.precision: Precision = precision or ("int8" if quantised else "float32")
        self._device: DeviceChoice = "cpu" if self.precision == "int8" else device
        self._draft, self._stain = draft, stain
        self.cache = EmbeddingCache(registry_root, encoder.name, f"{encoder.digest} {self.precision}")

        found = self._engine.run(self_test_tiles(self.input_size)[:1], None, ["pooled", "embedding", "feature_map"])[0]
        self.output = "pooled" if "pooled" in found else "embedding"
        """The encoder's output that the head takes."""
        self.width: int = found[self.output].shape[1]
        self.has_map = "feature_map" in found and _averages_to(found["feature_map"], found[self.output])
        """Whether `feature_map` shows where in the tile that output comes from."""

    def unload(self) -> None:
        """Free the encoder's memory until it is next needed."""
        vars(self).pop("_engine", None)

    @cached_property
    def _engine(self) -> Engine:
        folder = self.files[self.precision].removesuffix(self.encoder.record.graphs[self.precision].file)
        hashes = {folder + name: digest for name, digest in self.encoder.record.files.items()}
        graph = GraphFile(self._draft, self.files[self.precision], hashes)
        return on_device(lambda device: load_engine([graph], self.input_size, device), self._device)

    def prepare(self, tiles: Pixels) -> Pixels:
        """The encoder's input for these tiles."""
        size, stained = self.input_size, normalise(tiles, self._stain)
        return np.stack(parallel_map(lambda tile: resize(tile, size, size), stained))

    def compute(self, prepared: Pixels, output: str | None = None) -> Floats:
        """Past the cache. Another `output` may be asked for."""
        vectors = self._engine.run(prepared, None, [output or self.output])[0][output or self.output]
        if not np.isfinite(vectors).all():
            raise ModelError("bad_encoder", f"The encoder {self.encoder.name} gives values that are not finite.")
        return vectors


def embed(embedders: Sequence[CachedEmbedder], tiles: Pixels) -> list[Floats]:
    """Each one's embeddings. Resizing costs as much as a small encoder, so those of one input size share it."""
    one_of_size = {each.input_size: each for each in embedders}
    prepared = {size: each.prepare(tiles) for size, each in one_of_size.items()}
    return parallel_map(lambda each: each.cache.get(prepared[each.input_size], each.compute), embedders)


class EmbeddingCache:
    """Embeddings by the hash of their tile, in one SQLite file. `identity` names all else that decides an embedding.

    Runs and users may share it. It only saves time, so whatever is wrong with it, the embeddings are computed again.
    """

    def __init__(self, registry_root: Path, encoder: str, identity: str) -> None:
        name = f"{encoder}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.sqlite"
        self._root, self._path, self._warned = registry_root, registry_root / CACHE_FOLDER / name, False

    def get(self, tiles: Pixels, compute: Callable[[Pixels], Floats]) -> Floats:
        """These tiles' embeddings. Those that are not stored, or fail their checksum, are computed and stored."""
        keys = parallel_map(lambda tile: hashlib.sha256(np.ascontiguousarray(tile).data).digest(), tiles)
        found: dict[bytes, bytes] = {}
        with self._tolerating(), closing(self._connect()) as database:
            query = f"SELECT tile, vector FROM embeddings WHERE tile IN ({','.join('?' * len(keys))})"
            rows = [row for row in database.execute(query, keys) if all(isinstance(each, bytes) for each in row)]
            found = {key: stored for key, stored in rows if stored == _with_checksum(key, stored[:-4])}
        if missing := {key: place for place, key in enumerate(keys) if key not in found}:
            vectors = compute(tiles[list(missing.values())]).astype("<f4")
            new = {key: _with_checksum(key, vector.tobytes()) for key, vector in zip(missing, vectors, strict=True)}
            with self._tolerating(), closing(self._connect()) as database, database:
                database.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?)", new.items())
                oldest = "DELETE FROM embeddings WHERE rowid <= (SELECT max(rowid) FROM embeddings) - ?"
                database.execute(oldest, [MAX_BYTES // vectors[0].nbytes])
            found |= new
        return np.stack([np.frombuffer(found[key][:-4], "<f4") for key in keys])

    def _connect(self) -> sqlite3.Connection:
        """Whoever may use the registry may use its cache, and delete it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Closing a second descriptor would release SQLite's locks on the file.
            self._path.touch(exist_ok=False)
        mode = self._root.stat().st_mode
        with suppress(PermissionError):  # Another user made them.
            self._path.parent.chmod(mode & 0o2777)
            self._path.chmod(mode & 0o666)
        database = sqlite3.connect(self._path, timeout=60)
        database.execute("PRAGMA synchronous = OFF")  # The checksums find what a power cut damages.
        database.execute("CREATE TABLE IF NOT EXISTS embeddings (tile BLOB UNIQUE, vector BLOB)")
        return database

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            if not self._warned:
                log.warning("Can't use the embedding cache %s: %s. Embedding the tiles again.", self._path, error)
            self._warned = True
            if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                with suppress(OSError):
                    self._path.unlink()


def _with_checksum(key: bytes, vector: bytes) -> bytes:
    return vector + zlib.crc32(key + vector).to_bytes(4)


def _averages_to(feature_map: Floats, vector: Floats) -> bool:
    mean = feature_map.mean((1, 2))
    return mean.shape == vector.shape and bool(np.abs(mean - vector).max() <= 1e-2 * np.abs(vector).max())
