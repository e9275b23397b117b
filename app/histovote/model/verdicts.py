"""From scores to calibrated probabilities, conformal sets and verdicts, a whole batch at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.model.fusion import floored_log, softmax
from histovote.model.ood.reasons import REASON_CODES
from histovote.model.scores import Scores
from histovote.model.trust import Trust
from histovote.names import FusionRule

_VERDICTS = np.array(["uncertain", "confident", "rejected"])
_REASONS = np.array(REASON_CODES)


@dataclass(frozen=True, eq=False)
class Judgement:
    """One row a tile, under one fusion rule."""

    probabilities: Floats
    """`[N,C]`, calibrated."""
    labels: Indices
    """The likeliest class, of rejected tiles too."""
    plausible: Flags | None
    """`[N,C]` conformal sets. None where the model has none, and then no verdict is `confident`."""
    verdicts: NDArray[np.str_]
    reasons: NDArray[np.str_]
    """A key of `REASONS`: empty unless the tile is rejected."""


def calibrated(scores: Scores, rule: FusionRule, trust: Trust | None) -> Floats:
    """`[N,C]`: the rule's probabilities at its temperature, or the first member's at its own where it ran alone."""
    if trust is None:
        return scores.fused(rule).probabilities
    logits = scores.fused(rule).logits / np.float32(trust.rules[rule].temperature)
    if trust.cascade and scores.cascaded.any():
        alone = scores.alone
        logits[alone] = floored_log(scores.members[alone, 0]) / np.float32(trust.cascade.temperature)
    return softmax(logits)


def judge(scores: Scores, rule: FusionRule, trust: Trust | None) -> Judgement:
    """Judge each tile on its own."""
    probabilities = calibrated(scores, rule, trust)
    labels = (probabilities if trust else scores.fused(rule).logits).argmax(1)
    plausible = plausible_sets(probabilities, labels, scores.cascaded, rule, trust)
    verdicts = np.zeros(len(labels), np.intp)
    if plausible is not None:
        verdicts[plausible.sum(1) == 1] = 1
    verdicts[scores.rejections > 0] = 2
    return Judgement(probabilities, labels, plausible, _VERDICTS[verdicts], _REASONS[scores.rejections])


def plausible_sets(
    probabilities: Floats, labels: Indices, cascaded: Flags, rule: FusionRule, trust: Trust | None
) -> Flags | None:
    """`[N,C]`: the conformal sets for calibrated probabilities, if the model has them. Each holds its label."""
    if not trust or (threshold := trust.rules[rule].threshold) is None:
        return None
    thresholds = np.where(cascaded, trust.rules[rule].cascade_threshold or 0.0, threshold)
    plausible: Flags = probabilities >= thresholds[:, None]
    plausible[np.arange(len(labels)), labels] = True
    return plausible
