"""Embed images, into one HDF5 file or into memory."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from histovote.arrays import Floats
from histovote.embedding.embedder import Embedder
from histovote.embedding.feature_files import read_features
from histovote.embedding.hdf5 import feature_file
from histovote.errors import HistovoteError, InputError
from histovote.files import writing
from histovote.imaging.decode import Source
from histovote.progress import Advance, ignore
from histovote.runtime.streams import source_name

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class TileEmbeddings:
    """A row for each image that could be used. NumPy and scikit-learn take it as its `features`."""

    shape: tuple[int, int]
    paths: list[str | None] = field(repr=False)
    failures: list[tuple[str, InputError]] = field(repr=False)
    _source: Floats | Path = field(repr=False)

    @cached_property
    def features(self) -> Floats:
        return read_features(self._source).features() if isinstance(self._source, Path) else self._source

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.features, dtype, copy=copy)

    def __len__(self) -> int:
        return self.shape[0]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.features, pd.Index(self.paths, name="path"))


def embed_tiles(
    embedder: Embedder, images: Sequence[Source], out: Path | None, progress: Advance = ignore
) -> TileEmbeddings:
    """Write `features` and `paths`, in order. An unusable image gets no row, and if all are so, `out` stays.

    With no `out` such an image raises InputError, so that the rows are those of the caller's list.
    """
    if out is None:
        features = embedder.embed(images)
        return TileEmbeddings(features.shape, [*map(source_name, images)], [], features)
    paths: list[str | None] = []
    failures: list[tuple[str, InputError]] = []
    with writing(out, HistovoteError):
        out.parent.mkdir(parents=True, exist_ok=True)
    with feature_file(out, embedder) as (file, append), closing(embedder.stream(images)) as outcomes:
        for outcome in outcomes:
            failures += [(name or f"image {number}", error) for number, (name, error) in sorted(outcome.errors.items())]
            if outcome.numbers:
                append(outcome.rows)
                paths += [source_name(images[number]) for number in outcome.numbers]
            progress(len(outcome.numbers) + len(outcome.errors))
        if failures and not paths:
            name, error = failures[0]
            raise InputError(error.code, f"No image could be embedded. {name}: {error.message}")
        file.create_dataset("paths", data=[path or "" for path in paths], dtype=h5py.string_dtype())
    return TileEmbeddings((len(paths), embedder.embedding_size), paths, failures, out)
