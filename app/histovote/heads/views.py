"""Views of a tile: turned, mirrored and recoloured copies, which keep its class."""

import zlib
from collections.abc import Iterator
from itertools import product

import numpy as np

from histovote.arrays import Pixels
from histovote.data.tile_store import AnyArray
from histovote.runtime.threads import parallel_map

MAX_VIEWS = 8

_QUARTER_TURNS = (0, 2, 1, 3, 2, 0, 3, 1)
_DENSITIES = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def make_view(tile: Pixels, view: int, recolour: bool = True) -> Pixels:
    """View 0 is the tile. Odd views are mirrored, and later even ones recoloured. The pixels are the random seed."""
    turned = np.rot90(tile.transpose(1, 0, 2) if view % 2 else tile, _QUARTER_TURNS[view])
    if view % 2 or not view or not recolour:
        return np.ascontiguousarray(turned)
    rng = np.random.default_rng([zlib.crc32(tile.tobytes()), view])
    # Mixing the channels' optical densities changes each stain's hue, and scaling them its strength.
    mixing = (np.eye(3) + rng.normal(0, 0.05, (3, 3))) * np.exp(rng.normal(0, 0.1, 3) + rng.normal(0, 0.2))
    pixels = 256 * np.exp(-_DENSITIES[turned] @ mixing.astype(np.float32)) - 0.5
    return np.ascontiguousarray(pixels.clip(0, 255), np.uint8)


def count_views(tiles: int, most_images: int) -> int:
    """Up to four views of each tile, while that makes no more than this many images."""
    return min(max(most_images // tiles, 1), 4)


def in_views(tiles: AnyArray, views: int, batch_size: int = 64, *, recolour: bool = True) -> Iterator[Pixels]:
    """Batches that hold each tile's first `views` views, one after another."""
    step = max(1, batch_size // views)
    for start in range(0, len(tiles), step):
        batch = tiles[start : start + step]
        if views > 1:
            batch = np.stack(
                parallel_map(lambda pair: make_view(pair[0], pair[1], recolour), product(batch, range(views)))
            )
        yield batch
