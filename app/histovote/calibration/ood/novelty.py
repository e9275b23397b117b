"""Fitting the reference against which novelty is measured, on any rows of features: of tiles, or of whole slides."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, evenly
from histovote.data.grouping import group_numbers
from histovote.model.ood.novelty import Features, Reference, Subspace
from histovote.model.trust import Novelty

MOST_ROWS = 600
"""More take longer, and tell no more."""

COMPONENTS = 32
_FOLDS = 4
_MIN_ADDED = 30


def fit_reference(features: Features, groups: Indices) -> tuple[Reference, float]:
    """The reference for these rows, and the novelty that 1 in 100 rows of a new group passes. Give two groups or more.

    `groups` numbers the rows by slide or patient. Each is scored as the others see it, or a new one would seem unlike.
    """
    rows = evenly(len(groups), 2 * MOST_ROWS)
    folds = group_numbers(groups[rows]) % _FOLDS
    spaces, logs = {}, np.empty((len(features), len(rows)), np.float32)
    for held_out, (member, values) in zip(logs, features.items(), strict=True):
        known = np.asarray(values[rows], np.float32)
        for fold in np.unique(folds):
            held_out[folds == fold] = _subspace(known[folds != fold]).log_residuals(known[folds == fold])
        spaces[member] = _subspace(known)
    medians = np.median(logs, axis=1)
    # The fewer the rows, the further the next may lie beyond them.
    high, highest = np.quantile((logs - medians[:, None]).mean(0), [0.95, 0.99]) * (1 + 15 / len(rows)) + 1e-3
    members = {
        member: replace(space, marks=np.array([median, median + high], np.float32))
        for (member, space), median in zip(spaces.items(), medians, strict=True)
    }
    return Reference(members), round(float(highest / high), 4)


def fit_novelty(features: Features, groups: Indices, folder: Path) -> Novelty:
    """The same for a card. The reference is written into `folder`."""
    reference, limit = fit_reference(features, groups)
    reference.write(folder / "novelty.npz")
    return Novelty(files=["novelty.npz"], limit=limit)


def extend_novelty(novelty: Novelty, features: Features, groups: Indices | None, folder: Path) -> Novelty:
    """For a corrected model in `folder`: newly labelled tissue that was unlike becomes known, if there is enough."""
    known = [Reference.read(folder / file) for file in novelty.files]
    features = {member: features[member] for member in known[0].members}
    count = len(next(iter(features.values())))
    if count < _MIN_ADDED or np.median(np.min([each.novelty(features) for each in known], axis=0)) <= 1:
        return novelty
    file = f"novelty-{len(known) + 1}.npz"
    fit_reference(features, several_groups(groups, np.arange(count)))[0].write(folder / file)
    return novelty.model_copy(update={"files": [*novelty.files, file]})


def several_groups(groups: Indices | None, tiles: Indices) -> Indices:
    """The groups of these tiles. Where their slides are not known, or are mostly one, each tile is its own."""
    return tiles if groups is None or np.bincount(groups[tiles]).max() > 0.8 * len(tiles) else groups[tiles]


def _subspace(rows: Floats) -> Subspace:
    mean, deviation = rows.mean(0), rows.std(0)
    # A value that hardly varies in these rows may vary in others, and must not then outweigh the rest.
    deviation += np.float32(0.02 * np.median(deviation) + 1e-3 * deviation.mean() + 1e-6)
    scaled = (rows - mean) / deviation
    strongest = np.linalg.eigh(scaled @ scaled.T)[1][:, ::-1][:, : min(COMPONENTS, min(scaled.shape) // 2)]
    components = np.linalg.qr(scaled.T @ strongest)[0].T
    return Subspace(mean, deviation, np.ascontiguousarray(components), np.array([0, 1], np.float32))
