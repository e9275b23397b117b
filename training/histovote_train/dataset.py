"""The fine-tuning run on one split of the stored tiles."""

from pathlib import Path

import numpy as np

from histovote.arrays import Indices
from histovote.calibration.conformal import supported_coverage, tiles_needed
from histovote.data.splits.partition import Split
from histovote.data.tile_store import DiskArray, in_batches
from histovote.imaging.stain import StainTarget, normalise
from histovote.training.dataset import Dataset, fit_stain
from histovote_train.config.settings import Recipe
from histovote_train.fitting.examples import Examples
from histovote_train.run import Run, short_hash


def start_run(dataset: Dataset, recipe: Recipe, split: Split, folder: Path) -> tuple[Run, StainTarget | None]:
    """The run on one split, and the stain target that its tiles were normalised to."""
    data, tiles = dataset.data, dataset.tiles
    parts = [split.train.tolist(), split.validation.tolist()]
    folder /= short_hash([dataset.fingerprint, data.classes, data.groups, parts, recipe.seed, recipe.stain])
    if stain := fit_stain(dataset, recipe, split.train):
        normalised = (normalise(batch, stain) for batch in in_batches(tiles))
        tiles = DiskArray.write(tiles.path.with_name("normalised.npy"), normalised)
    groups = None if data.groups is None else np.unique(data.groups, return_inverse=True)[1]

    def examples(chosen: Indices) -> Examples:
        return Examples(tiles.view(chosen), data.labels[chosen], None if groups is None else groups[chosen])

    return Run(
        recipe, data.classes, dataset.tile_size, examples(split.train), examples(split.validation), folder
    ), stain


def coverage_warning(validation_tiles: int, recipe: Recipe) -> str | None:
    """What to change, while it is still cheap to, if the model could never be `confident`."""
    coverage = recipe.coverage or supported_coverage(validation_tiles)
    if validation_tiles >= (needed := tiles_needed(coverage)):
        return None
    cures = [f"--set coverage={each}" for each in (0.95, 0.9, 0.8) if tiles_needed(each) <= validation_tiles][:1]
    cures.append(f"--set split.validation=SHARE, above {recipe.split.validation:g}")
    return (
        f"Warning: no answer of this model will be `confident`. {coverage * 100:g}% coverage needs {needed:,} "
        f"validation tiles, not {validation_tiles:,}. To mend that, stop now and add {', or '.join(cures)}."
    )
