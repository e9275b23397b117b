"""Exemplars: the members' features of a few tiles of each class. Adaptation keeps their labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import AnyArray
from histovote.imaging.stain import normalise
from histovote.model.archives import open_archive
from histovote.model.model import Model

EXEMPLARS_FILE = "exemplars.npz"

_PER_CLASS = 12
_MOST = 240


@dataclass(frozen=True, eq=False)
class Exemplars:
    labels: Indices
    features: dict[int, Floats]
    """`[N,F]` for each member that has features, by its place in the card."""

    def not_replaced_by(self, labels: Indices) -> "Exemplars":
        """Each new tile with one of these labels takes the place of one exemplar of its class."""
        kept = np.ones(len(self.labels), np.bool_)
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
            kept[np.flatnonzero(self.labels == label)[:count]] = False
        return Exemplars(self.labels[kept], {member: values[kept] for member, values in self.features.items()})

    def joined(self, other: "Exemplars") -> "Exemplars":
        if not len(self.labels):
            return other
        features = {member: np.vstack([values, other.features[member]]) for member, values in self.features.items()}
        return Exemplars(np.concatenate([self.labels, other.labels]), features)


def choose_exemplars(labels: Indices) -> Indices:
    """The places of a few tiles of each class, spread over it."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    count = int(np.clip(_MOST // len(classes), 1, _PER_CLASS))
    return np.concatenate([rows[evenly(len(rows), count)] for rows in classes])


def exemplars_of(model: Model, tiles: AnyArray, labels: Indices) -> Exemplars:
    chosen = choose_exemplars(labels)
    outputs = model.engine.run(normalise(tiles[chosen], model.card.stain))
    return Exemplars(
        labels[chosen], {n: output["features"] for n, output in enumerate(outputs) if "features" in output}
    )


def write_exemplars(folder: Path, exemplars: Exemplars) -> None:
    limit = np.finfo(np.float16).max
    arrays = {str(n): values.clip(-limit, limit).astype(np.float16) for n, values in exemplars.features.items()}
    np.savez_compressed(folder / EXEMPLARS_FILE, allow_pickle=False, labels=exemplars.labels, **arrays)


def read_exemplars(folder: Path) -> Exemplars:
    """Imported models, and those of card format 1, have none."""
    if not (path := folder / EXEMPLARS_FILE).exists():
        return Exemplars(np.arange(0), {})
    with open_archive(path) as archive:
        features = {int(name): values.astype(np.float32) for name, values in archive.items() if name != "labels"}
        return Exemplars(archive["labels"], features)
