"""Arrays on disk, so that memory doesn't grow with the number of tiles."""

import copy
import hashlib
import itertools
import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histovote.arrays import Pixels
from histovote.data.labelled import LabelledTiles
from histovote.errors import InputError
from histovote.files import writing
from histovote.imaging.decode import read_header, read_image
from histovote.imaging.windows import to_tile
from histovote.model.image_stats import ImageStats, image_stats
from histovote.progress import Advance, ignore
from histovote.runtime.tables import join
from histovote.runtime.threads import parallel_map

Keys = NDArray[np.uint64]
"""A hash for each tile."""

_BATCH_BYTES = 16 << 20
_READ_BATCH = 64
MAX_TILE_SIZE = 256
"""Larger images are reduced to this, unless a tile size is given."""
LISTED = 5
"""How many tiles a message names."""


class DiskArray:
    """Rows in a file, which are fetched with plain reads: the pages of a mapping would count as our memory."""

    def __init__(self, file: IO[bytes], like: NDArray[Any], count: int, folder: Path | None) -> None:
        self._file, self._lock, self.folder = file, threading.Lock(), folder
        self.dtype, self._row_shape = like.dtype, like.shape[1:]
        self._row_bytes = math.prod(self._row_shape) * self.dtype.itemsize
        self._rows = np.arange(count)
        weakref.finalize(self._lock, file.close)  # Views share the lock.

    @classmethod
    def write(cls, folder: Path | None, batches: Iterable[NDArray[Any]]) -> "DiskArray":
        """Join batches along their first axis, in a file with no name: even a kill leaves none of it in `folder`."""
        with writing(folder or Path("the temporary folder")), ExitStack() as stack:
            file, count, like = stack.enter_context(tempfile.TemporaryFile(dir=folder)), 0, None
            for batch in batches:
                like = batch[:0].copy() if like is None else like
                if batch.shape[1:] != like.shape[1:] or batch.dtype != like.dtype:
                    raise ValueError(f"A batch of {batch.dtype}{batch.shape} follows {like.dtype}{like.shape}.")
                file.write(np.ascontiguousarray(batch).data)
                count += len(batch)
            file.flush()
            stack.pop_all()
        return cls(file, np.empty(0) if like is None else like, count, folder)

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
        with self._lock:
            for start, stop in itertools.pairwise(edges):
                self._file.seek(int(rows[start]) * self._row_bytes)
                self._file.readinto(out[start:stop].data)  # type: ignore[attr-defined]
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


AnyArray = DiskArray | NDArray[Any]
"""An array on disk or in memory."""


def in_batches(rows: AnyArray) -> Iterator[NDArray[Any]]:
    """Every row in order, a few megabytes at a time."""
    step = max(1, _BATCH_BYTES // max(1, math.prod(rows.shape[1:]) * rows.dtype.itemsize))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def read_tiles(
    data: LabelledTiles,
    tile_size: int,
    mpp: float | None,
    progress: Advance = ignore,
    assumed: float | None = None,
    ids: Keys | None = None,
    listed: int = LISTED,
) -> Iterator[Pixels]:
    """Decode every tile, in batches, at a model's size and scale. Ends in one error about all unreadable tiles.

    `assumed` is as for `to_tile`. `ids` is filled with each image's `image_id`.
    """

    def read(index: int) -> Pixels | InputError:
        own_mpp = data.mpp[index] if data.mpp else None
        try:
            picture = read_image(data.paths[index], mpp=own_mpp)
            if ids is not None:
                ids[index] = image_id(picture.pixels)
            return to_tile(picture, tile_size, mpp, own_mpp, assumed)
        except InputError as error:
            return copy.copy(error)

    problems: dict[Path, InputError] = {}
    for start in range(0, len(data), _READ_BATCH):
        batch = parallel_map(read, range(len(data))[start : start + _READ_BATCH])
        progress(len(batch))
        problems |= {data.paths[index]: item for index, item in enumerate(batch, start) if isinstance(item, InputError)}
        if not problems:
            yield np.array(batch)
    if problems:
        raise unusable(problems, len(data), listed)


def store_tiles(data: LabelledTiles, folder: Path, tile_size: int, mpp: float | None, **options: Any) -> DiskArray:
    """`options` are those of `read_tiles`."""
    return DiskArray.write(folder, read_tiles(data, tile_size, mpp, **options))


def image_id(pixels: Pixels) -> int:
    """A hash of an image as it was decoded. By it, `compare` pairs the reports of models of any tile size."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


def unusable(problems: Mapping[Path, InputError], total: int, listed: int = LISTED) -> InputError:
    """One error for all tiles that can't be used. It gives each cause once, with the first `listed` of its tiles."""
    lines = [f"{len(problems):,} of {total:,} tiles can't be used."]
    for code in dict.fromkeys(error.code for error in problems.values()):
        paths = [path for path, error in problems.items() if error.code == code]
        cause = problems[paths[0]].message
        if len(paths) == 1:
            lines.append(f"  {paths[0]}: {cause}")
            continue
        if code == "greyscale":
            cause = "They are greyscale. Unless they are masks, export them as RGB."
        lines += [f"  {len(paths):,} like this: {cause}", *shortened([*map(str, paths)], listed, "    ")]
    lines.append("Repair or remove them,")
    return InputError("unreadable_tiles", "\n".join(lines), "exclude", "or leave them out with {}.")


def shortened(lines: Sequence[str], listed: int, indent: str) -> list[str]:
    """The first lines, and a count of the rest."""
    rest = [f"and {len(lines) - listed:,} more: `histovote data check --all` lists them"] if len(lines) > listed else []
    return [indent + line for line in (*lines[:listed], *rest)]


def measure_tiles(
    data: LabelledTiles, progress: Advance = ignore, tile_size: int | None = None
) -> tuple[LabelledTiles, int, float | None, float | None]:
    """The tile size and scale that show the typical image whole, and the images' own scale where that differs.

    They follow the data, in which each image has a scale if most do.
    """

    def side_and_scale(index: int) -> tuple[float, float]:
        progress(1)
        mpp = data.mpp[index] if data.mpp else None
        try:
            header = read_header(data.paths[index])
            return min(header.size), mpp or header.mpp or np.nan
        except InputError:  # Decoding will list it, with the files whose pixels are damaged.
            return MAX_TILE_SIZE, mpp or np.nan

    sides, scales = np.array(parallel_map(side_and_scale, range(len(data)))).T
    known, mpp = ~np.isnan(scales), None
    if known.mean() > 0.5:
        mpp = float(np.quantile(scales[known], 0.5, method="lower"))
        scales = np.where(known, scales, mpp)
        sides = sides * scales / mpp
        data = replace(data, mpp=tuple(scales.tolist()))
    side = round(float(np.quantile(sides, 0.5, method="lower")))
    tile_size = tile_size or min(side, MAX_TILE_SIZE)
    return data, tile_size, mpp and round(mpp * side / tile_size, 6), mpp if side != tile_size else None


def stored_image_stats(tiles: AnyArray) -> ImageStats:
    return join([image_stats(batch) for batch in in_batches(tiles)])


def fingerprint(data: LabelledTiles, tiles: AnyArray) -> str:
    """A hash of the pixels and their classes, whatever the files' names, formats and order."""
    pixels = (tile for batch in in_batches(tiles) for tile in batch)
    hashes = sorted(
        hashlib.sha256(tile.tobytes() + data.classes[label].encode()).digest()
        for tile, label in zip(pixels, data.labels, strict=True)
    )
    return "sha256:" + hashlib.sha256(b"".join(hashes)).hexdigest()
