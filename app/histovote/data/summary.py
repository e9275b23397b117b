"""What `histovote data check` says of labelled tiles."""

from collections import Counter

import numpy as np

from histovote.data.duplicates.search import link_copies
from histovote.data.groups import gather
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import read_each
from histovote.imaging.decode import read_image
from histovote.imaging.windows import to_tile

_TILE_SIZE = 150
_SHOWN = 5


def count_lines(data: LabelledTiles) -> list[str]:
    """A table of tiles and groups by class."""
    width = max(map(len, (*data.classes, "class")))
    lines = [f"{'class':<{width}}  {'tiles':>8}  {'groups':>8}"]
    rows = [(name, np.flatnonzero(data.labels == label)) for label, name in enumerate(data.classes)]
    for name, tiles in [*rows, ("all", np.arange(len(data)))]:
        groups = f"{len({data.groups[tile] for tile in tiles}):,}" if data.groups else "none"
        lines.append(f"{name:<{width}}  {len(tiles):>8,}  {groups:>8}")
    if data.parts:
        lines.append("Ready-made parts: " + ", ".join(f"{p} {n:,}" for p, n in sorted(Counter(data.parts).items())))
    if scales := {mpp for mpp in data.mpp or () if mpp}:
        lines.append("Scale: " + " to ".join(f"{mpp:g}" for mpp in sorted({min(scales), max(scales)})) + " mpp")
    return lines


def copy_lines(data: LabelledTiles) -> list[str]:
    """Reads every tile, and names the first few sets of copies. Raises InputError if any tile is unreadable."""
    batches = read_each(data, lambda path, _: to_tile(read_image(path), _TILE_SIZE, None))
    sets = [tiles for tiles in gather(link_copies(map(np.stack, batches))[1]) if len(tiles) > 1]
    if not sets:
        return ["Every tile is readable, and none is a copy of another."]
    names = data.names()
    return [
        f"Every tile is readable. {sum(map(len, sets)):,} are in {len(sets):,} sets of copies, such as:",
        *("  " + " = ".join(names[tile] for tile in tiles[:3]) for tiles in sets[:_SHOWN]),
    ]
