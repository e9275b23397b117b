"""A head: logistic regression on a vector for each tile, or on its likeness to some centres. Its fit and its graph."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import DiskArray, in_batches
from histovote.heads.folds import Folds
from histovote.model.fusion import softmax
from histovote.runtime.graph_builder import GraphBuilder

_SAMPLE = 1536
"""The rows that give the means, the deviations and the principal components."""
_COMPONENTS = 1024
_BATCH = 2048
_ITERATIONS = 60


@dataclass(frozen=True, eq=False)
class Scaler:
    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, embeddings: DiskArray) -> "Scaler":
        rows = embeddings[evenly(len(embeddings), _SAMPLE)]
        # A value that hardly varies in these tiles may vary in others, and must not then outweigh the rest.
        deviation = rows.std(0)
        return cls(rows.mean(0), deviation + np.float32(0.02 * np.median(deviation) + 1e-3 * deviation.mean() + 1e-6))

    def __call__(self, embeddings: Floats) -> Floats:
        return (embeddings - self.mean) / self.deviation


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Gaussian round each centre: 1 there, and 0 far from it."""

    centres: Floats
    narrowness: Floats
    """Each centre's factor on the squared distance."""

    def __call__(self, rows: Floats) -> Floats:
        likeness: Floats = np.exp(-squared_distances(rows, self.centres) * self.narrowness)
        return likeness


@dataclass(frozen=True, eq=False)
class Head:
    """K fits, such as one for each fold, of which the last is on all tiles."""

    scaler: Scaler
    weights: Floats
    """`[D,K,C]`, for scaled vectors, or for their likeness to each centre."""
    bias: Floats
    """`[K,C]`"""
    kernel: Kernel | None = None

    def probabilities(self, vectors: Floats, fits: Indices | int = -1) -> Floats:
        """`[N,C]`, each row from the fit that `fits` gives it."""
        scaled = self.scaler(vectors)
        logits = np.tensordot(self.kernel(scaled) if self.kernel else scaled, self.weights, 1)
        return softmax((logits + self.bias)[np.arange(len(logits)), fits])

    def times(self, factors: Floats) -> "Head":
        """With each fit's logits multiplied by its factor."""
        return replace(self, weights=self.weights * factors[:, None], bias=self.bias * factors[:, None])

    def write(self, path: Path, source: str, map_weights: Floats | None = None) -> None:
        """The last fit as a graph, from the input `source`. Its `features` are the scaled vector.

        `map_weights`, `[D,C]`, turn the scaled cells of a feature map into class maps.
        """
        graph, mean, deviation = GraphBuilder(), self.scaler.mean, self.scaler.deviation
        weights, classes = self.weights[:, -1], self.weights.shape[2]
        x = graph.add("Div", graph.add("Sub", graph.input(source, ["N", len(mean)]), mean), deviation)
        graph.output("features", x, ["N", len(mean)])
        if self.kernel:
            centres = graph.add("Cast", self.kernel.centres.astype(np.float16), to=1)  # To float32.
            products = graph.add("Gemm", x, centres, np.square(self.kernel.centres).sum(1), alpha=-2.0, transB=1)
            distances = graph.add("Relu", graph.add("Add", products, graph.add("ReduceSumSquare", x, axes=[1])))
            x = graph.add("Exp", graph.add("Mul", distances, -self.kernel.narrowness))
        logits = graph.add("Gemm", x, weights, self.bias[-1])
        graph.output("probabilities", graph.add("Softmax", logits), ["N", classes])
        if map_weights is not None:
            # An input with a default is optional: the large feature map is fed only when class maps are wanted.
            cells = graph.input("feature_map", ["M", "h", "w", len(mean)], default=mean[None, None, None])
            of_cells = map_weights / deviation[:, None]
            maps = graph.add("Sub", graph.add("MatMul", cells, of_cells), mean @ of_cells)
            graph.output("class_maps", maps, ["M", "h", "w", classes])
        graph.write(path)


def squared_distances(rows: Floats, others: Floats) -> Floats:
    found: Floats = np.square(rows).sum(1, keepdims=True) + np.square(others).sum(1) - 2 * rows @ others.T
    return found.clip(0)


def fit_head(embeddings: DiskArray, labels: Indices, folds: Folds, classes: int, penalty: float, scratch: Path) -> Head:
    """`embeddings` holds the same number of views of each tile, one after another. `scratch` is a folder to work in."""
    views, scaler = len(embeddings) // len(labels), Scaler.fit(embeddings)
    length = np.float32(np.sqrt(embeddings.shape[1]))
    rows = scaler(embeddings[evenly(len(embeddings), _SAMPLE)]) / length
    basis = np.asarray(rows.T @ whitening(rows @ rows.T) / length, np.float32)
    with_ones: Iterable[Floats] = (
        np.pad(scaler(batch) @ basis, ((0, 0), (0, 1)), constant_values=1) for batch in in_batches(embeddings)
    )
    weights = folds.training_weights(labels).repeat(views, axis=0) / np.float32(views)
    prior = np.zeros(classes, np.float32)
    coefficients = fit_logistic(with_ones, labels.repeat(views), weights, prior, penalty, scratch)
    return Head(scaler, np.tensordot(basis, coefficients[:-1], 1).astype(np.float32), coefficients[-1])


def fit_logistic(
    rows: Iterable[Floats], labels: Indices, weights: Floats, prior: Floats, penalty: float, scratch: Path
) -> Floats:
    """`[F,K,C]`: one fit for each of the K columns of row `weights`. `prior` is added to the logits.

    The batches of `rows` are kept in the folder `scratch`. It converges quickly if their columns are about orthogonal.
    """
    from scipy.optimize import minimize

    inputs = DiskArray.write(scratch, rows)
    batches = [slice(start, start + _BATCH) for start in range(0, len(labels), _BATCH)]
    shape = inputs.shape[1], weights.shape[1], len(prior)
    # The search runs on coefficients that are divided by a guess at their spread.
    curvature = sum(weights[batch].mean(1) @ np.square(inputs[batch]) for batch in batches)
    spreads = np.asarray((penalty + 0.05 * curvature) ** -0.5, np.float32)[:, None, None]

    def coefficients_of(flat: NDArray[np.float64]) -> Floats:
        return flat.reshape(shape).astype(np.float32) * spreads

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        coefficients = coefficients_of(flat)
        total, slope = penalty / 2 * np.square(coefficients).sum(dtype=np.float64), penalty * coefficients
        for batch in batches:
            x, truth, weight = inputs[batch], labels[batch], weights[batch]
            logits = np.tensordot(x, coefficients, 1) + prior
            logits -= logits.max(2, keepdims=True)
            errors = np.exp(logits.clip(-30))
            sums, each = errors.sum(2), np.arange(len(x))
            total += (weight * (np.log(sums) - logits[each, :, truth])).sum(dtype=np.float64)
            errors /= sums[..., None]
            errors[each, :, truth] -= 1
            slope += np.tensordot(x.T, errors * weight[..., None], 1)
        return float(total), (slope * spreads).ravel().astype(np.float64)

    options = {"maxiter": _ITERATIONS, "ftol": 1e-5}
    return coefficients_of(minimize(loss, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B", options=options).x)


def whitening(gram: Floats) -> Floats:
    """`[n,k]`: turns the inner products with n rows into the principal components of those rows."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > max(1e-6 * values[-1], 1e-4))[-_COMPONENTS:]
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), np.float32)
