"""Labelled images as tiles on disk, at the size and scale that the model will have, and the runs made from them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histovote.arrays import Indices, Pixels, evenly
from histovote.data.labelled import LabelledTiles
from histovote.data.splits.partition import Split
from histovote.data.tile_store import DiskArray, Rows, fingerprint, in_batches, read_each, store_tiles
from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.stain import StainTarget, fit_target, normalise
from histovote_train.config.settings import Recipe
from histovote_train.fitting.examples import Examples
from histovote_train.run import Run, short_hash

MAX_TILE_SIZE = 256
"""Larger images are reduced to this, unless the recipe gives a tile size."""

_STAIN_SAMPLE = 256


@dataclass(frozen=True, eq=False)
class Dataset:
    data: LabelledTiles
    tiles: DiskArray
    mpp: float | None
    fingerprint: str
    image_mpp: float | None
    """The images' scale, where it is not the tiles'."""

    @property
    def tile_size(self) -> int:
        return self.tiles.shape[1]


def store_dataset(data: LabelledTiles, recipe: Recipe, folder: Path) -> Dataset:
    """Reads every image, so that all unreadable ones are listed before any training."""
    if len(data.classes) < 2:
        raise InputError("one_class", f"Training needs two classes or more. The data has only {data.classes[0]!r}.")
    if recipe.mpp:
        data = data.at_scale(recipe.mpp)
    sides, scales = np.concatenate(list(read_each(data, _measure))).T
    known = ~np.isnan(scales)
    mpp = None
    if known.mean() > 0.5:
        mpp = float(np.quantile(scales[known], 0.5, method="lower"))
        scales = np.where(known, scales, mpp)
        sides = sides * scales / mpp
        data = replace(data, mpp=tuple(scales.tolist()))
    side = round(float(np.quantile(sides, 0.5, method="lower")))
    tile_size = recipe.tile_size or min(side, MAX_TILE_SIZE)
    # A tile shows the typical image whole, however many pixels it is given.
    model_mpp = mpp and round(mpp * side / tile_size, 6)
    tiles = store_tiles(data, folder / "tiles.npy", tile_size, model_mpp)
    return Dataset(data, tiles, model_mpp, fingerprint(data, tiles), mpp if side != tile_size else None)


def start_run(dataset: Dataset, recipe: Recipe, split: Split, folder: Path) -> tuple[Run, StainTarget | None]:
    """The run on one split, and the stain target that its tiles were normalised to."""
    data, tiles, stain = dataset.data, dataset.tiles, None
    parts = [split.train.tolist(), split.validation.tolist()]
    folder /= short_hash([dataset.fingerprint, data.classes, data.groups, parts, recipe.seed, recipe.stain])
    if recipe.stain != "none":
        stain = fit_target(recipe.stain, sample(tiles.view(split.train), _STAIN_SAMPLE))
        normalised = (normalise(batch, stain) for batch in in_batches(tiles))
        tiles = DiskArray.write(tiles.path.with_name("normalised.npy"), normalised)
    groups = None if data.groups is None else np.unique(data.groups, return_inverse=True)[1]

    def examples(chosen: Indices) -> Examples:
        return Examples(tiles.view(chosen), data.labels[chosen], None if groups is None else groups[chosen])

    return Run(
        recipe, data.classes, dataset.tile_size, examples(split.train), examples(split.validation), folder
    ), stain


def sample(tiles: Rows, most: int) -> Pixels:
    return tiles[evenly(len(tiles), most)]


def _measure(path: Path, mpp: float | None) -> tuple[float, float]:
    picture = read_image(path)
    return min(picture.pixels.shape[:2]), mpp or picture.mpp or np.nan
