"""Deciding which tiles a model does not know, from their image statistics and from the members' features.

Neither is enough alone. Members that were trained to ignore a lab's colours can hardly tell H&E from another stain,
and colours can't tell tissue from a pink flower.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats
from histovote.model.archives import open_archive
from histovote.model.ood.image_stats import ImageStats
from histovote.model.ood.reasons import REASON_CODES
from histovote.model.trust import Rejection

CLEAR_STAIN = 0.3
"""Below this, a weak stain adds to the probes' score: the most, `MAX_STAIN_PENALTY`, at the stain's own limit."""

MAX_STAIN_PENALTY = 0.25


def read_probes(path: Path) -> dict[int, Floats]:
    """Each probed member's weights, by its place in the card."""
    with open_archive(path) as archive:
        return {int(name): values for name, values in archive.items()}


def probe_scores(weights: Mapping[int, Floats], features: Mapping[int, Floats]) -> Floats:
    """`[N]`: the members' mean score for each tile, on the probe where it is highest."""
    # Row by row: one large product would wake BLAS's threads, which then spin on the members' cores.
    total = sum(features[member][:, None] @ weights[member][:-1] + weights[member][-1] for member in features)
    outlier_scores: Floats = np.asarray(total).max((1, 2)) / len(features)
    return outlier_scores


def stain_penalty(stats: ImageStats, rejection: Rejection) -> Floats:
    """`[N]`: what a tile's colours add to its outlier score."""
    if rejection.min_stain is None:
        return np.zeros_like(stats.stain)
    weakness = (CLEAR_STAIN - _stain(stats, rejection)) / np.float32(CLEAR_STAIN - rejection.min_stain)
    added: Floats = MAX_STAIN_PENALTY * np.clip(weakness, 0, 1)
    return added


def reject(stats: ImageStats, outlier_scores: Floats | None, rejection: Rejection) -> NDArray[np.uint8]:
    """`[N]`: each tile's reason, as an index into `REASONS`. Where several apply, the plainest is given."""
    reasons = np.zeros(len(stats.blank), np.uint8)
    if rejection.probes and outlier_scores is not None:
        reasons[outlier_scores + stain_penalty(stats, rejection) > rejection.probes.limit] = REASON_CODES.index(
            "unfamiliar"
        )
    for reason, values, limit, breaks in (
        ("blur", stats.detail, rejection.min_detail, np.less),
        ("stain", stats.brown, rejection.max_brown, np.greater),
        ("stain", _stain(stats, rejection), rejection.min_stain, np.less),
        ("colourless", stats.colour, rejection.min_colour, np.less),
        ("noise", stats.grain, rejection.max_grain, np.greater),
    ):
        if limit is not None:
            reasons[breaks(values, limit)] = REASON_CODES.index(reason)
    # Glass has no stain, focus or texture to judge: the only question is whether the model has a class for it.
    reasons[stats.blank] = 0
    if rejection.min_marks is not None:
        reasons[stats.blank & (stats.marks < rejection.min_marks)] = REASON_CODES.index("blank")
    return reasons


def _stain(stats: ImageStats, rejection: Rejection) -> Floats:
    return np.where(stats.faded, np.float32(CLEAR_STAIN), stats.stain) if rejection.passes_faded else stats.stain
