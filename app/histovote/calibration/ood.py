"""Fitting the out-of-distribution tests: limits on image statistics, linear probes on features, and novelty."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels, evenly
from histovote.calibration.probe_tiles import ProbeTiles, plan_probe_tiles
from histovote.data.grouping import group_numbers
from histovote.data.tile_store import AnyArray
from histovote.model.fusion import fuse
from histovote.model.image_stats import BLANK_MARKS, ImageStats
from histovote.model.ood import Features, Reference, Subspace
from histovote.model.trust import Novelty, Probes, Rejection
from histovote.runtime.tables import join
from histovote.runtime.threads import parallel_map

MIN_TILES = 10
"""The fewest tiles with tissue that probes are fitted on."""

PASSES = 4000


def fit_ood(
    run: Callable[[Pixels], list[dict[str, Floats]]],
    tiles: AnyArray,
    labels: Indices,
    stats: ImageStats,
    known: Features,
    folder: Path,
    *,
    has_mpp: bool,
    groups: Indices | None = None,
    seed: int = 0,
    passes: int = PASSES,
) -> tuple[Rejection, Probes | None]:
    """Rejection that passes these tiles and their like, and the scale check. The probes are written into `folder`.

    `run` gives each member's `features` for batches of tiles, at most `passes` in all. It does any stain
    normalisation itself. If it gives `probabilities` too, the members must not have learnt from these tiles.
    `known` holds the features of the tiles at `reference_rows`, and `groups` numbers all tiles by slide or patient.
    """
    rejection, tissue = _fit_limits(stats, labels), np.flatnonzero(~stats.blank)
    if len(tissue) < MIN_TILES or not known:
        return rejection, None
    plan = plan_probe_tiles(tiles, labels, tissue, passes, seed)
    batches = [run(batch) for batch in plan.batches()]
    found, mistaken = joined(batches), None
    if probabilities := joined(batches, "probabilities"):
        logits = fuse(np.stack([*probabilities.values()], axis=1), "product").logits
        # A class that these tiles lack may be the one that is mistaken at another scale.
        mistaken = logits.argmax(1) != plan.labels if len(np.unique(labels)) == logits.shape[1] else None

    # With restained copies among the known rows, another batch of stain is not taken for other tissue.
    rows, copies = reference_rows(stats), plan.restained()
    both = join([known, joined(map(run, copies.batches()))])
    novelty = fit_novelty(both, several_groups(groups, np.append(rows, copies.sources)), folder)
    rejection = rejection.model_copy(update={"probes": fit_outlier_probes(found, plan, folder), "novelty": novelty})
    return rejection, fit_scale_probes(found, plan, mistaken, folder) if has_mpp else None


def reference_rows(stats: ImageStats) -> Indices:
    """The tiles that novelty is measured against: an even sample of those with tissue."""
    tissue = np.flatnonzero(~stats.blank)
    return tissue[evenly(len(tissue), MOST_ROWS)]


def joined(batches: Iterable[list[dict[str, Floats]]], name: str = "features") -> Features:
    """One output of all batches, for each member that has it."""
    return join([{member: output[name] for member, output in enumerate(batch) if name in output} for batch in batches])


def _fit_limits(stats: ImageStats, labels: Indices) -> Rejection:
    """Each limit lies outside the range of several labs' H&E, and is the same for all models."""
    tissue = ~stats.blank

    def kept(limit: float, values: Floats, fails: np.ufunc) -> float | None:
        return None if _often(fails(values[tissue], limit)) else limit

    has_glass_class = any(stats.blank[labels == label].mean() > 0.5 for label in np.unique(labels))
    return Rejection(
        # Fewer marks than the palest of these tiles has.
        min_marks=None if has_glass_class else float(np.clip(np.quantile(stats.marks, 0.002), 0.002, BLANK_MARKS)),
        min_colour=kept(1.0, stats.colour, np.less),
        min_stain=kept(0.15, np.where(stats.faded, np.inf, stats.stain), np.less),
        max_brown=kept(0.04, stats.brown, np.greater),
        knows_dab=_often(stats.dab[tissue]),
        min_detail=kept(0.02, stats.detail, np.less),
        max_grain=kept(0.85, stats.grain, np.greater),
    )


def _often(failed: Flags) -> bool:
    """Whether more than a few tiles fail a test: then the data is of a kind that it was not made for."""
    return bool(failed.sum() > min(max(1, 0.02 * len(failed)), 0.2 * len(failed)))


OUTLIER_FILE, SCALE_FILE = "trust.npz", "scale.npz"

OUTLIER_LIMIT = 0.6
"""Tissue scores 0 and outliers 1. Other labs' tissue needs this much room, however alike the calibration tiles."""

SCALE_FALSE_ALARMS = (0.08, 0.02, 0.02)
"""The share of altered copies at the model's own scale that each scale probe may flag. Real tiles are easier.

They are far easier for the first probe, since many copies are softened to look enlarged.
"""

MIN_SCALE_RECALL = 0.25
"""A scale probe that finds less than this share of the copies at its scale is not worth its false alarms."""

MAX_SCALE_LOSS = 0.02
"""The accuracy that a model may lose at another scale, and still answer there as it does at its own."""

_FOLDS = 4


def fit_outlier_probes(features: Features, plan: ProbeTiles, folder: Path) -> Probes:
    """Probes that pass tissue of any shade. Their weights are written into `folder`."""
    from sklearn.linear_model import RidgeClassifier

    weights, scores = _cross_fit(lambda width: RidgeClassifier(0.1 * width), features, plan.outliers, plan.sources)
    tissue = (plan.outliers == 0) & (plan.scales == 0)
    typical, highest = np.quantile(np.mean([*scores.values()], axis=0)[tissue], [0.5, 0.998], axis=0)
    # The fewer the real tiles, the further the next may lie beyond them.
    limits = highest + (highest - typical) * 15 / len(np.unique(plan.sources))
    excess = np.maximum(limits - OUTLIER_LIMIT, 0)
    _write(folder / OUTLIER_FILE, weights, excess)
    # One member misses more outliers than all do, so the cascade runs the others on every slightly unusual tile.
    first = min(OUTLIER_LIMIT, np.quantile((scores[0][tissue] - excess).max(1), 0.97)) if 0 in scores else None
    return Probes(file=OUTLIER_FILE, limit=OUTLIER_LIMIT, first_limit=first)


def fit_scale_probes(features: Features, plan: ProbeTiles, mistaken: Flags | None, folder: Path) -> Probes | None:
    """Probes for tissue at another scale, or None if none is of use. Weights are written into `folder`.

    `mistaken` says which of the plan's tiles the model gets wrong. A scale that it reads as well as its own gets none.
    """
    from sklearn.linear_model import LogisticRegression

    tissue = plan.shows_scale
    scales, features = plan.scales[tissue], {member: values[tissue] for member, values in features.items()}
    weights, scores = _cross_fit(lambda _: LogisticRegression(C=0.1), features, scales, plan.sources[tissue])
    usual, together = plan.other_lab[tissue], np.mean([*scores.values()], axis=0)
    limits = np.array([np.quantile(together[usual, n], 1 - share) for n, share in enumerate(SCALE_FALSE_ALARMS)])
    recalls = np.array([(together[scales == n + 1, n] > limit).mean() for n, limit in enumerate(limits)])
    kept = recalls >= MIN_SCALE_RECALL
    if mistaken is not None:
        kept &= [not _as_accurate(mistaken[plan.scales == n + 1], mistaken[plan.other_lab]) for n in range(len(kept))]
    if not kept.any():
        return None
    _write(folder / SCALE_FILE, {member: values[:, kept] for member, values in weights.items()}, limits[kept])
    # The first member alone raises as many false alarms as all do together.
    passing = (together <= limits)[usual][:, kept].all(1).mean()
    first = np.quantile((scores[0] - limits)[usual][:, kept].max(1), passing) if 0 in scores else None
    return Probes(file=SCALE_FILE, limit=0, first_limit=first)


def _as_accurate(mistaken: Flags, usually: Flags) -> bool:
    """Whether the rise in mistakes is surely under `MAX_SCALE_LOSS`, by the interval of Agresti and Caffo (2000)."""
    counts = np.array([len(mistaken), len(usually)]) + 2
    rates = (np.array([mistaken.sum(), usually.sum()]) + 1) / counts
    return bool(rates[0] - rates[1] + 1.64 * np.sqrt((rates * (1 - rates) / counts).sum()) <= MAX_SCALE_LOSS)


def _cross_fit(
    classifier: Callable[[int], Any], features: Features, kinds: Indices, sources: Indices
) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """Each member's weights, and its `[N,K]` scores from probes that saw nothing made from the same real tile."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import StratifiedGroupKFold

    folds = list(StratifiedGroupKFold(_FOLDS).split(kinds, kinds, sources))
    scores = {member: np.empty((len(kinds), kinds.max()), np.float32) for member in features}

    def fit_member(member: int) -> Floats:
        values = features[member]
        for fitted, held in folds:
            weights = _fit(classifier, values[fitted], kinds[fitted])
            scores[member][held] = values[held] @ weights[:-1] + weights[-1]
        return _fit(classifier, values, kinds)

    # A probe that stops short of the optimum is still sound, since its limit is measured.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return dict(zip(features, parallel_map(fit_member, features), strict=True)), scores


def _fit(classifier: Callable[[int], Any], features: Floats, kinds: Indices) -> Floats:
    """`[F+1,K]`: for each kind but 0, the weights and bias that score it 1 and kind 0 at 0, on average."""
    variance = features.var(0)
    deviation = np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
    centre = features[kinds == 0].mean(0)
    coefficients = classifier(features.shape[1]).fit((features - centre) / deviation, kinds).coef_
    weights = ((coefficients[1:] - coefficients[0]) / deviation).T
    gaps = np.stack([features[kinds == kind].mean(0) - centre for kind in range(1, len(coefficients))], axis=1)
    weights /= np.maximum((weights * gaps).sum(0), 1e-6)
    return np.vstack([weights, -centre @ weights]).astype(np.float32)


def _write(path: Path, weights: dict[int, Floats], offsets: Floats) -> None:
    """Each probe's offset is taken from its bias, so that one limit serves them all."""
    arrays = {str(n): np.vstack([each[:-1], each[-1] - offsets], dtype=np.float32) for n, each in weights.items()}
    np.savez(path, allow_pickle=False, **arrays)


MOST_ROWS = 600
"""More take longer, and tell no more."""

COMPONENTS = 32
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
