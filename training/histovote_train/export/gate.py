"""The test that a graph of lower precision must pass before it is served."""

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.model.card import Gate

MIN_AGREEMENT = 0.99
MAX_ACCURACY_CHANGE = 0.003


def measure_gate(exact: Floats, cheap: Floats, labels: Indices) -> Gate:
    """Compare two sets of probabilities for the same labelled tiles. A row that isn't finite agrees with nothing."""
    expected = exact.argmax(axis=1)
    found = np.where(np.isfinite(cheap).all(axis=1), cheap.argmax(axis=1), -1)
    change = (int((found == labels).sum()) - int((expected == labels).sum())) / len(labels)
    return Gate(agreement=float((found == expected).mean()), accuracy_change=change, tiles=len(labels))


def passes(gate: Gate) -> bool:
    return gate.agreement >= MIN_AGREEMENT and abs(gate.accuracy_change) <= MAX_ACCURACY_CHANGE
