"""One answer for an image that took several windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.imaging.windows import Windows
from histovote.model.fusion import has_opinion
from histovote.model.scores import Scores
from histovote.model.trust import Trust
from histovote.model.verdicts import Judgement, decide
from histovote.names import FusionRule

APART = 0.75
"""Windows this share of a side apart show different tissue. Closer ones are views of one tile."""

UNIFORM = 0.9
"""A region is `mixed` unless one class has more than this share of it."""

MIN_FOREIGN = 0.1
"""The least share of an image that can get all of it rejected, so that a speck on bare glass does not."""


@dataclass(frozen=True, eq=False)
class Region:
    """What an image holds, when it is large enough to have parts."""

    composition: Floats
    rejected_share: float

    @property
    def mixed(self) -> bool:
        return bool(self.composition.max() <= np.float32(UNIFORM))


@dataclass(frozen=True, eq=False)
class Pooled:
    """One row an image."""

    judgement: Judgement
    raw: Floats
    raw_labels: Indices
    opinions: Flags
    """`[N,M]`: whether each member had one, on any window."""
    regions: list[Region | None]


def pool_windows(
    images: Sequence[Windows],
    scores: Scores,
    tiles: Judgement,
    raw: Floats,
    raw_labels: Indices,
    rule: FusionRule,
    trust: Trust | None,
) -> Pooled:
    """Average each image's windows, leaving out the rejected ones unless the whole image is rejected."""
    counts = np.array([len(windows) for windows in images])
    starts = counts.cumsum() - counts
    probabilities, labels, rejections = tiles.probabilities[starts], tiles.labels[starts], scores.rejections[starts]
    means, mean_labels = raw[starts], raw_labels[starts]
    speaks = has_opinion(scores.members)
    opinions = speaks[starts]
    regions: list[Region | None] = [None] * len(images)
    for image in np.flatnonzero(counts > 1).tolist():
        rows = np.arange(starts[image], starts[image] + counts[image])
        rejected = scores.rejections[rows] > 0
        if _is_foreign(rejected, scores.blank[rows]):
            marked = rejected & ~scores.blank[rows]
            rejections[image] = np.bincount(scores.rejections[rows[marked if marked.any() else rejected]]).argmax()
        else:
            rejections[image], rows = 0, rows[~rejected]
        probabilities[image] = tiles.probabilities[rows].mean(0)
        labels[image] = probabilities[image].argmax()
        # Dividing by the sum averages a member over just the windows that it ran on.
        sums = raw[rows].sum(0)
        means[image] = sums / np.maximum(sums.sum(1, keepdims=True), 1e-6)
        mean_labels[image] = _break_ties(means[image], probabilities[image])
        opinions[image] = speaks[rows].any(0)
        if _has_parts(images[image]):
            shares = np.bincount(tiles.labels[rows], minlength=probabilities.shape[1]) / len(rows)
            regions[image] = Region(shares.astype(np.float32), float(rejected.mean()))
    judgement = decide(probabilities, labels, rejections, scores.cascaded[starts], rule, trust)
    return Pooled(judgement, means, mean_labels, opinions, regions)


def _is_foreign(rejected: Flags, blank: Flags) -> bool:
    """Glass has no say: it would outvote the text on a page, or the tissue on a slide."""
    foreign = (rejected & ~blank).sum()
    return bool(rejected.all() or (foreign > (~blank).sum() / 2 and foreign >= MIN_FOREIGN * len(rejected)))


def _has_parts(windows: Windows) -> bool:
    height, width = windows.field
    return bool(np.ptp(windows.tops) >= APART * height or np.ptp(windows.lefts) >= APART * width)


def _break_ties(shares: Floats, probabilities: Floats) -> Indices:
    labels: Indices = np.where(shares == shares.max(1, keepdims=True), probabilities, -1).argmax(1)
    return labels
