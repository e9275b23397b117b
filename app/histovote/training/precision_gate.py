"""The test that a graph of lower precision must pass before it is served."""

from histovote.model.card import Gate

MIN_AGREEMENT = 0.99
MAX_ACCURACY_CHANGE = 0.003


def passes(gate: Gate) -> bool:
    return gate.agreement >= MIN_AGREEMENT and abs(gate.accuracy_change) <= MAX_ACCURACY_CHANGE
