"""The splits that a recipe asks for."""

from dataclasses import replace
from typing import Any

import numpy as np

from histovote.data.grouping import group_numbers
from histovote.data.splits import Split, fold_tiles, split_tiles
from histovote.training.dataset import Dataset
from histovote.training.recipe import BaseRecipe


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
