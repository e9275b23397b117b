"""The ensemble of members: fitting it, with inner cross-validation, and its two ONNX graphs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.model.slide_model import Bag
from histovote.progress import Progress
from histovote.runtime.graph_builder import GraphBuilder
from histovote.runtime.threads import cpu_budget, parallel_map
from histovote.slide_models.members import (
    HEADS,
    SCORE_LIMIT,
    STEPS,
    Attention,
    Outcome,
    descend,
    fit_attention,
    fit_ridge,
)
from histovote.slide_models.pooling import DIRECTIONS, REACH, SHARPNESS, Pooled, Space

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
    rounds, cases = -(-4 * outcome.outputs * len(masks) // _MOST_HEADS), np.flatnonzero(masks.any(0))
    parts = np.array_split(masks, min(len(masks), rounds * cpu_budget()))
    advance = progress.step("Fitting the members that attend", STEPS * len(parts), "steps")
    fitted = parallel_map(lambda part: fit_attention(pooled, outcome, part, cases, advance), parts)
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


def tile_graph(space: Space, ensemble: Ensemble) -> GraphBuilder:
    """Its terms are the projections, their exponentials both ways, and each attending model's `[K,P,2]`."""
    graph, width, attention = GraphBuilder(), len(space.mean), ensemble.attention
    add = graph.add
    tiles = add("Div", add("Sub", graph.input("features", ["N", width]), space.mean), space.deviation)
    along = add("Clip", add("MatMul", tiles, space.directions), -REACH, REACH)
    raised = add("Exp", add("Mul", along, SHARPNESS))
    scores = add("MatMul", tiles, space.whitening @ attention.weights.reshape(-1, width).T)
    joining = np.kron(np.eye(attention.offsets[..., 0].size), HEADS.T) * np.exp(-attention.offsets.reshape(-1, 1))
    attended = add("MatMul", add("Exp", add("Clip", scores, -SCORE_LIMIT, SCORE_LIMIT)), joining)
    graph.output("terms", add("Concat", along, raised, add("Reciprocal", raised), attended, axis=1), ["N", None])
    return graph


def slide_graph(ensemble: Ensemble) -> GraphBuilder:
    graph, (outputs, models, _) = GraphBuilder(), ensemble.attention.offsets.shape
    add, weights = graph.add, ensemble.weights
    ends = [0, DIRECTIONS, 3 * DIRECTIONS, 3 * DIRECTIONS + 2 * outputs * models]
    pooled = graph.input("pooled", [ends[-1]])
    means, raised, attended = (add("Slice", pooled, [ends[part]], [ends[part + 1]]) for part in range(3))

    def ridge(values: str, scaling: Scaling, forwards: Floats, backwards: Floats) -> tuple[str, str]:
        """Members' scores, `[K,m]`, and their slopes, `[K,m,F]`, from the weights of values above and below 0."""
        values = add("Sub", values, scaling.centre)
        length = add("Sqrt", add("Add", add("ReduceSumSquare", values), scaling.floor))
        slopes = add("Div", add("Where", add("Greater", values, 0.0), forwards, backwards), length)
        return add("MatMul", slopes, values), slopes

    forwards, backwards = np.split(np.stack(ensemble.ridge[:2], 1), 2, -1)
    of_means, mean_slopes = ridge(means, ensemble.scalings[0], forwards, -backwards)
    logs, linear = add("Log", raised), ensemble.ridge[2][:, None]
    of_maxima, slopes = ridge(add("Sub", logs, add("ReduceMean", logs)), ensemble.scalings[1], linear, linear)
    attended = add("Reshape", attended, [outputs, models, 2])
    of_attention = add("ReduceMean", add("Log", attended), axes=[1], keepdims=0)
    scores = add("Sub", add("Concat", of_means, of_maxima, of_attention, axis=1), ensemble.centres)
    evidence = add("Einsum", weights[..., :-1], scores, equation="kvm,km->kv")
    graph.output("logits", add("Add", evidence, weights[..., -1]), [outputs, weights.shape[1]])
    graph.output("evidence", add("Gather", evidence, 0, axis=1), [outputs])

    # What an attending member has found goes to the tiles that it attended to. Finding nothing is no one tile's doing.
    found = add("Relu", add("Mul", add("Slice", scores, [3], [5], [1]), weights[:, 0, 3:5] / models))
    attention = add("Div", add("Unsqueeze", found, [1]), attended)
    attention = add("Mul", attention, np.eye(outputs)[:, :, None, None])
    parts = (
        add("MatMul", weights[:, :1, :2], mean_slopes),
        add("Div", add("Mul", slopes, weights[:, :1, 2:3]), raised),
        add("Reshape", attention, [outputs, 1, -1]),
    )
    graph.output("slopes", add("Squeeze", add("Concat", *parts, axis=2), [1]), [outputs, ends[-1]])
    return graph
