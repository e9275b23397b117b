"""Multinomial logistic regression for all folds at once, on rows that may stay on disk."""

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Indices
from histovote.data.tile_store import AnyArray

_BATCH = 2048
_ITERATIONS = 60


def fit_logistic(
    inputs: AnyArray, labels: Indices, weights: Floats, classes: int, penalty: float, offsets: Floats | None = None
) -> Floats:
    """`[F,K,C]`: one fit for each of the K columns of row `weights`. `offsets` are added to the logits.

    It converges quickly when the inputs' columns are about orthogonal, as principal components are.
    """
    from scipy.optimize import minimize

    batches = [slice(start, start + _BATCH) for start in range(0, len(labels), _BATCH)]
    shape = inputs.shape[1], weights.shape[1], classes
    # The search runs on coefficients that are divided by a guess at their spread.
    curvature = sum(weights[rows].mean(1) @ np.square(inputs[rows]) for rows in batches)
    spreads = np.asarray((penalty + 0.05 * curvature) ** -0.5, np.float32)[:, None, None]

    def coefficients_of(flat: NDArray[np.float64]) -> Floats:
        return flat.reshape(shape).astype(np.float32) * spreads

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        coefficients = coefficients_of(flat)
        total, slope = penalty / 2 * np.square(coefficients).sum(dtype=np.float64), penalty * coefficients
        for rows in batches:
            x, truth, weight = inputs[rows], labels[rows], weights[rows]
            logits = np.tensordot(x, coefficients, 1) + (0 if offsets is None else offsets[rows, None])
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


def whitening(gram: Floats, most: int) -> Floats:
    """`[n,k]`: turns the inner products with n rows into up to `most` principal components of those rows."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > max(1e-6 * values[-1], 1e-4))[-most:]
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), np.float32)
