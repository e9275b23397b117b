"""The model and the images that every contender is given."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.measure import FORMATS, encode, labelled_tiles
from histovote.arrays import Indices, Pixels
from histovote.data.duplicates.hashes import were_seen
from histovote.data.duplicates.search import exact_keys
from histovote.model.card import Card
from histovote.registry import Registry, Version
from tests.synthetic import make_tiles

MOST_TILES = 800
REGION_SIDE = 5000


@dataclass(frozen=True)
class Workload:
    registry: Path
    version: Version
    card: Card
    tiles: Pixels
    labels: Indices | None
    description: str

    @cached_property
    def files(self) -> dict[str, list[bytes]]:
        return {kind: [encode(tile, kind) for tile in self.tiles] for kind in FORMATS}

    @cached_property
    def region(self) -> bytes:
        """A mosaic of the tiles, as a JPEG."""
        side = self.card.tile_size
        count = math.ceil(REGION_SIDE / side)
        mosaic = np.resize(self.tiles, (count, count, side, side, 3)).swapaxes(1, 2).reshape(count * side, -1, 3)
        return encode(mosaic[:REGION_SIDE, :REGION_SIDE], "JPEG")

    @property
    def model_options(self) -> list[str]:
        return ["--registry", str(self.registry), "--model", str(self.version), "--device", "cpu"]


def prepare(root: Path | None, ref: str, folder: Path | None) -> Workload:
    registry = Registry(root)
    version = registry.resolve(ref)
    card = version.card()
    if folder is None:
        tiles, labels, kind = make_tiles(50, size=card.tile_size)[0], None, "synthetic tiles"
    else:
        tiles, labels, _ = labelled_tiles(folder, card, 5000)
        kind = f"tiles of {folder.name}"
        # A model is surer of tiles that it was trained on, which would flatter the cascade.
        unseen = ~were_seen(version.folder, exact_keys(tiles))
        if unseen.sum() >= 100 and not unseen.all():
            tiles, labels, kind = tiles[unseen], labels[unseen], f"{kind} that it has not seen"
        tiles, labels = tiles[:MOST_TILES], labels[:MOST_TILES]
    return Workload(registry.root.resolve(), version, card, tiles, labels, f"{len(tiles)} {kind}")
