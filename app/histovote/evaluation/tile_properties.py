"""All that splitting and a report need to know of tiles' pixels, found in one pass over them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Floats, Indices, Pixels
from histovote.data.duplicates import Keys, link_copies
from histovote.evaluation.colour_baseline import colour_features
from histovote.progress import Advance, ignore
from histovote.runtime.threads import parallel_map

_STEP = 16


@dataclass(frozen=True, eq=False)
class TileProperties:
    ids: Keys
    """Each image's `image_id`."""
    keys: Keys
    """Each tile's hash, whichever way it is turned or flipped."""
    copies: Indices
    """A number that a tile shares with its copies."""
    colours: Floats
    """The colour baseline's features."""


def tile_properties(batches: Iterable[Pixels], ids: Keys | None = None, progress: Advance = ignore) -> TileProperties:
    """`ids` are those of the images that the tiles were made from. By default each tile is its own image."""
    own_ids: list[int] = []
    colours: list[Floats] = []

    def each() -> Iterator[Pixels]:
        for batch in batches:
            colours.extend(parallel_map(colour_features, np.split(batch, range(_STEP, len(batch), _STEP))))
            own_ids.extend(parallel_map(image_id, batch) if ids is None else ())
            yield batch
            progress(len(batch))

    keys, copies = link_copies(each())
    return TileProperties(np.array(own_ids, np.uint64) if ids is None else ids, keys, copies, np.concatenate(colours))


def image_id(pixels: Pixels) -> int:
    """A hash of an image as it was decoded. By it, `compare` pairs the reports of models of any tile size."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])
