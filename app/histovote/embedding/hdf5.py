"""The HDF5 files of embeddings: one for a set of tiles, and one for each slide in TRIDENT's layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histovote.embedding.embedder import Embedder

_CHUNK_BYTES = 2**18


@contextmanager
def create_file(path: Path, embedder: Embedder, attributes: Mapping[str, Any]) -> Iterator[Any]:
    """A new file with an empty `features`, which has these attributes besides the encoder's."""
    # Through a Python file, a full disk is an ordinary OSError, and a network share needs no HDF5 locks.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        width = embedder.embedding_size
        rows = max(1, _CHUNK_BYTES // (4 * width))
        features = file.create_dataset("features", (0, width), np.float32, maxshape=(None, width), chunks=(rows, width))
        features.attrs.update(encoder=embedder.name, digest=embedder.digest, precision=embedder.precision, **attributes)
        yield file


def append(dataset: Any, rows: Any) -> None:
    dataset.resize(len(dataset) + len(rows), axis=0)
    dataset[len(dataset) - len(rows) :] = rows
