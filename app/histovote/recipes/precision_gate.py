"""The gate: the test that a graph of lower precision must pass before it is served."""

from histovote.arrays import Indices
from histovote.model.card import Gate

MIN_AGREEMENT = 0.99
MAX_ACCURACY_CHANGE = 0.003


def passes(gate: Gate) -> bool:
    return gate.agreement >= MIN_AGREEMENT and abs(gate.accuracy_change) <= MAX_ACCURACY_CHANGE


def compare_labels(found: Indices, expected: Indices, truth: Indices) -> Gate:
    """`found` are a lower precision's labels, and `expected` float32's: `[N]`, or `[views,N]`."""
    change = (int((found == truth).sum()) - int((expected == truth).sum())) / found.size
    return Gate(agreement=float((found == expected).mean()), accuracy_change=change, tiles=len(truth))
