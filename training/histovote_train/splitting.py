"""The splits that a recipe asks for."""

from dataclasses import replace
from typing import Any

import numpy as np

from histovote.calibration.fit import tiles_needed
from histovote.data.splits.partition import Split, fold_tiles, split_tiles
from histovote_train.config.settings import Recipe
from histovote_train.dataset import Dataset


def make_splits(dataset: Dataset, recipe: Recipe, folds: int | None = None) -> list[Split]:
    """One split, or one for each fold."""
    data, tiles, wanted = dataset.data, dataset.tiles, recipe.split
    shared: dict[str, Any] = {"seed": recipe.seed, "leak_guard": wanted.leak_guard}
    test_only = wanted.by_group == "test"
    first: dict[str, Any] = shared | {
        "by_group": bool(wanted.by_group),
        "validation": 0 if test_only else wanted.validation,
    }
    if folds:
        splits = fold_tiles(data, tiles, folds=folds, **first)
    else:
        splits = [split_tiles(data, tiles, test=wanted.test, **first)]

    def with_validation(split: Split) -> Split:
        rest = np.union1d(split.train, split.validation)
        others = replace(data.subset(rest), parts=None)
        inner = split_tiles(others, tiles.view(rest), validation=wanted.validation, test=0, by_group=False, **shared)
        note = "Groups are held out for the test part only: validation tiles share groups with training tiles."
        return Split(rest[inner.train], rest[inner.validation], split.test, (*split.notes, note))

    return [with_validation(split) for split in splits] if test_only else splits


def coverage_warning(validation_tiles: int, recipe: Recipe) -> str | None:
    """What to change, while it is still cheap to, if the model could never be `confident`."""
    needed = tiles_needed(recipe.coverage)
    if validation_tiles >= needed:
        return None
    cures = [f"--set coverage={each}" for each in (0.95, 0.9, 0.8) if tiles_needed(each) <= validation_tiles][:1]
    cures.append(f"--set split.validation=SHARE, above {recipe.split.validation:g}")
    return (
        f"Warning: no answer of this model will be `confident`. {recipe.coverage * 100:g}% coverage needs {needed:,} "
        f"validation tiles, not {validation_tiles:,}. To mend that, stop now and add {', or '.join(cures)}."
    )
