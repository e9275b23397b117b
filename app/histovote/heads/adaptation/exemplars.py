"""Exemplars: the members' features of some training tiles of each class. A correction must leave them as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import AnyArray
from histovote.imaging.stain import normalise
from histovote.model.integrity import open_archive
from histovote.model.members import COLOUR_WIDTH, features_of, stain_colours
from histovote.model.model import Model
from histovote.runtime.tables import join, take

EXEMPLARS_FILE = "exemplars.npz"

_PER_CLASS = 48
_MOST = 384


@dataclass(frozen=True, eq=False)
class Exemplars:
    labels: Indices
    features: dict[int, Floats]
    """`[N,F]` for each member, by its place in the card."""
    colours: Floats
    """As `stain_colours` gives them. NaN for those of card format 2."""

    def joined(self, other: "Exemplars") -> "Exemplars":
        both = join([self, other])
        return take(both, choose_exemplars(both.labels))


def choose_exemplars(labels: Indices) -> Indices:
    """The places of some tiles of each class, spread over it."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    count = int(np.clip(_MOST // len(classes), 1, _PER_CLASS))
    return np.concatenate([rows[evenly(len(rows), count)] for rows in classes])


def exemplars_of(model: Model, tiles: AnyArray, labels: Indices) -> Exemplars:
    chosen = choose_exemplars(labels)
    seen = normalise(tiles[chosen], model.card.stain)
    return Exemplars(labels[chosen], dict(enumerate(map(features_of, model.engine.run(seen)))), stain_colours(seen))


def write_exemplars(folder: Path, exemplars: Exemplars) -> None:
    limit = np.finfo(np.float16).max
    arrays = {str(n): values.clip(-limit, limit).astype(np.float16) for n, values in exemplars.features.items()}
    path = folder / EXEMPLARS_FILE
    np.savez_compressed(path, allow_pickle=False, labels=exemplars.labels, colours=exemplars.colours, **arrays)


def read_exemplars(folder: Path, widths: Sequence[int]) -> Exemplars:
    """Imported models have none, nor have those of card format 1. Format 2 had none of members that lack features."""
    arrays: dict[str, NDArray[Any]] = {}
    if (path := folder / EXEMPLARS_FILE).exists():
        with open_archive(path) as archive:
            arrays = dict(archive) if all(str(n) in archive for n in range(len(widths))) else {}
    labels = arrays.get("labels", np.arange(0))
    features = {n: arrays.get(str(n), np.empty((0, width))).astype(np.float32) for n, width in enumerate(widths)}
    return Exemplars(labels, features, arrays.get("colours", np.full((len(labels), COLOUR_WIDTH), np.nan, np.float32)))
