"""How well and how fast the leak guard finds copies.

python -m benchmarks.leak_guard DATA          # DATA's groups must be the original images, as in LC25000
python -m benchmarks.leak_guard DATA --grow 100000
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from histovote.arrays import Indices, Pixels
from histovote.data.duplicates import link_copies
from histovote.data.labelled import LabelledTiles, read_labelled
from histovote.data.splits import Splitter
from histovote.data.tile_store import DiskArray, in_batches, store_tiles


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--tile-size", default=150)
@click.option("--grow", type=int, help="Time this many tiles, blended from DATA's; a tenth are copies.")
def main(path: Path, tile_size: int, grow: int | None) -> None:
    data = read_labelled(path)
    with tempfile.TemporaryDirectory() as folder:
        tiles = store_tiles(data, Path(folder), tile_size, None)
        truth = np.unique(data.groups, return_inverse=True)[1] if data.groups else None
        if grow:
            truth = np.arange(grow) - (np.arange(grow) % 10 == 9)
            tiles = DiskArray.write(Path(folder), _blends(tiles, truth))
        start, cpu = time.perf_counter(), time.process_time()
        found = link_copies(in_batches(tiles))[1]
        print(
            f"{len(tiles):,} tiles, {len(set(found)):,} sets, the largest of {np.bincount(found).max()}: "
            f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU), "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB at most"
        )
        if truth is not None:
            both = _pairs(found * (truth.max() + 1) + truth)
            print(f"Pairs of copies found: {both:,} of {_pairs(truth):,}. Other pairs joined: {_pairs(found) - both:,}")
            if not grow:
                for guard, copies in ((False, None), (True, found)):
                    print(f"Test tiles with a copy in training, guard={guard}: {_leak(data, copies, truth):.1%}")


def _pairs(sets: Indices) -> int:
    sizes = np.unique(sets, return_counts=True)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def _leak(data: LabelledTiles, copies: Indices | None, truth: Indices) -> float:
    ungrouped = replace(data, groups=None)
    splits = [Splitter(ungrouped, copies, seed).split(0.1, 0.2) for seed in range(5)]
    return float(np.mean([np.isin(truth[split.test], truth[split.train]).mean() for split in splits]))


def _blends(tiles: DiskArray, truth: Indices) -> Iterator[Pixels]:
    """Each is a blend of three random tiles, randomly shifted. A copy is turned, and has noise added."""
    size = tiles.shape[1]
    for number, original in enumerate(truth):
        random = np.random.default_rng(original)
        sources = tiles[random.integers(len(tiles), size=3)]
        blend = sum(np.roll(tile // 3, random.integers(size, size=2), (0, 1)) for tile in sources)
        if number != original:
            blend = np.clip(np.rot90(blend) + random.normal(0, 5, blend.shape), 0, 255).astype(np.uint8)
        yield blend[None]


if __name__ == "__main__":
    main()
