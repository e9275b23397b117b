"""Fitting the whole ensemble for several sets of training cases, each with its own inner cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.model.slide_model import Bag
from histovote.progress import Progress
from histovote.slide_models.members import STEPS, Attention, descend, fit_attention, fit_ridge
from histovote.slide_models.outcomes import Outcome
from histovote.slide_models.pooling import Pooled

MEMBERS = {
    "mean": "the slide's mean tile, through a layer of random features",
    "detail": "the same with a weaker penalty, for a clear sign among much other variation",
    "extremes": "how far the slide's tiles reach in each of many directions",
    "attention": "a few tiles of one kind",
    "foci": "a few tiles of any of three kinds",
}
_USUAL_WEIGHTS = np.array([0.5, 0, 0.5, 0, 0], np.float32)
"""What the members weigh unless held-out cases show otherwise. Those at 0 must first beat chance."""
_BLEND = np.array([0.3, 0, 0.3, 0.2, 0.2], np.float32)
_POOLING = 3
_PULL = 3.0
_DETAIL = 1 / 30
_MOST_HEADS = 512


@dataclass(frozen=True, eq=False)
class Scaling:
    """Centres pooled features, and evens out their lengths: the direction tells more than the distance."""

    centre: Floats
    floor: float
    """Added to each squared length, so that the distance still counts near the centre."""

    @classmethod
    def fit(cls, rows: Floats) -> "Scaling":
        return cls(rows.mean(0), 0.25 * float(rows.var(0).sum()) + 1e-9)

    def __call__(self, rows: Floats) -> Floats:
        rows = rows - self.centre
        return np.asarray(rows / np.sqrt(np.vecdot(rows, rows) + self.floor)[:, None])


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Fitted to one set of training cases."""

    scalings: tuple[Scaling, Scaling]
    """Of the means and of the maxima."""
    ridge: list[Floats]
    """`[K,F]` for each of the first three members."""
    attention: Attention
    """Of the inner folds' models too. Each may have found other foci, so a new case gets the mean of their scores."""
    centres: Floats
    """`[K,M]`: taken from each member's scores."""
    weights: Floats
    """`[K,1+M,M+1]`: for the ensemble and then each member alone, what each member's score weighs, and a constant."""
    parts: Floats
    """`[M]`: how much of the ensemble's variation comes from each member. They add up to 1."""
    logits: Floats
    """`[N,1+M,K]`, for every case. A training case's come from the inner fold that left it out."""


def fit_ensembles(
    bags: Sequence[Bag], pooled: Pooled, outcome: Outcome, runs: Flags, folds: Indices, progress: Progress
) -> list[Ensemble]:
    """One for each row of `runs`, which marks its training cases. `folds` numbers every case's inner fold."""
    count, known = int(folds.max()) + 1, runs.any(0)
    # Leaving out fold 2 within run 1 is leaving out fold 1 within run 2, so many masks are the same.
    wanted = runs[:, None] & (folds != np.arange(count + 1)[:, None])
    masks, places = np.unique(wanted.reshape(-1, len(folds)), axis=0, return_inverse=True)

    maxima = pooled.maxima - pooled.maxima.mean(1, keepdims=True)
    scalings = Scaling.fit(pooled.means[known]), Scaling.fit(maxima[known])
    means = scalings[0](pooled.means)
    progress.step("Fitting the members that pool")
    ridge = fit_ridge(np.hstack([means, -means]).clip(0), outcome, masks, [1, _DETAIL])
    ridge += fit_ridge(scalings[1](maxima), outcome, masks, [1])
    attention = _fit_attention(pooled, outcome, masks, progress)
    scores = np.concatenate([*(each[:, :, None] for _, each in ridge), _attend(attention, bags, pooled, progress)], 2)
    centres = scores[..., known].mean(-1)
    scores -= centres[..., None]

    ensembles = []
    for run, models in zip(runs, places.reshape(len(runs), -1), strict=True):
        own, whole = np.where(run, models[folds], models[-1]), models[-1]
        held_out = np.moveaxis(scores[:, own, :, np.arange(len(own))], 0, -1)
        held_out[:, _POOLING:, ~run] = scores[:, models, _POOLING:].mean(1)[..., ~run]
        weights = _weigh(held_out[..., run], outcome[run])
        logits = (weights[..., :-1] @ held_out + weights[..., -1:]).T
        attending = Attention(attention.weights[:, models], attention.offsets[:, models])
        centre = np.hstack([centres[:, whole, :_POOLING], centres[:, models, _POOLING:].mean(1)])
        parts, linear = (weights[:, 0, :-1] * held_out.std(-1)).sum(0) + 1e-9, [each[:, whole] for each, _ in ridge]
        ensembles.append(Ensemble(scalings, linear, attending, centre, weights, parts / parts.sum(), logits))
    return ensembles


def _fit_attention(pooled: Pooled, outcome: Outcome, masks: Flags, progress: Progress) -> Attention:
    """Some models at a time, since memory grows with their number and with the classes."""
    parts = np.array_split(masks, min(len(masks), -(-4 * outcome.outputs * len(masks) // _MOST_HEADS)))
    advance = progress.step("Fitting the members that attend", STEPS * len(parts), "steps")
    fitted = [fit_attention(pooled, outcome, part, advance) for part in parts]
    return Attention(np.hstack([each.weights for each in fitted]), np.hstack([each.offsets for each in fitted]))


def _attend(attention: Attention, bags: Sequence[Bag], pooled: Pooled, progress: Progress) -> Floats:
    """`[K,P,2,N]`, from all of each bag's tiles: a bag that only lent some to fitting is read again."""
    advance, space = progress.step("Scoring held-out patients", len(bags), "patients"), pooled.space
    unwhitened, means = Attention(attention.weights @ space.whitening.T, attention.offsets), []
    for bag, tiles in zip(bags, pooled.tiles, strict=True):
        if len(tiles) == len(bag):
            means.append(attention.raised(tiles).mean(-1))
        else:
            means.append(sum(bag.map(lambda block: unwhitened.raised(space.standardised(block)).sum(-1))) / len(bag))
        advance(1)
    return attention.scores(np.stack(means, -1))


def _weigh(scores: Floats, outcome: Outcome) -> Floats:
    """Stacking (Wolpert, 1992) on held-out scores, `[K,M,N]`, with weights that can't be negative."""
    outputs, members, cases = scores.shape
    spread = np.concatenate([scores.std(-1) + 1e-6, np.ones((outputs, 1), np.float32)], 1)[:, None]
    inputs = np.concatenate([scores, np.ones((outputs, 1, cases), np.float32)], 1) / spread.mT
    used = np.column_stack([np.vstack([np.ones(members), np.eye(members)]), np.ones(1 + members)]).astype(np.float32)
    everyone = np.ones((1 + members, cases), np.bool_)
    usual, pull, hurdle = np.zeros((3, outputs, *used.shape), np.float32)
    usual[:, 0, :-1] = _USUAL_WEIGHTS * spread[:, 0, :-1]
    pull[:, 0, :-1] = np.where(_USUAL_WEIGHTS, _PULL / spread[:, 0, :-1] ** 2, 1)
    pull[:, 1:] = 1
    # A quarter of a standard error of the gradient that chance gives a member.
    chance = np.linalg.norm(outcome.gradient(np.zeros((outputs, 1, cases), np.float32), everyone[:1]), axis=-1)
    hurdle[:, 0, :-1] = 0.25 * chance * (_USUAL_WEIGHTS == 0)
    least = np.where(np.arange(members + 1) < members, np.maximum(0.1 * usual, 0), -np.inf).astype(np.float32)
    curvature = outcome.curvature * cases * used.sum(1, keepdims=True) + pull

    def gradient(weights: Floats) -> Floats:
        slope = outcome.gradient(weights @ inputs, everyone) @ inputs.mT + pull * (weights - usual) + hurdle
        return np.asarray(slope * used / curvature)

    weights = descend(gradient, usual, 150, least) / spread
    # Stacked weights are noisy. Half the answer is a fixed blend of the members, each calibrated alone.
    weights[:, 0] = (weights[:, 0] + _BLEND @ weights[:, 1:]) / 2
    return np.asarray(weights)
