"""Combining the members' probabilities, `[N,M,C]`, into one row a tile.

A member that did not run on a tile has a row of zeros there, and counts for nothing under every rule.
"""

from collections.abc import Callable

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.errors import UsageError
from histovote.names import FUSION_RULES, FusionRule

FLOOR = np.float32(1e-7)
"""The least probability that is believed, so that one member's zero can't veto a class."""

_LEAST_OPINION = 1.04
"""A member has abstained unless its highest probability is over this many times its lowest."""


def softmax(logits: Floats) -> Floats:
    """Probabilities along the last axis."""
    return _shares(np.exp(logits - logits.max(-1, keepdims=True)))


def floored_log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, FLOOR))


def has_opinion(members: Floats) -> Flags:
    """`[N,M]`: false where a member did not run, or gave every class about the same."""
    speaks: Flags = members.max(2) > _LEAST_OPINION * members.min(2)
    return speaks


def _shares(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(-1, keepdims=True)
    return shares


def _log_product(members: Floats) -> Floats:
    logs: Floats = floored_log(members).sum(1)
    return logs


def _product(members: Floats) -> Floats:
    return softmax(_log_product(members))


def _mean(members: Floats) -> Floats:
    return _shares(members.sum(1))


def _votes(members: Floats) -> Floats:
    """A member that abstains has no vote, unless all do."""
    speaks = has_opinion(members)
    voters = speaks | ~speaks.any(1, keepdims=True)
    chosen = members.argmax(2)[..., None] == np.arange(members.shape[2])
    votes: Floats = (chosen & (members > 0) & voters[..., None]).sum(1, dtype=np.float32)
    return votes


def _majority(members: Floats) -> Floats:
    return _shares(_votes(members))


_RULES: dict[FusionRule, Callable[[Floats], Floats]] = {"product": _product, "mean": _mean, "majority": _majority}


def check_rule(rule: str) -> FusionRule:
    """`rule`, if there is one of that name."""
    if rule not in FUSION_RULES:
        raise UsageError("bad_fusion", f"There is no fusion rule {rule!r}. The rules are {', '.join(FUSION_RULES)}.")
    return rule


def fuse(members: Floats, rule: FusionRule) -> Floats:
    """`[N,C]`: the rule's raw probabilities."""
    return _RULES[rule](members)


def evidence(members: Floats, rule: FusionRule) -> Floats:
    """`[N,C]`: the logits that a temperature calibrates. They rank the classes as the rule does, ties broken."""
    if rule == "product":
        return _log_product(members)
    # The mean probability is worth less than one vote, so it orders only classes whose votes are equal.
    return floored_log(_mean(members) + _votes(members) if rule == "majority" else fuse(members, rule))


def fused_labels(members: Floats, rule: FusionRule) -> Indices:
    """`[N]`: the rule's class. A tied vote goes to the higher mean probability, then to class order."""
    labels: Indices = evidence(members, rule).argmax(1)
    return labels
