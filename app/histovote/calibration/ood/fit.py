"""Fitting what a model rejects: limits on a tile's stats, and probes on the members' features."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.calibration.members import member_features, member_probabilities
from histovote.calibration.ood.synthetic_outliers import OUTLIERS, as_another_lab
from histovote.data.tile_store import Rows
from histovote.model.model import Model
from histovote.model.ood.image_stats import BLANK_MARKS, ImageStats
from histovote.model.ood.rejection import probe_scores
from histovote.model.trust import Probes, Rejection

PROBES_FILE = "trust.npz"

# Each limit lies beyond the H&E of every lab that was tried, and is the same for all models.
FLOORS = {"colour": 1.0, "stain": 0.15, "detail": 0.02}
CEILINGS = {"brown": 0.04, "grain": 0.85}

MIN_TILES = 24
MAX_TILES = 500
MIN_LIMIT = 0.6
"""Tissue scores 0 and strangers 1. Other labs' tissue needs this much room, however alike the calibration tiles."""

_MIN_MADE = 160
_TISSUE = -1
_FOLDS = 4
_RIDGE = 1e-4
"""For each feature, since wider members need more."""


def fit_rejection(
    model: Model, tiles: Rows, labels: Indices, stats: ImageStats, folder: Path, seed: int, passes: int
) -> Rejection:
    """Rejection that passes these tiles and their like. The probes' weights are written into `folder`."""
    tissue = {name: getattr(stats, name)[~stats.blank] for name in FLOORS | CEILINGS}
    limits = {f"min_{name}": _unless_broken(limit, tissue[name] < limit) for name, limit in FLOORS.items()}
    limits |= {f"max_{name}": _unless_broken(limit, tissue[name] > limit) for name, limit in CEILINGS.items()}
    probes = _fit_probes(model, tiles, labels, stats.blank, folder, np.random.default_rng(seed), passes)
    return Rejection(min_marks=_min_marks(model, stats.marks, stats.blank, labels), probes=probes, **limits)


def _unless_broken(limit: float, broken: Flags) -> float | None:
    """A few odd tiles are just that. More mean that the data is of a kind that the limit was not made for."""
    return limit if broken.sum() <= min(max(1, 0.02 * len(broken)), 0.2 * len(broken)) else None


def _min_marks(model: Model, marks: Floats, blank: Flags, labels: Indices) -> float | None:
    """None if the model has a class for glass. Otherwise, less than its palest tissue has."""
    if any(blank[labels == label].mean() > 0.5 for label in np.unique(labels)):
        return None
    side = model.card.tile_size
    glass = np.full((1, side, side, 3), 240, np.uint8)
    if member_probabilities(model, glass).sum(1).argmax() not in labels:
        # These tiles say nothing of the class that glass falls in, so an earlier finding stands.
        earlier = model.card.trust and model.card.trust.rejection
        return earlier.min_marks if earlier else None
    return float(np.clip(np.quantile(marks, 0.002), 0.002, BLANK_MARKS))


def _fit_probes(
    model: Model, tiles: Rows, labels: Indices, blank: Flags, folder: Path, rng: np.random.Generator, passes: int
) -> Probes | None:
    marked = np.flatnonzero(~blank)
    if len(marked) < MIN_TILES or not member_features(model, iter(tiles[:1])):
        return None
    # Rare classes get as much say as common ones.
    weights = 1 / np.bincount(labels)[labels[marked]]
    chosen = rng.choice(marked, min(len(marked), MAX_TILES, passes // 3), replace=False, p=weights / weights.sum())
    # Every chosen tile as it is, then as other labs might show it, then strangers made from it.
    count = len(chosen)
    made = np.arange(max(count, min(_MIN_MADE, passes // 3)))
    sources = np.concatenate([np.arange(count), made % count, made % count])
    kinds = np.concatenate([np.full(count + len(made), _TISSUE), made % len(OUTLIERS)])

    def examples() -> Iterator[Pixels]:
        for row, (source, kind) in enumerate(zip(sources, kinds, strict=True)):
            tile = tiles[chosen[source : source + 1]][0]
            yield tile if row < count else (as_another_lab if kind == _TISSUE else OUTLIERS[kind])(tile, rng)

    features = member_features(model, examples())
    # The limits come from scores of tiles that the scoring probes were not fitted on.
    together, first = np.zeros((2, len(kinds)), np.float32)
    for fold in range(_FOLDS):
        held = sources // len(OUTLIERS) % _FOLDS == fold
        fitted = {member: _ridge(values[~held], kinds[~held]) for member, values in features.items()}
        together[held] = probe_scores(fitted, {member: values[held] for member, values in features.items()})
        if 0 in features:
            first[held] = probe_scores(fitted, {0: features[0][held]})
    typical, highest = np.quantile(together[kinds == _TISSUE], [0.5, 0.998]).tolist()
    # The fewer the tiles, the further the next may lie beyond them.
    limit = max(MIN_LIMIT, highest + (highest - typical) * 15 / count)
    arrays = {str(member): _ridge(values, kinds) for member, values in features.items()}
    np.savez(folder / PROBES_FILE, allow_pickle=False, **arrays)
    # One member is a poorer judge than all, so it passes on every tile that it finds at all unusual.
    first_limit = min(limit, float(np.quantile(first[kinds == _TISSUE], 0.97))) if 0 in features else None
    return Probes(file=PROBES_FILE, limit=limit, first_limit=first_limit)


def _ridge(features: Floats, kinds: Indices) -> Floats:
    """`[F+1,K]`: for each kind of stranger, a line that scores tissue 0 and that kind 1, on average."""
    tissue = features[kinds == _TISSUE].astype(np.float64)
    centre = tissue.mean(0)
    spread = np.sqrt(features.var(0) + 0.1 * features.var(0).mean() + 1e-12)
    means = np.stack([features[kinds == kind].mean(0) for kind in range(len(OUTLIERS))])
    within = (features - np.vstack([means, centre])[kinds]) / spread / np.sqrt(len(features))
    gaps = ((means - centre) / spread).T
    ridge = _RIDGE * max(features.shape[1], 256)
    if within.shape[1] <= len(within):
        weights = np.linalg.solve(within.T @ within + ridge * np.eye(within.shape[1]), gaps)
    else:
        # The same directions, from a system no larger than the number of tiles.
        weights = gaps - within.T @ np.linalg.solve(within @ within.T + ridge * np.eye(len(within)), within @ gaps)
    weights /= ((weights * gaps).sum(0) + 1e-12) * spread[:, None]
    return np.vstack([weights, -centre @ weights]).astype(np.float32)
