"""Rejection and the scale check for heads, fitted on the encoders' embeddings alone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, Pixels
from histovote.calibration.ood import fit_ood, reference_rows
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.tile_store import DiskArray, stored_image_stats
from histovote.heads.cached_embedder import CachedEmbedder
from histovote.heads.folds import row_batches
from histovote.heads.head import Scaler
from histovote.model.ood import Checks, Features
from histovote.model.scores import Scores
from histovote.model.trust import Probes, Rejection
from histovote.progress import Advance
from histovote.runtime.tables import join, take
from histovote.training.dataset import Dataset


@dataclass(frozen=True, eq=False)
class FittedRejection:
    rejection: Rejection
    scale: Probes | None
    scores: Scores
    """Which of all tiles it rejects. They have no members' probabilities yet."""


def fit_rejection(
    dataset: Dataset,
    rows: Indices,
    members: list[tuple[CachedEmbedder, Scaler, DiskArray]],
    folder: Path,
    *,
    seed: int,
    passes: int,
    advance: Advance,
) -> FittedRejection:
    """Fit on the tiles at `rows`. Each member has its head's scaler, and its embedding of every tile."""

    def run(batch: Pixels) -> list[dict[str, Floats]]:
        found = [{"features": scaler(embedder.embed(batch))} for embedder, scaler, _ in members]
        advance(len(batch))
        return found

    def features(places: Indices) -> Features:
        return {number: scaler(embeddings[places]) for number, (_, scaler, embeddings) in enumerate(members)}

    data, stats = dataset.data, stored_image_stats(dataset.tiles)
    copies = dataset.summary.copies
    groups = merge_groups(copies, group_numbers(data.groups)) if data.groups else copies
    rejection, scale = fit_ood(
        run,
        dataset.tiles.view(rows),
        data.labels[rows],
        take(stats, rows),
        features(rows[reference_rows(take(stats, rows))]),
        folder,
        has_mpp=dataset.mpp is not None,
        groups=groups[rows],
        seed=seed,
        passes=passes,
    )
    checks = Checks(folder, rejection, scale)

    def scores(places: Indices) -> Scores:
        own, found = take(stats, places), features(places) if checks.members else {}
        empty, none = np.empty((len(places), 0, 0), np.float32), np.zeros_like(own.blank)
        return Scores(empty, checks.rejections(own, found), own.blank, none, novelty=checks.novelty(found))

    return FittedRejection(rejection, scale, join([*map(scores, row_batches(np.arange(len(data))))]))
