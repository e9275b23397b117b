"""A head's class maps. Given outlines, they are a ridge regression from the feature map's cells to the masks."""

import numpy as np
from PIL import Image

from histovote.arrays import Floats
from histovote.heads.cached_embedder import CachedEmbedder
from histovote.heads.head import Head, whitening
from histovote.progress import Progress
from histovote.slides.training_tiles.outlined import OutlinedTiles

_PENALTY, _LOGITS = 5, 24
"""The ridge's penalty, and the logits that a whole share of a cell counts for. See `benchmarks/maps.py`."""
_SAMPLE, _BATCH, _SLOW_TILES = 1536, 16, 300
_LEAST_TILES = 5
"""A class with less outlined area keeps the maps of the head's own weights."""


def map_weights(
    embedder: CachedEmbedder, head: Head, outlined: OutlinedTiles | None, progress: Progress
) -> Floats | None:
    """For `Head.write`. They change where in a tile a class is drawn, and no tile's answer."""
    own = head.weights[:, -1]
    if not embedder.has_map or not outlined:
        return own if embedder.has_map else None
    tiles = outlined.tiles[: None if embedder.encoder.bundled else _SLOW_TILES]
    masks = outlined.masks[: len(tiles), None] == np.arange(1, own.shape[1] + 1)[:, None, None]
    if (learnt := masks.mean((2, 3)).sum(0) >= _LEAST_TILES).sum() < 2:
        return own
    advance, length = progress.step(f"Learning outlines with {embedder.encoder.name}", len(tiles)), len(own) ** 0.5

    def cells(start: int) -> Floats:
        prepared = embedder.prepare(tiles[start : start + _BATCH])
        return head.scaler(embedder.compute(prepared, "feature_map")) / np.float32(length)

    first = [cells(0)]
    first += map(cells, range(_BATCH, min(len(tiles), _SAMPLE // first[0][0, ..., 0].size), _BATCH))
    sample = np.concatenate(first).reshape(-1, len(own))
    sample = sample[np.random.default_rng(0).permutation(len(sample))[:_SAMPLE]]
    basis = sample.T @ whitening(sample @ sample.T)
    gram, sums = _PENALTY * np.eye(basis.shape[1] + 1), np.zeros((basis.shape[1] + 1, own.shape[1]))
    for start in range(0, len(tiles), _BATCH):
        found = first.pop(0) if first else cells(start)
        rows = np.pad(found.reshape(-1, len(own)) @ basis, ((0, 0), (0, 1)), constant_values=1)
        shares = np.array(
            [
                [Image.fromarray(mask).resize(found.shape[2:0:-1], Image.Resampling.BOX) for mask in of_tile]
                for of_tile in masks[start : start + _BATCH].astype(np.float32)
            ]
        )
        shares = np.moveaxis(shares, 1, -1).reshape(len(rows), -1)
        # A cell counts by how much of it was outlined.
        gram += (rows * shares.sum(1, keepdims=True)).T @ rows
        sums += rows.T @ shares
        advance(len(found))
    return np.where(learnt, basis @ np.linalg.solve(gram, sums)[:-1] * _LOGITS / length, own).astype(np.float32)
