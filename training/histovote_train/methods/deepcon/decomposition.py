"""Class decomposition: PCA and k-means split each class into subclasses."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline, make_pipeline

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import AnyArray, in_batches
from histovote_train.fitting.examples import Examples

_SAMPLE = 2000
"""The most tiles of one class that its clusters are fitted on."""


def fit_clusters(features: Floats, count: int, variance: float, seed: int) -> Pipeline:
    """Up to `count` clusters, on the fewest principal axes that explain that share of the variance."""
    distinct = len(np.unique(features, axis=0))
    reduce = PCA(variance, svd_solver="full") if distinct > 1 and variance < 1 else "passthrough"
    return make_pipeline(reduce, KMeans(min(count, distinct), n_init=20, random_state=seed)).fit(features)


def decompose(train: Examples, count: int, variance: float, seed: int) -> list[Pipeline]:
    """Each class's clusters, from the features of training tiles."""
    members = (np.flatnonzero(train.labels == label) for label in range(train.labels.max() + 1))
    return [fit_clusters(train.inputs[rows[evenly(len(rows), _SAMPLE)]], count, variance, seed) for rows in members]


def subclasses(features: AnyArray, labels: Indices, clusters: list[Pipeline], count: int) -> Indices:
    """Class `c` becomes the nearest of `c * count` to `c * count + count - 1`."""
    parts = [np.column_stack([each.predict(batch) for each in clusters]) for batch in in_batches(features)]
    nearest: Indices = np.concatenate(parts)[np.arange(len(labels)), labels]
    return labels * count + nearest
