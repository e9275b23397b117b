"""The dropout extreme learning machine: a random hidden layer, and output weights that are solved for."""

import numpy as np
from scipy.linalg import solve

from histovote.arrays import Floats
from histovote.calibration.fit import fit_temperature
from histovote.data.tile_store import AnyArray, in_batches
from histovote_train.fitting import Examples

Dense = list[Floats]
"""A dense layer's kernel and bias."""

_BATCH = 1024
# Least squares gives scores of about 0 to 1. This brings their temperature near 1, the middle of its search.
_SHARPENING = 10


def random_layer(features: AnyArray, units: int, seed: int) -> Dense:
    """Random weights, with the features' standardisation folded in."""
    count, width = features.shape
    mean = np.sum([batch.sum(axis=0, dtype=np.float64) for batch in in_batches(features)], axis=0) / count
    deviation = np.sqrt(np.sum([np.square(batch - mean).sum(axis=0) for batch in in_batches(features)], axis=0) / count)
    # A feature that hardly moved in training must not swamp the others when it does.
    deviation = np.maximum(deviation, 0.1 * deviation.mean() + 1e-6)
    random = np.random.default_rng(seed)
    kernel = random.standard_normal((width, units)) / (np.sqrt(width) * deviation[:, None])
    return [kernel.astype(np.float32), (random.uniform(-1, 1, units) - mean @ kernel).astype(np.float32)]


def solve_output(hidden: Dense, train: Examples, classes: int, dropout: float, ridge: float) -> Dense:
    """Ridge regression onto one-hot labels, for the error averaged over every dropout mask of the hidden units.

    That average has a closed form: each unit pays an extra penalty in proportion to its own energy.
    """
    units = len(hidden[1])
    gram, moments = np.zeros((units + 1, units + 1)), np.zeros((units + 1, classes))
    for start in range(0, len(train), _BATCH):
        rows = slice(start, start + _BATCH)
        outputs = np.pad(_activate(hidden, train.inputs[rows]), ((0, 0), (0, 1)), constant_values=1).astype(np.float64)
        gram += outputs.T @ outputs
        moments += outputs.T @ np.eye(classes)[train.labels[rows]]
    penalised = np.arange(units)
    gram[penalised, penalised] = gram[penalised, penalised] / (1 - dropout) + ridge
    weights = solve(gram, moments, assume_a="pos").astype(np.float32)
    return [weights[:-1], weights[-1]]


def as_logits(hidden: Dense, output: Dense, validation: Examples) -> Dense:
    """The output layer, scaled so that its softmax gives probabilities that can be averaged with another member's."""
    scores = np.concatenate(
        [_activate(hidden, batch) @ output[0] + output[1] for batch in in_batches(validation.inputs)]
    )
    gain = np.float32(_SHARPENING / fit_temperature(scores * np.float32(_SHARPENING), validation.labels))
    return [part * gain for part in output]


def _activate(hidden: Dense, features: Floats) -> Floats:
    return np.maximum(features @ hidden[0] + hidden[1], np.float32(0))
