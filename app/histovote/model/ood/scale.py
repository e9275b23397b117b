"""Telling from the members' features that tissue is at another magnification than the model's."""

from collections.abc import Mapping

from histovote.arrays import Flags, Floats
from histovote.model.ood.image_stats import ImageStats
from histovote.model.ood.rejection import probe_scores
from histovote.model.trust import Probes


def wrong_scale(
    stats: ImageStats, weights: Mapping[int, Floats], features: Mapping[int, Floats], probes: Probes
) -> Flags:
    """`[N]`: which tiles look more or less magnified than the model's own. Glass looks the same at any scale.

    `features` are those of every probed member, or of the first alone where the cascade stopped at it.
    """
    limit = probes.first_limit if len(features) < len(weights) and probes.first_limit is not None else probes.limit
    wrong: Flags = ~stats.blank & (probe_scores(weights, features) > limit)
    return wrong
