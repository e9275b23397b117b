"""Arrays on disk, so that memory doesn't grow with the number of tiles."""

import copy
import hashlib
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, NDArray

from histovote.arrays import Pixels
from histovote.data.labelled import LabelledTiles
from histovote.errors import InputError
from histovote.files import replacing, writing
from histovote.imaging.decode import read_image
from histovote.imaging.windows import to_tile
from histovote.runtime.threads import spread

_T = TypeVar("_T")
_BATCH_BYTES = 16 << 20


class DiskArray:
    """A `.npy` file whose rows are fetched with plain reads: the pages of a mapping would count as our memory.

    It holds no open file, so it is safe in threads and can be pickled.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        with self.path.open("rb") as file:
            npy.read_magic(file)
            shape, _, self.dtype = npy.read_array_header_1_0(file)
            self._start = file.tell()
        self._row_shape = shape[1:]
        self._row_bytes = math.prod(self._row_shape) * self.dtype.itemsize
        self._rows = np.arange(shape[0])

    @classmethod
    def write(cls, path: Path, batches: Iterable[NDArray[Any]]) -> "DiskArray":
        """Join batches along their first axis. The file appears only when it is whole."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path), replacing(path) as draft, draft.open("wb") as file:
            count, empty = 0, None
            for batch in batches:
                if empty is None:
                    empty = batch[:0].copy()
                    file.write(_header(empty, 0))
                if batch.shape[1:] != empty.shape[1:] or batch.dtype != empty.dtype:
                    raise ValueError(f"A batch of {batch.dtype}{batch.shape} follows {empty.dtype}{empty.shape}.")
                file.write(batch.tobytes())
                count += len(batch)
            # NumPy pads its header so that the first axis can grow in place.
            file.seek(0)
            file.write(_header(np.empty(0) if empty is None else empty, count))
        return cls(path)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._row_shape)

    def __getitem__(self, indices: ArrayLike | slice) -> NDArray[Any]:
        chosen = self._choose(indices)
        rows = chosen.ravel()
        out = np.empty((len(rows), self._row_bytes), np.uint8)
        edges = [*np.flatnonzero(np.diff(rows, prepend=-2) != 1), len(rows)]
        with self.path.open("rb") as file:
            for start, stop in itertools.pairwise(edges):
                file.seek(self._start + int(rows[start]) * self._row_bytes)
                if file.readinto(out[start:stop].data) != out[start:stop].nbytes:
                    raise InputError("truncated", f"{self.path} ends early. Delete it, and run again.")
        return out.view(self.dtype).reshape(*chosen.shape, *self._row_shape)

    def view(self, indices: ArrayLike | slice) -> "DiskArray":
        """These rows, in this order, without reading them."""
        view = copy.copy(self)
        view._rows = self._choose(indices)
        return view

    def _choose(self, indices: ArrayLike | slice) -> NDArray[Any]:
        if isinstance(indices, slice):
            return self._rows[indices]
        wanted = np.asarray(indices)
        return np.asarray(self._rows[wanted if wanted.size else wanted.astype(np.intp)])


Rows = DiskArray | NDArray[Any]


def in_batches(rows: Rows) -> Iterator[NDArray[Any]]:
    """Every row in order, a few megabytes at a time."""
    step = max(1, _BATCH_BYTES // max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def read_each(data: LabelledTiles, read: Callable[[Path, float | None], _T], step: int = 64) -> Iterator[list[_T]]:
    """`read(path, mpp)` of every tile, in parallel, in batches. Ends in one error that lists all unreadable tiles."""

    def attempt(index: int) -> _T | InputError:
        try:
            return read(data.paths[index], data.mpp[index] if data.mpp else None)
        except InputError as error:
            return InputError(error.code, f"{data.paths[index]}: {error.message}")

    problems: list[str] = []
    for start in range(0, len(data), step):
        batch = spread(attempt, range(start, min(start + step, len(data))))
        problems += [item.message for item in batch if isinstance(item, InputError)]
        if not problems:
            yield [item for item in batch if not isinstance(item, InputError)]
    if problems:
        raise unusable(problems, len(data))


def unusable(problems: Sequence[str], total: int) -> InputError:
    """One error that lists every tile that can't be used."""
    heading = f"{len(problems):,} of {total:,} tiles can't be used. Repair or remove them:"
    return InputError("unreadable_tiles", "\n  ".join([heading, *problems]))


def store_tiles(data: LabelledTiles, path: Path, tile_size: int, mpp: float | None) -> DiskArray:
    """Decode every tile once, at a model's size and scale."""

    def read(source: Path, own_mpp: float | None) -> Pixels:
        return to_tile(read_image(source), tile_size, mpp, own_mpp)

    return DiskArray.write(path, map(np.stack, read_each(data, read)))


def fingerprint(data: LabelledTiles, tiles: Rows) -> str:
    """A hash of the pixels and their classes, whatever the files' names, formats and order."""
    pixels = (tile for batch in in_batches(tiles) for tile in batch)
    hashes = sorted(
        hashlib.sha256(tile.tobytes() + data.classes[label].encode()).digest()
        for tile, label in zip(pixels, data.labels, strict=True)
    )
    return "sha256:" + hashlib.sha256(b"".join(hashes)).hexdigest()


def _header(like: NDArray[Any], count: int) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(like.dtype), "fortran_order": False, "shape": (count, *like.shape[1:])}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()
