"""From scores to calibrated probabilities, conformal sets and verdicts, a whole batch at a time."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices
from histovote.model.fusion import floored_log, softmax
from histovote.model.ood import REASON_CODES
from histovote.model.scores import Scores
from histovote.model.trust import Trust
from histovote.names import FusionRule

_REASONS = np.array(REASON_CODES)
_NOT_HE = [REASON_CODES.index("stain"), REASON_CODES.index("colourless")]

MIN_SLIDE_TILES = 16
"""With fewer tiles of tissue, most must be unlike the model's by the limit for a single tile."""

MAX_OTHER_STAIN = 0.15
"""The share of an H&E slide's tissue that may have other colours. Calibration allows 2%, and ink adds some."""

_MIN_OTHER_STAIN_TILES = 3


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
    """A key of `SENTENCES`: why the tile is rejected, or `uncertain` whatever its probabilities. Otherwise empty."""

    def doubting(self, tiles: Flags, reason: str) -> Self:
        """With these tiles, which are not rejected, `uncertain` for this reason."""
        if not tiles.any():
            return self
        verdicts, reasons = np.where(tiles, "uncertain", self.verdicts), np.where(tiles, reason, self.reasons)
        return replace(self, verdicts=verdicts, reasons=reasons)


class SlideJudgement(NamedTuple):
    tiles: Judgement
    reason: str | None
    """Why the slide as a whole is unlike the model's tissue, if it is. Then no tile is `confident`."""


def calibrated(scores: Scores, rule: FusionRule, trust: Trust) -> Floats:
    """`[N,C]`: the rule's probabilities at its temperature, or the first member's at its own where it ran alone."""
    logits = scores.fused(rule).logits / np.float32(trust.rules[rule].temperature)
    if trust.cascade and scores.cascaded.any():
        alone = scores.alone
        logits[alone] = floored_log(scores.members[alone, 0]) / np.float32(trust.cascade.temperature)
    return softmax(logits)


def judge(scores: Scores, rule: FusionRule, trust: Trust | None) -> Judgement:
    """Judge each tile on its own."""
    if trust:
        probabilities = ranks = calibrated(scores, rule, trust)
    else:
        probabilities, ranks = scores.fused(rule)
    labels = ranks.argmax(1)
    plausible = plausible_sets(probabilities, labels, scores.cascaded, rule, trust)
    sure = False if plausible is None else plausible.sum(1) == 1
    verdicts = np.where(scores.rejections > 0, "rejected", np.where(sure, "confident", "uncertain"))
    judged = Judgement(probabilities, labels, plausible, verdicts, _REASONS[scores.rejections])
    if scores.novelty is None or not (trust and trust.novelty):
        return judged
    return judged.doubting(scores.tissue & (scores.novelty > trust.novelty.limit), "unlike")


def judge_slide(scores: Scores, rule: FusionRule, trust: Trust | None) -> SlideJudgement:
    """Judge all of a slide's tiles together: what a single tile can't show is plain in many."""
    tiles, reason = judge(scores, rule, trust), None
    not_he = np.isin(scores.rejections, _NOT_HE) | (False if scores.dab is None else scores.dab)
    other_stain, marked = not_he.sum(), (~scores.blank).sum()
    if other_stain >= min(marked, _MIN_OTHER_STAIN_TILES) and other_stain > MAX_OTHER_STAIN * marked:
        reason = (
            f"The slide is unlike H&E: {other_stain / marked:.0%} of its tiles have other colours, so none is "
            "confident. It may have another stain, such as immunohistochemistry."
        )
    elif unlike_as_a_whole(scores, trust):
        reason = (
            "The slide is unlike the tiles that the model was calibrated on, so none of its tiles is confident. It may "
            "be of another organ, lab or scale. If it is the right tissue, calibrate the model on tiles like these."
        )
    return SlideJudgement(tiles.doubting(tiles.reasons == "", "slide") if reason else tiles, reason)


def unlike_as_a_whole(scores: Scores, trust: Trust | None) -> bool:
    """Whether most of this tissue is more novel than 19 in 20 of the calibration tiles."""
    if scores.novelty is None or not (trust and trust.novelty) or not len(novelty := scores.novelty[scores.tissue]):
        return False
    return bool(np.median(novelty) > (1 if len(novelty) >= MIN_SLIDE_TILES else trust.novelty.limit))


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
