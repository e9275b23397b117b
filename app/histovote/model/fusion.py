"""Combining the members' probabilities, `[N,M,C]`, into one row a tile.

A member that did not run on a tile has a row of zeros there, and counts for nothing under every rule.
"""

from typing import NamedTuple

import numpy as np

from histovote.arrays import Flags, Floats
from histovote.errors import UsageError
from histovote.names import FUSION_RULES, FusionRule

FLOOR = np.float32(1e-7)
"""The least probability that is believed, so that one member's zero can't veto a class."""


class Fused(NamedTuple):
    """A rule's answer. Both are `[N,C]`."""

    probabilities: Floats
    logits: Floats
    """What a temperature calibrates. They rank the classes as the rule does, with ties broken."""


def softmax(logits: Floats) -> Floats:
    """Probabilities along the last axis."""
    return _shares(np.exp(logits - logits.max(-1, keepdims=True)))


def floored_log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, FLOOR))


def _shares(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares


def check_rule(rule: str) -> FusionRule:
    """`rule`, if there is one of that name."""
    if rule not in FUSION_RULES:
        raise UsageError("bad_fusion", f"There is no fusion rule {rule!r}. The rules are {', '.join(FUSION_RULES)}.")
    return rule


def fuse(members: Floats, rule: FusionRule, voters: Flags | None = None) -> Fused:
    """The majority is of `voters`, `[N,M]`, or of all members where there are none. A tie goes to the higher mean."""
    if rule == "product":
        logits = floored_log(members).sum(1)
        return Fused(softmax(logits), logits)
    mean = _shares(members.sum(1))
    if rule == "mean":
        return Fused(mean, floored_log(mean))
    chosen = (members.argmax(2)[..., None] == np.arange(members.shape[2])) & (members > 0)
    if voters is not None:
        voted = chosen & voters[..., None]
        chosen = np.where(voted.any((1, 2), keepdims=True), voted, chosen)
    votes = chosen.sum(1, dtype=np.float32)
    # The mean is worth less than one vote, so it orders only classes whose votes are equal.
    return Fused(_shares(votes), floored_log(mean + votes))
