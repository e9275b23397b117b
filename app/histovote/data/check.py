"""What `histovote data check` and `train` say of labelled tiles: their counts and their copies."""

from collections import Counter

import numpy as np

from histovote.arrays import Indices
from histovote.data.duplicates import link_copies
from histovote.data.grouping import disputed, group_members
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import LISTED, measure_tiles, read_tiles, shortened
from histovote.progress import Progress

_CONFLICTS = 20


def count_lines(data: LabelledTiles) -> list[str]:
    """A table of tiles and groups by class."""
    width = max(map(len, (*data.classes, "class")))
    lines = [f"{'class':<{width}}  {'tiles':>8}  {'slides or patients':>18}"]
    rows = [(name, np.flatnonzero(data.labels == label)) for label, name in enumerate(data.classes)]
    for name, tiles in [*rows, ("all", np.arange(len(data)))]:
        groups = f"{len({data.groups[tile] for tile in tiles}):,}" if data.groups else "not given"
        lines.append(f"{name:<{width}}  {len(tiles):>8,}  {groups:>18}")
    if data.parts:
        lines.append("Ready-made parts: " + ", ".join(f"{p} {n:,}" for p, n in sorted(Counter(data.parts).items())))
    if scales := {mpp for mpp in data.mpp or () if mpp}:
        lines.append("Scale: " + " to ".join(f"{mpp:g}" for mpp in sorted({min(scales), max(scales)})) + " mpp")
    return lines


def copy_lines(data: LabelledTiles, progress: Progress, listed: int = LISTED) -> list[str]:
    """Reads every tile, and names some sets of copies. Raises InputError if any tile is unreadable."""
    # These are the tiles that training makes, so the two find the same copies.
    data, tile_size, mpp, _ = measure_tiles(data, progress.step("Measuring the images", len(data)))
    advance = progress.step("Reading the tiles, and looking for copies", len(data))
    copies = link_copies(read_tiles(data, tile_size, mpp, advance, listed=listed))[1]
    sets = [tiles for tiles in group_members(copies) if len(tiles) > 1]
    if not sets:
        return ["Every tile is readable, and none is a copy of another."]
    names = data.names()
    return [
        f"Every tile is readable. {sum(map(len, sets)):,} are in {len(sets):,} set{'s' * (len(sets) > 1)} of copies:",
        *shortened([" = ".join(names[tile] for tile in tiles[:listed]) for tiles in sets], listed, "  "),
        *conflict_lines(data, copies, max(listed, _CONFLICTS)),
    ]


def conflict_lines(data: LabelledTiles, copies: Indices, listed: int = _CONFLICTS) -> list[str]:
    """Names the copies whose labels disagree. These lines hold file names, so they are not for a card or a report."""
    names, conflicts = data.names(), []
    for tiles in disputed(copies, data.labels):
        by_class = {data.classes[data.labels[tile]]: names[tile] for tile in reversed(tiles)}
        conflicts.append(" = ".join(f"{name} ({label})" for label, name in sorted(by_class.items())))
    heading = f"Warning: copies of one image have labels that disagree, in {len(conflicts):,} of the sets of copies."
    return [f"{heading} Keep one of each:", *shortened(conflicts, listed, "  ")] if conflicts else []
