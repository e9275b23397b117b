"""Labelled images as tiles on disk, at the size and scale that the model will have, and their splits."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histovote.arrays import Indices, Pixels, evenly
from histovote.data.check import conflict_lines
from histovote.data.labelled import LabelledTiles
from histovote.data.splits import Split, Splitter
from histovote.data.tile_store import AnyArray, DiskArray, fingerprint, in_batches, measure_tiles, store_tiles
from histovote.errors import InputError, UsageError, spelled
from histovote.evaluation.scoring import TileProperties, tile_properties
from histovote.imaging.stain import StainTarget, fit_target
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
            f"slides will need {spelled('tile_mpp')}. If you know the scale, add {spelled('mpp')} (0.5 at 20x, "
            "0.25 at 40x)."
        )
    if data.groups is None and data.parts is None:
        progress.say(
            "No slide or patient is given for the tiles. If several come from one slide, the measured accuracy will "
            f"be too high: give {spelled('group_by')}."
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
    ids, advance = np.empty(len(data), np.uint64), progress.step(READING, len(data))
    tiles = store_tiles(data, folder, tile_size, mpp, progress=advance, assumed=assumed, ids=ids)
    summary = tile_properties(in_batches(tiles), ids, progress.step(SEARCHING, len(data)))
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
    data, wanted = dataset.data, recipe.split
    copies = dataset.summary.copies if wanted.leak_guard else None
    test_only = wanted.by_group == "test" and wanted.validation > 0
    validation = 0 if test_only else wanted.validation
    splitter = Splitter(data, copies, recipe.seed, bool(wanted.by_group))
    splits = splitter.folds(folds, validation) if folds else [splitter.split(validation, wanted.test)]

    def with_validation(split: Split) -> Split:
        rest = np.union1d(split.train, split.validation)
        others = replace(data.subset(rest), parts=None, groups=None)
        inner = Splitter(others, None if copies is None else copies[rest], recipe.seed).split(wanted.validation, 0)
        note = "Only the test part has slides or patients of its own. Validation tiles share them with training tiles."
        return Split(rest[inner.train], rest[inner.validation], split.test, (*split.notes, note))

    return [with_validation(split) for split in splits] if test_only else splits
