"""Class decomposition: PCA and k-means split each class into subclasses."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import kmeans, vq

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import Rows, in_batches
from histovote_train.fitting.examples import Examples

_SAMPLE = 2000
"""The most tiles of one class that its clusters are fitted on."""


@dataclass(frozen=True, eq=False)
class Clusters:
    """One class's principal axes, and its subclasses' centres along them."""

    mean: Floats
    axes: Floats
    centres: Floats

    def nearest(self, features: Floats) -> Indices:
        places: Indices = vq((features - self.mean) @ self.axes.T, self.centres)[0]
        return places


def fit_clusters(features: Floats, count: int, variance: float, seed: int) -> Clusters:
    """Up to `count` clusters, on the fewest axes that explain that share of the variance."""
    mean = features.mean(axis=0)
    _, spreads, axes = np.linalg.svd(features - mean, full_matrices=False)
    explained = np.cumsum(np.square(spreads, dtype=np.float64))
    axes = axes[: np.searchsorted(explained, variance * explained[-1]) + 1]
    points = (features - mean) @ axes.T
    return Clusters(mean, axes, kmeans(points, min(count, len(points)), rng=np.random.default_rng(seed))[0])


def decompose(train: Examples, count: int, variance: float, seed: int) -> list[Clusters]:
    """Each class's clusters, from the features of training tiles."""
    members = (np.flatnonzero(train.labels == label) for label in range(train.labels.max() + 1))
    return [fit_clusters(train.inputs[rows[evenly(len(rows), _SAMPLE)]], count, variance, seed) for rows in members]


def subclasses(features: Rows, labels: Indices, clusters: list[Clusters], count: int) -> Indices:
    """Class `c` becomes the nearest of `c * count` to `c * count + count - 1`."""
    parts = [np.column_stack([each.nearest(batch) for each in clusters]) for batch in in_batches(features)]
    nearest: Indices = np.concatenate(parts)[np.arange(len(labels)), labels]
    return labels * count + nearest
