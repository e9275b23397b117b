"""Writing HDF5 files of embeddings."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histovote.arrays import Floats
from histovote.embedding.embedder import Embedder
from histovote.errors import HistovoteError
from histovote.files import replacing, writing

_CHUNK_BYTES = 2**18


@contextmanager
def feature_file(path: Path, embedder: Embedder, **about: str) -> Iterator[tuple[Any, Callable[[Floats], None]]]:
    """A file with an empty `features`, and a function that appends to it. It replaces `path` once it is whole."""
    with writing(path, HistovoteError), replacing(path) as new, _QuietFile(new, "w+") as stream:

        def append(rows: Floats) -> None:
            features.resize(len(features) + len(rows), axis=0)
            features[len(features) - len(rows) :] = rows
            stream.check()

        # Through a Python file, a network share needs no HDF5 locks.
        with h5py.File(stream, "w") as file:
            width = embedder.embedding_size
            chunks = max(1, _CHUNK_BYTES // (4 * width)), width
            features = file.create_dataset("features", (0, width), np.float32, maxshape=(None, width), chunks=chunks)
            features.attrs.update(encoder=embedder.name, digest=embedder.digest, precision=embedder.precision, **about)
            yield file, append
        stream.check()


class _QuietFile(io.FileIO):
    """Keeps an error, such as a full disk, from HDF5, which then couldn't close the file and would crash at exit."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def check(self) -> None:
        if self._error:
            raise self._error
