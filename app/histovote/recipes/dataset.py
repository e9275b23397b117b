"""Labelled images as tiles on disk, at the size and scale that the model will have, and their splits."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Indices, Pixels, evenly
from histovote.data.check import conflict_lines
from histovote.data.grouping import group_numbers
from histovote.data.labelled import LabelledTiles
from histovote.data.splits import Split, fold_tiles, split_tiles
from histovote.data.tile_store import AnyArray, DiskArray, fingerprint, in_batches, measure_tiles, read_each
from histovote.errors import InputError, UsageError
from histovote.evaluation.scoring import TileProperties, image_id, tile_properties
from histovote.imaging.decode import read_image
from histovote.imaging.stain import StainTarget, fit_target
from histovote.imaging.windows import to_tile
from histovote.progress import Progress
from histovote.recipes.recipe import BaseRecipe

MEASURING, READING, SEARCHING = "Measuring the images", "Reading the tiles", "Looking for copies"

_STAIN_SAMPLE = 256


@dataclass(frozen=True, eq=False)
class Dataset:
    data: LabelledTiles
    tiles: DiskArray
    summary: TileProperties
    mpp: float | None
    fingerprint: str
    image_mpp: float | None = None
    """The images' scale, where it is not the tiles'."""

    @property
    def tile_size(self) -> int:
        return self.tiles.shape[1]


def store_dataset(data: LabelledTiles, recipe: BaseRecipe, folder: Path, progress: Progress | None = None) -> Dataset:
    """Store the tiles at the size and scale that suit the images, and say what the data lacks."""
    progress = progress or Progress(quiet=True)
    if len(present := np.unique(data.labels)) < 2:
        only = data.classes[present[0]]
        raise InputError("one_class", f"Training needs two classes or more. The data has only {only!r}.")
    if unknown := [name for name in recipe.class_descriptions if name not in data.classes]:
        raise UsageError(
            "bad_recipe", f"The recipe describes {unknown[0]!r}, but the classes are {', '.join(data.classes)}."
        )
    if recipe.mpp:
        data = data.at_scale(recipe.mpp)
    data, tile_size, model_mpp, image_mpp = measure_tiles(data, progress.step(MEASURING, len(data)), recipe.tile_size)
    dataset = store_at_scale(data, tile_size, model_mpp, folder, progress)

    progress.say(f"{len(data):,} tiles of {', '.join(data.classes)}")
    if model_mpp:
        progress.say(f"The model's tiles are {tile_size} px, at {model_mpp:.3g} mpp")
    else:
        progress.say(
            f"The model's tiles are {tile_size} px, with no scale: it will resize any image to one tile, and "
            "slides will need --tile-mpp. If you know the scale, add --mpp (0.5 at 20x, 0.25 at 40x)."
        )
    if data.groups is None and data.parts is None:
        progress.say(
            "No slide or patient is given for the tiles. If several come from one slide, the measured accuracy will "
            "be too high: give --group-by."
        )
    return replace(dataset, image_mpp=image_mpp)


def store_at_scale(
    data: LabelledTiles,
    tile_size: int,
    mpp: float | None,
    folder: Path,
    progress: Progress,
    assumed: float | None = None,
) -> Dataset:
    """Decode every image once, so that all unreadable ones are listed before any training.

    `assumed` is the scale of images that state none and are not of the tile size.
    """
    ids: list[int] = []

    def read(path: Path, own_mpp: float | None) -> tuple[Pixels, int]:
        picture = read_image(path, mpp=own_mpp)
        return to_tile(picture, tile_size, mpp, own_mpp, assumed), image_id(picture.pixels)

    def stacked(batch: list[tuple[Pixels, int]]) -> Pixels:
        ids.extend(each for _, each in batch)
        return np.stack([tile for tile, _ in batch])

    batches = read_each(data, read, progress=progress.step(READING, len(data)))
    tiles = DiskArray.write(folder, map(stacked, batches))
    summary = tile_properties(in_batches(tiles), np.array(ids, np.uint64), progress.step(SEARCHING, len(data)))
    for line in conflict_lines(data, summary.copies):
        progress.say(line)
    return Dataset(data, tiles, summary, mpp, fingerprint(data, tiles))


def fit_stain(dataset: Dataset, recipe: BaseRecipe, rows: Indices) -> StainTarget | None:
    """The colours that tiles are normalised to, if the recipe asks for that."""
    return None if recipe.stain == "none" else fit_target(recipe.stain, sample(dataset.tiles.view(rows), _STAIN_SAMPLE))


def sample(tiles: AnyArray, most: int) -> Pixels:
    return tiles[evenly(len(tiles), most)]


def make_splits(dataset: Dataset, recipe: BaseRecipe, folds: int | None = None) -> list[Split]:
    """One split, or one for each fold."""
    data, tiles, copies, wanted = dataset.data, dataset.tiles, dataset.summary.copies, recipe.split
    shared: dict[str, Any] = {"seed": recipe.seed, "leak_guard": wanted.leak_guard}
    test_only = wanted.by_group == "test" and wanted.validation > 0
    first: dict[str, Any] = shared | {
        "by_group": bool(wanted.by_group),
        "validation": 0 if test_only else wanted.validation,
        "copies": copies,
    }
    if folds:
        splits = fold_tiles(data, tiles, folds=folds, **first)
    else:
        splits = [split_tiles(data, tiles, test=wanted.test, **first)]

    def with_validation(split: Split) -> Split:
        rest = np.union1d(split.train, split.validation)
        others = replace(data.subset(rest), parts=None)
        shares: dict[str, Any] = {"validation": wanted.validation, "test": 0, "copies": group_numbers(copies[rest])}
        inner = split_tiles(others, tiles.view(rest), by_group=False, **shares, **shared)
        note = "Only the test part has slides or patients of its own. Validation tiles share them with training tiles."
        return Split(rest[inner.train], rest[inner.validation], split.test, (*split.notes, note))

    return [with_validation(split) for split in splits] if test_only else splits
