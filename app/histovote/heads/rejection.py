"""Rejection and the scale check for heads, fitted on the encoders' embeddings alone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, Pixels
from histovote.calibration.ood.fit import fit_ood
from histovote.data.tile_store import DiskArray, stored_image_stats
from histovote.heads.cached_embedder import CachedEmbedder
from histovote.heads.folds import row_batches
from histovote.heads.linear import Scaler
from histovote.model.ood.rejection import probe_scores, read_probes, reject
from histovote.model.scores import Scores
from histovote.model.trust import Probes, Rejection
from histovote.progress import Advance
from histovote.runtime.tables import take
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

    tiles, labels, has_mpp = dataset.tiles, dataset.data.labels, dataset.mpp is not None
    stats = stored_image_stats(tiles)
    rejection, scale = fit_ood(
        run, tiles.view(rows), labels[rows], take(stats, rows), folder, has_mpp=has_mpp, seed=seed, passes=passes
    )
    outlier_scores = None
    if rejection.probes:
        probes = read_probes(folder / rejection.probes.file)
        batches = (
            {number: scaler(embeddings[batch]) for number, (_, scaler, embeddings) in enumerate(members)}
            for batch in row_batches(np.arange(len(tiles)))
        )
        outlier_scores = np.concatenate([probe_scores(probes, batch) for batch in batches])
    empty = np.empty((len(tiles), 0, 0), np.float32)
    scores = Scores(empty, reject(stats, outlier_scores, rejection), stats.blank, np.zeros_like(stats.blank))
    return FittedRejection(rejection, scale, scores)
