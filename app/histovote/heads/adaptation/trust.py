"""Calibration and rejection for an adapted model. Its few tiles say nothing of the classes that they lack."""

from collections.abc import Sequence

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.calibration.conformal import fit_threshold
from histovote.calibration.fit import fit_calibration
from histovote.data.tile_store import DiskArray
from histovote.heads.folds import row_batches
from histovote.model.legacy import abstentions
from histovote.model.model import Model
from histovote.model.ood.image_stats import ImageStats
from histovote.model.ood.rejection import probe_scores, read_probes, reject, stain_penalty
from histovote.model.scores import Scores
from histovote.model.trust import Calibration, Rejection, Trust
from histovote.model.verdicts import calibrated

_HIGHEST_LIMIT = 0.9
"""Tissue scores about 0 on the rejection probes and other textures about 1, which must stay rejected."""


def adapt_trust(
    parent: Model,
    members: Floats,
    features: Sequence[DiskArray],
    stats: ImageStats,
    labels: Indices,
    coverage: float | None,
) -> tuple[Trust, Scores, list[str]]:
    """Trust from the tiles' out-of-fold `[N,M,C]` probabilities, their scores under it, and notes for the user."""
    card, earlier = parent.card, parent.card.trust
    rejection, outlier_scores, notes = _loosened_rejection(parent, features, stats, labels)
    rejections = reject(stats, outlier_scores, rejection)
    scores = Scores(
        members,
        rejections,
        stats.blank,
        np.zeros_like(stats.blank),
        abstentions([each.abstains for each in card.members], members),
    )
    scale = earlier.scale if earlier else None
    trust = fit_calibration(scores, labels, card.fusion, coverage, rejection=rejection, scale=scale)
    if earlier and not np.isin(np.arange(len(card.classes)), labels).all():
        trust = _no_more_confident(trust, earlier, scores, labels)
    if rejected := np.count_nonzero(rejections):
        notes.append(f"The model rejects {rejected:,} of these tiles, as blank, blurred or unlike H&E tissue.")
    return trust, scores, notes


def _loosened_rejection(
    parent: Model, features: Sequence[DiskArray], stats: ImageStats, labels: Indices
) -> tuple[Rejection, Floats | None, list[str]]:
    """The parent's rejection, loosened where it would refuse a class of these tiles, and their outlier scores."""
    rejection = (parent.card.trust and parent.card.trust.rejection) or Rejection()
    classes = [labels == label for label in np.unique(labels)]
    if any(stats.blank[rows].mean() > 0.5 for rows in classes):
        rejection = rejection.model_copy(update={"min_marks": None})
    if not (probes := rejection.probes):
        return rejection, None, []
    weights = read_probes(parent.folder / probes.file)
    batches = ({member: features[member][rows] for member in weights} for rows in row_batches(np.arange(len(labels))))
    outlier_scores = np.concatenate([probe_scores(weights, batch) for batch in batches])
    totals = np.where(stats.blank, 0, outlier_scores + stain_penalty(stats, rejection))
    needed = min(max(float(np.quantile(totals[rows], 0.9)) for rows in classes), _HIGHEST_LIMIT - 0.1)
    if needed <= probes.limit:
        return rejection, outlier_scores, []
    looser = rejection.model_copy(update={"probes": probes.model_copy(update={"limit": needed + 0.1})})
    return looser, outlier_scores, ["Rejection of unfamiliar textures was loosened, so that tiles like these pass."]


def _no_more_confident(trust: Trust, earlier: Trust, scores: Scores, labels: Indices) -> Trust:
    """With no sharper probabilities and no fewer plausible classes than the parent gave, and no cascade."""
    softened = {
        rule: Calibration(temperature=max(fitted.temperature, earlier.rules[rule].temperature))
        for rule, fitted in trust.rules.items()
    }
    trust, rules = trust.model_copy(update={"rules": softened, "cascade": None}), {}
    for rule, fitted in softened.items():
        threshold = fit_threshold(calibrated(scores, rule, trust), labels, trust.coverage)
        if threshold is not None and (limit := earlier.rules[rule].threshold) is not None:
            threshold = min(threshold, limit)
        rules[rule] = Calibration(temperature=fitted.temperature, threshold=threshold)
    return trust.model_copy(update={"rules": rules, "geometric_mean": earlier.geometric_mean})
