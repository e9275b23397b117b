"""Running a model's members on tiles, with no calibration or rejection."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.data.tile_store import Rows, in_batches
from histovote.imaging.stain import normalise
from histovote.model.model import Model


def member_probabilities(model: Model, tiles: Rows) -> Floats:
    """`[N,M,C]`"""
    batches = _outputs(model, (tile for batch in in_batches(tiles) for tile in batch))
    return np.concatenate([np.stack([member["probabilities"] for member in batch], axis=1) for batch in batches])


def member_features(model: Model, tiles: Iterable[Pixels]) -> dict[int, Floats]:
    """`[N,F]` for each member that has features, by its place in the card."""
    batches = list(_outputs(model, iter(tiles)))
    return {
        member: np.concatenate([batch[member]["features"] for batch in batches])
        for member, output in enumerate(batches[0])
        if "features" in output
    }


def _outputs(model: Model, tiles: Iterator[Pixels]) -> Iterator[list[dict[str, Floats]]]:
    while batch := list(islice(tiles, 64)):
        yield model.engine.run(normalise(np.stack(batch), model.card.stain) if model.card.stain else np.stack(batch))
