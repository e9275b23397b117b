"""Fitting what a model rejects, from image statistics and the members' features, and its check of the scale."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels, evenly
from histovote.calibration.ood.novelty import MOST_ROWS, fit_novelty, several_groups
from histovote.calibration.ood.probe_tiles import plan_probe_tiles
from histovote.calibration.ood.probes import fit_outlier_probes, fit_scale_probes
from histovote.data.tile_store import AnyArray
from histovote.model.fusion import fuse
from histovote.model.ood.image_stats import BLANK_MARKS, ImageStats
from histovote.model.ood.novelty import Features
from histovote.model.trust import Probes, Rejection
from histovote.runtime.tables import join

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

    `run` gives each member's `features` for batches of tiles, at most `COPIES * passes` in all. It does any stain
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
