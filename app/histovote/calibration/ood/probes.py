"""Fitting linear probes on the members' features: one set for outliers, and one for tissue at another scale."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.calibration.ood.probe_tiles import ProbeTiles
from histovote.model.ood.novelty import Features
from histovote.model.trust import Probes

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
    typical, highest = np.quantile(_mean(scores)[tissue], [0.5, 0.998], axis=0)
    # The fewer the real tiles, the further the next may lie beyond them.
    limits = highest + (highest - typical) * 15 / len(np.unique(plan.sources))
    excess = np.maximum(limits - OUTLIER_LIMIT, 0)
    _write(folder / OUTLIER_FILE, weights, excess)
    probes = Probes(file=OUTLIER_FILE, limit=OUTLIER_LIMIT)
    if 0 not in scores:
        return probes
    # One member misses more outliers than all do, so the cascade runs the others on every slightly unusual tile.
    first_limit = min(OUTLIER_LIMIT, float(np.quantile((scores[0][tissue] - excess).max(1), 0.97)))
    return probes.model_copy(update={"first_limit": first_limit})


def fit_scale_probes(features: Features, plan: ProbeTiles, mistaken: Flags | None, folder: Path) -> Probes | None:
    """Probes for tissue at another scale, or None if none is of use. Weights are written into `folder`.

    `mistaken` says which of the plan's tiles the model gets wrong. A scale that it reads as well as its own gets none.
    """
    from sklearn.linear_model import LogisticRegression

    tissue = plan.shows_scale
    scales, features = plan.scales[tissue], {member: values[tissue] for member, values in features.items()}
    weights, scores = _cross_fit(lambda _: LogisticRegression(C=0.1), features, scales, plan.sources[tissue])
    usual, together = plan.other_lab[tissue], _mean(scores)
    limits = np.array([np.quantile(together[usual, n], 1 - share) for n, share in enumerate(SCALE_FALSE_ALARMS)])
    recalls = np.array([(together[scales == n + 1, n] > limit).mean() for n, limit in enumerate(limits)])
    kept = recalls >= MIN_SCALE_RECALL
    if mistaken is not None:
        kept &= [not _as_accurate(mistaken[plan.scales == n + 1], mistaken[plan.other_lab]) for n in range(len(kept))]
    if not kept.any():
        return None
    _write(folder / SCALE_FILE, {member: values[:, kept] for member, values in weights.items()}, limits[kept])
    probes = Probes(file=SCALE_FILE, limit=0)
    if 0 not in scores:
        return probes
    # The first member alone raises as many false alarms as all do together.
    passing = (together <= limits)[usual][:, kept].all(1).mean()
    first_limit = float(np.quantile((scores[0] - limits)[usual][:, kept].max(1), passing))
    return probes.model_copy(update={"first_limit": first_limit})


def _as_accurate(mistaken: Flags, usually: Flags) -> bool:
    """Whether the rise in mistakes is surely under `MAX_SCALE_LOSS`, by the interval of Agresti and Caffo (2000)."""
    counts = np.array([len(mistaken), len(usually)]) + 2
    rates = (np.array([mistaken.sum(), usually.sum()]) + 1) / counts
    return bool(rates[0] - rates[1] + 1.64 * np.sqrt((rates * (1 - rates) / counts).sum()) <= MAX_SCALE_LOSS)


def _cross_fit(
    classifier: Callable[[int], Any], features: Features, kinds: Indices, sources: Indices
) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """Each member's weights, and its `[N,K]` scores from probes that saw nothing made from the same real tile."""
    from sklearn.model_selection import StratifiedGroupKFold

    scores = {member: np.empty((len(kinds), kinds.max()), np.float32) for member in features}
    for fitted, held in StratifiedGroupKFold(_FOLDS).split(kinds, kinds, sources):
        for member, values in features.items():
            weights = _fit(classifier, values[fitted], kinds[fitted])
            scores[member][held] = values[held] @ weights[:-1] + weights[-1]
    return {member: _fit(classifier, values, kinds) for member, values in features.items()}, scores


def _fit(classifier: Callable[[int], Any], features: Floats, kinds: Indices) -> Floats:
    """`[F+1,K]`: for each kind but 0, the weights and bias that score it 1 and kind 0 at 0, on average."""
    from sklearn.exceptions import ConvergenceWarning

    variance = features.var(0)
    deviation = np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
    centre = features[kinds == 0].mean(0)
    # A probe that stops short of the optimum is still sound, since its limit is measured.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        coefficients = classifier(features.shape[1]).fit((features - centre) / deviation, kinds).coef_
    weights = ((coefficients[1:] - coefficients[0]) / deviation).T
    gaps = np.stack([features[kinds == kind].mean(0) - centre for kind in range(1, len(coefficients))], axis=1)
    weights /= np.maximum((weights * gaps).sum(0), 1e-6)
    return np.vstack([weights, -centre @ weights]).astype(np.float32)


def _mean(scores: dict[int, Floats]) -> Floats:
    mean: Floats = np.mean(list(scores.values()), axis=0)
    return mean


def _write(path: Path, weights: dict[int, Floats], offsets: Floats) -> None:
    """Each probe's offset is taken from its bias, so that one limit serves them all."""
    arrays = {
        str(member): np.vstack([values[:-1], values[-1] - offsets], dtype=np.float32)
        for member, values in weights.items()
    }
    np.savez(path, allow_pickle=False, **arrays)
