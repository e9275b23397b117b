"""The model and the images that every server is given."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.measure import FORMATS, encode, labelled_tiles
from benchmarks.serving.free_model import CALIBRATED, FREE
from histovote.arrays import Indices, Pixels
from histovote.model.card import Card
from histovote.registry import Registry, Version
from tests.synthetic import make_tiles

TILES = 200
REGION_SIDE = 5000


@dataclass(frozen=True)
class Images:
    tiles: Pixels
    labels: Indices | None
    description: str

    @cached_property
    def files(self) -> dict[str, list[bytes]]:
        return {kind: [encode(tile, kind) for tile in self.tiles] for kind in FORMATS}

    @cached_property
    def region(self) -> bytes:
        """A mosaic of the tiles, as a JPEG."""
        side = self.tiles.shape[1]
        count = math.ceil(REGION_SIDE / side)
        mosaic = np.resize(self.tiles, (count, count, side, side, 3)).swapaxes(1, 2).reshape(count * side, -1, 3)
        return encode(mosaic[:REGION_SIDE, :REGION_SIDE], "JPEG")


@dataclass
class Workload:
    registry: Path
    ref: str
    images: Images

    def __post_init__(self) -> None:
        self.version = Registry(self.registry).resolve(self.ref)
        self.card: Card = self.version.card()
        self.is_free = self.ref in (FREE, CALIBRATED)
        self.model_options = ["--registry", str(self.registry), "--model", self.ref, "--device", "cpu"]

    def precisions(self) -> list[str]:
        """Which of each member's graphs the service runs on a CPU."""
        return ["int8" if "int8" in member.graphs else "float32" for member in self.card.members]


def load_images(version: Version, folder: Path | None) -> Images:
    card = version.card()
    if folder is None:
        tiles = make_tiles(50, size=card.tile_size)[0][:TILES]
        return Images(tiles, None, f"{len(tiles)} synthetic tiles")
    tiles, labels, _ = labelled_tiles(folder, card, TILES)
    return Images(tiles, labels, f"{len(tiles)} tiles of {folder.name}")
